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
from utils.errors import UsageError
from utils.files import short_hash, write_atomically
from utils.reading.caching import build_once, stamp_files
from utils.reading.leaks import identify

TOKEN_FILE = re.compile(r"\.(bin|npy)$", re.IGNORECASE)
HEADER_BYTES = 1024  # llm.c's. It begins with one of these numbers:
DTYPE_BY_MAGIC_NUMBER = {20240520: "uint16", 20240801: "uint32"}
TOKENS_AT_ONCE = 1 << 22
MOST_OPEN_FILES = 256


class TokenFiles:
    """Serves as a Corpus of running text. Nothing is copied, and each file is checked once."""

    kind = "tokens"

    def __init__(self, files: list[Path], settings: Settings, vocabulary: int) -> None:
        dtype = settings.bin_dtype or ("uint16" if vocabulary <= 2**16 else "uint32")
        self.source, self.files = files[0], files
        self.tokens = JoinedFiles(files, dtype)
        self.pairs = np.empty((0, 3), np.int64)
        home = settings.cache_folder / "checked"
        self.digest = short_hash([_check_once(file, dtype, vocabulary, home) for file in files])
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
        if file.suffix.lower() == ".bin" and tokens.itemsize == 2:
            _check_width(file, tokens[:TOKENS_AT_ONCE])
        with reading_progress("Checking the tokens in", [file]) as advance:
            for start in range(0, len(tokens), TOKENS_AT_ONCE):
                part = tokens[start : start + TOKENS_AT_ONCE]
                _check_range(file, part, start, vocabulary)
                digest.update(part.data)
                advance(part.nbytes)
        write_atomically(folder / "source", bytes(file))
        return digest.hexdigest()[:12]

    key = short_hash([file, dtype, vocabulary])
    return build_once(home / f"{file.name[:40]}-{key}", stamp, build).name


def _check_width(file: Path, tokens: np.ndarray) -> None:
    """Read as 16 bits, ids of 32 bits give a zero or a one in every second place."""
    if len(tokens) > 32 and tokens[1::2].max() <= 1 < tokens.max():
        raise UsageError(f"{file} seems to hold ids of 32 bits. Use --task.bin_dtype uint32.")


def _check_range(file: Path, tokens: np.ndarray, start: int, vocabulary: int) -> None:
    if len(outside := np.flatnonzero((tokens < 0) | (tokens >= vocabulary))):
        raise UsageError(
            f"{file}, token {start + outside[0] + 1:,}: the id {tokens[outside[0]]} is not among "
            f"the tokenizer's {vocabulary:,}. Name the one that wrote the file in "
            "--task.tokenizer, such as openai-community/gpt2, or check --task.bin_dtype."
        )
