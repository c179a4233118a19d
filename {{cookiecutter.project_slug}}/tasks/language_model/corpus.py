"""Tokenise files once, in a stream, into a cache that is then mapped into memory."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from tasks.language_model.answers import characters_kept
from tasks.language_model.encoding import Encoder, Piece
from tasks.language_model.fields import choose_fields
from tasks.language_model.passages import Notes, Reader
from tasks.language_model.pieces import tokenise
from tasks.language_model.settings import Settings
from tasks.language_model.token_files import TokenFiles
from tasks.language_model.tokenizer import Tokenizer
from utils.files import short_hash, synced_file, write_atomically
from utils.reading.caching import MappedArray, build_once, stamp_files

CACHE_VERSION = 5  # raise it when you change how text becomes tokens


class Corpus:
    """All pieces end to end. `Piece` says what the three arrays hold."""

    def __init__(self, files: list[Path], settings: Settings, tokenizer: Tokenizer) -> None:
        self.source, self.files = files[0], files
        self.fields = choose_fields(files, settings)
        self.kind = self.fields.kind
        if settings.pairs_as_chats and self.kind == "pairs":
            self.kind = "chats"
        rules = self._hash_rules(settings, tokenizer)

        def build(folder: Path) -> str:
            reader, encoder = Reader(settings, self.fields), Encoder(tokenizer, settings)
            may_grow = len(files) > 1 or os.path.isdir(settings.data or "")
            home = settings.cache_folder / "pieces" / rules
            pieces = tokenise(files, reader, encoder, home, keep=may_grow)
            digest = self._join(pieces, encoder, folder, reader.notes)
            write_atomically(folder / "notes.json", json.dumps(asdict(reader.notes)))
            with (folder / "records").open("rb") as records:
                rest = [asdict(reader.notes), hashlib.file_digest(records, "sha256").hexdigest()]
            return f"{digest}-{short_hash(rest)[:6]}"

        name = f"{files[0].name[:40]}-{short_hash([files, rules])}"
        folder = build_once(settings.cache_folder / "tokens" / name, stamp_files(files), build)
        self.digest = folder.name.partition("-")[0]
        self.notes = Notes(**json.loads((folder / "notes.json").read_text()))
        self._tokens = MappedArray(folder / "tokens", tokenizer.dtype)
        self._trained = MappedArray(folder / "trained", bool)
        self._records = MappedArray(folder / "records", np.int64)
        self.has_prompts = len(self.trained) > 0

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens.values

    @property
    def trained(self) -> np.ndarray:
        return self._trained.values

    @property
    def records(self) -> np.ndarray:
        return self._records.values.reshape(-1, 3)

    def _hash_rules(self, settings: Settings, tokenizer: Tokenizer) -> str:
        """All that the tokens depend on, beside the files."""
        rules = [CACHE_VERSION, self.fields, tokenizer.identity, settings.reading_rules]
        rules += [settings.encoding, settings.split_field, settings.label_field]
        if self.kind == "chats":  # a template that cannot serve is refused here, before any work
            rules += [tokenizer.chat.identity, tokenizer.chat.end_of_turn]
            rules += [settings.context_length, settings.lossy_chats == "drop"]
        elif self.kind == "pairs":
            rules.append(characters_kept(settings.context_length))
        return short_hash(rules)

    def _join(self, pieces: Iterable[Piece], encoder: Encoder, folder: Path, notes: Notes) -> str:
        """Write them end to end, and return their digest, which a resume compares."""
        digest, written = hashlib.sha256(), 0
        last = np.empty(0, encoder.tokenizer.dtype)
        with (
            synced_file(folder / "tokens") as token_file,
            synced_file(folder / "trained") as trained_file,
            synced_file(folder / "records") as record_file,
        ):
            for tokens, trained, records, losses in pieces:
                for loss, origin in losses.tolist():
                    count, first = notes.losses.get(loss, (0, origin))
                    notes.losses[loss] = (count + 1, first)
                starts = records[:, 0]
                if self.kind == "text":
                    tokens, starts = _with_separators(tokens, starts, last, encoder)
                    last = tokens[-2:] if len(tokens) else last
                    digest.update(tokens.data)
                else:  # record by record, so that it does not depend on where the pieces were cut
                    for start, end in itertools.pairwise([*starts, len(tokens)]):
                        places = np.array([start, start + trained[start:end].argmax(), end])
                        digest.update(tokens[start:end].data)
                        digest.update((places + written).data)
                        digest.update(trained[start:end].data if self.kind == "chats" else b"")
                token_file.write(tokens.data)
                trained_file.write(trained.data)
                record_file.write(np.column_stack([starts + written, records[:, 1:]]).tobytes())
                written += len(tokens)
        return digest.hexdigest()[:12]


AnyCorpus = Corpus | TokenFiles


def _with_separators(
    tokens: np.ndarray, documents: np.ndarray, last: np.ndarray, encoder: Encoder
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens with the end token between documents, and where those then start.

    `last` are the tokens just before these.
    """
    end, tokens = encoder.tokenizer.end, np.concatenate([last, tokens])
    starts = documents + len(last)
    starts = starts[starts > 0]
    if encoder.settings.reading_rules > 1:  # a document may bring its own, also with a line break
        is_end = np.append(tokens == end, False)
        is_blank = np.isin(tokens[starts - 1], encoder.tokenizer.line_break)
        starts = starts[~(is_end[starts] | is_end[starts - 1] | is_end[starts - 2] & is_blank)]
    documents = documents + starts.searchsorted(documents + len(last), "right")
    return np.insert(tokens, starts, end)[len(last) :], documents
