"""Read tokens where they lie: in .bin files as nanoGPT and llm.c write them, or in .npy files."""

import bisect
import functools
import hashlib
import itertools
import re
from pathlib import Path

import numpy as np

from tasks.language_model.progress import reading_progress
from tasks.language_model.settings import Settings
from tasks.language_model.tokenizer import Tokenizer
from utils.errors import UsageError
from utils.files import short_hash, write_atomically
from utils.reading.caching import build_once, stamp_files
from utils.reading.leaks import identify

TOKEN_FILE = re.compile(r"\.(bin|npy)$", re.IGNORECASE)
HEADER_BYTES = 1024  # llm.c's. It begins with one of these numbers:
DTYPE_BY_MAGIC_NUMBER = {20240520: "uint16", 20240801: "uint32"}
TOKENS_AT_ONCE = 1 << 22
MOST_OPEN_FILES = 256


def holds_tokens(files: list[Path], settings: Settings) -> bool:
    return settings.reading_rules > 1 and bool(TOKEN_FILE.search(files[0].name))


class TokenFiles:
    """Serves as a Corpus of running text. Nothing is copied, and each file is checked once."""

    kind, has_prompts, trained = "tokens", False, np.empty(0, bool)

    def __init__(self, files: list[Path], settings: Settings, tokenizer: Tokenizer) -> None:
        dtype = settings.bin_dtype or ("uint16" if tokenizer.size <= 2**16 else "uint32")
        self.source, self.files = files[0], files
        self.tokens = JoinedFiles(files, dtype)
        home = settings.cache_folder / "checked"
        self.digest = short_hash([_check_once(file, dtype, tokenizer.size, home) for file in files])
        self.records = np.array([[0, identify([self.digest]).view(np.int64)[0], 0]])


class JoinedFiles:
    """Their tokens end to end, to be sliced like one array."""

    def __init__(self, files: list[Path], dtype: str) -> None:
        self.files = [(file, dtype, stamp_files([file])) for file in files]
        lengths = (len(_open(*file)) for file in self.files)
        self.starts = list(itertools.accumulate(lengths, initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, part: slice) -> np.ndarray:
        position, end, _ = part.indices(len(self))
        found = [np.empty(0, np.int64)]
        while position < end:
            index = bisect.bisect_right(self.starts, position) - 1
            start = self.starts[index]
            found.append(_open(*self.files[index])[position - start : end - start].astype(np.int64))
            position += len(found[-1])
        return np.concatenate(found)


@functools.lru_cache(MOST_OPEN_FILES)
def _open(file: Path, dtype: str, stamp: str) -> np.ndarray:
    """`stamp` keeps a file that was written anew from getting the old one's place in the cache."""
    try:
        if file.suffix.lower() == ".npy":
            tokens = np.load(file, mmap_mode="r")
        elif stated := DTYPE_BY_MAGIC_NUMBER.get(int(np.memmap(file, "<u4", "r", shape=1)[0])):
            tokens = np.memmap(file, stated, "r", offset=HEADER_BYTES)
        else:
            tokens = np.memmap(file, dtype, "r")
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"cannot read {file} as tokens: {error}") from error
    if not isinstance(tokens, np.ndarray) or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise UsageError(f"{file} must hold whole numbers in one dimension.")
    return tokens


def _check_once(file: Path, dtype: str, vocabulary: int, home: Path) -> str:
    """Gives the digest of its tokens."""
    stamp = stamp_files([file])

    def build(folder: Path) -> str:
        tokens, digest = _open(file, dtype, stamp), hashlib.sha256()
        # Read as 16 bits, ids of 32 bits give a zero or a one in every second place.
        head, is_raw = tokens[:TOKENS_AT_ONCE], file.suffix.lower() == ".bin"
        if is_raw and head.itemsize == 2 and len(head) > 32 and head[1::2].max() <= 1 < head.max():
            raise UsageError(f"{file} seems to hold ids of 32 bits. Use --task.bin_dtype uint32.")
        with reading_progress("Checking the tokens in", [file]) as advance:
            for start in range(0, len(tokens), TOKENS_AT_ONCE):
                part = tokens[start : start + TOKENS_AT_ONCE]
                if len(outside := np.flatnonzero((part < 0) | (part >= vocabulary))):
                    raise UsageError(
                        f"{file}, token {start + outside[0] + 1:,}: the id {part[outside[0]]} is "
                        f"not among the tokenizer's {vocabulary:,}. Name the one that wrote the "
                        "file in --task.tokenizer, or check --task.bin_dtype."
                    )
                digest.update(part.data)
                advance(part.nbytes)
        write_atomically(folder / "source", bytes(file))
        return digest.hexdigest()[:12]

    key = short_hash([file, dtype, vocabulary])
    return build_once(home / f"{file.name[:40]}-{key}", stamp, build).name
