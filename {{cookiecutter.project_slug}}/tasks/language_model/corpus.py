"""Tokenise files once, in a stream, into a cache that is then mapped into memory."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tasks.language_model.settings import Settings
from tasks.language_model.sources import Passage, read_passages
from tasks.language_model.tokenizer import Tokenizer
from utils.caching import MappedArray, build_once, short_hash, stamp_files
from utils.files import synced_file

CACHE_VERSION = 1  # raise it when you change how text becomes tokens
CHARACTERS_AT_ONCE = 1 << 20


class Corpus:
    """All tokens end to end; and for pairs, where each prompt and each completion ends."""

    def __init__(self, files: list[Path], settings: Settings, tokenizer: Tokenizer) -> None:
        dtype = np.min_scalar_type(tokenizer.size - 1)

        def build(folder: Path) -> str:
            return _tokenise(read_passages(files, settings, "Tokenising"), tokenizer, dtype, folder)

        folder = build_once(_home(files, settings, tokenizer.identity), stamp_files(files), build)
        self.source, self.digest = files[0], folder.name
        self.files = files
        self._tokens = MappedArray(folder / "tokens", dtype)
        self._pairs = MappedArray(folder / "pairs", np.int64)

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens.values

    @property
    def pairs(self) -> np.ndarray:
        """A row for each: the prompt's start, the completion's start, and its end."""
        return self._pairs.values.reshape(-1, 3)


def find_alphabet(files: list[Path], settings: Settings) -> str:
    def build(folder: Path) -> str:
        seen: set[str] = set()
        for passage in read_passages(files, settings, "Collecting the characters of"):
            seen.update(passage.text, passage.prompt or "")
        with synced_file(folder / "alphabet") as file:
            file.write("".join(sorted(seen)).encode())
        return short_hash(sorted(seen))

    folder = build_once(_home(files, settings, "alphabet"), stamp_files(files), build)
    return (folder / "alphabet").read_bytes().decode()


def _home(files: list[Path], settings: Settings, identity: str) -> Path:
    fields = [settings.text_field, settings.prompt_field, settings.completion_field]
    if settings.encoding:
        fields.append(settings.encoding)
    key = short_hash([CACHE_VERSION, files, fields, identity])
    return (
        Path(settings.data_dir).expanduser().absolute() / "tokens" / f"{files[0].name[:40]}-{key}"
    )


def _tokenise(
    passages: Iterable[Passage], tokenizer: Tokenizer, dtype: np.dtype, folder: Path
) -> str:
    digest, written = hashlib.sha256(), 0
    with synced_file(folder / "tokens") as token_file, synced_file(folder / "pairs") as pair_file:

        def write(*parts: Iterable[int]) -> int:
            nonlocal written
            for part in parts:
                ids = np.asarray(part, dtype)
                token_file.write(ids.data)
                digest.update(ids.data)
                written += len(ids)
            return written

        for passage, prompt, text in _encode(passages, tokenizer):
            if passage.prompt is not None:
                # The first token is never predicted, so an empty prompt gets one.
                lead = tokenizer.start or ([] if len(prompt) else [tokenizer.end])
                row = np.array(
                    [written, write(lead, prompt), write(text, [tokenizer.end])], np.int64
                )
                pair_file.write(row.data)
                digest.update(row.data)
            elif passage.continues:
                write(text)
            else:
                write([tokenizer.end] if written else [], tokenizer.start, text)
    return digest.hexdigest()[:12]


def _encode(
    passages: Iterable[Passage], tokenizer: Tokenizer
) -> Iterator[tuple[Passage, np.ndarray, np.ndarray]]:
    """Each with the ids of its prompt and its text. In batches, which fast tokenizers share out."""
    batch: list[Passage] = []
    characters = 0
    for passage in itertools.chain(passages, [None]):
        if passage is not None:
            batch.append(passage)
            characters += len(passage.text) + len(passage.prompt or "") + 64  # each has overhead
        if batch and (passage is None or characters >= CHARACTERS_AT_ONCE):
            ids = tokenizer.encode([text for p in batch for text in (p.prompt or "", p.text)])
            yield from zip(batch, ids[::2], ids[1::2], strict=True)
            batch, characters = [], 0
