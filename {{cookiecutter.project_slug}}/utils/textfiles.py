"""Read text as users have it: gzipped or not, UTF-8 or UTF-16, with any line ends."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from utils.errors import UsageError

BLOCK_BYTES = 1 << 18
LONGEST_LINE = 32_000_000
"""In bytes, for formats that are read a line at a time. Plain text may have any."""
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, or an Office file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
}


class EncodingError(UsageError):
    """The file is in another encoding than it was read in."""


def read_blocks(
    path: Path, encoding: str | None = None, advance: Callable[[int], object] | None = None
) -> Iterator[str]:
    """The text in blocks, without a BOM and with `\\n` for line ends.

    `advance` gets the number of the file's bytes that each block took.
    """
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            block, line, done = file.read(BLOCK_BYTES), 1, 0
            encoding = encoding or _detect_encoding(path, block)
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
            while True:
                text = decoder.decode(block, final=not block)
                if "\0" in text[:4096] and not done:
                    raise UsageError(f"{path} is not a text file.")
                if advance:
                    advance(raw.tell() - done)
                yield text
                if not block:
                    return
                line, done, block = line + text.count("\n"), raw.tell(), file.read(BLOCK_BYTES)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise EncodingError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {path}: {reason}.") from error


def guess_encoding(path: Path) -> str | None:
    """Windows-1252, as Excel and Notepad write it, for a file that is no Unicode."""
    try:
        for _ in split_lines(path, read_blocks(path)):
            pass
    except EncodingError:
        with path.open("rb") as file:
            if json.detect_encoding(file.read(4)) != "utf-8":  # its BOM says that it is broken
                raise
        return "cp1252"
    return None


def _detect_encoding(path: Path, start: bytes) -> str:
    for signature, what in NOT_TEXT.items():
        if start.startswith(signature):
            raise UsageError(f"{path} is {what}. Convert it to plain or gzipped text.")
    return json.detect_encoding(start)  # by the BOM, or else by where the zero bytes are


def split_lines(path: Path, blocks: Iterable[str]) -> Iterator[str]:
    """Unlike `str.splitlines`, at `\\n` alone: JSON may hold the other separators as they are."""
    unfinished: list[str] = []
    number, size = 1, 0
    for block in blocks:
        first, *others = block.split("\n")
        unfinished.append(first)
        if (size := size + len(first.encode())) > LONGEST_LINE:
            raise UsageError(f"{path}, line {number}: longer than {LONGEST_LINE:,} bytes.")
        if others:
            yield "".join(unfinished)
            yield from others[:-1]
            unfinished, number, size = others[-1:], number + len(others), len(others[-1].encode())
    yield "".join(unfinished)


def stop(error: UsageError) -> None:
    raise error


def parse_json_lines(
    path: Path, blocks: Iterable[str], on_error: Callable[[UsageError], None] = stop, **options: Any
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object. Blank lines are skipped. `options` are JSONDecoder's."""
    decoder = json.JSONDecoder(**options)
    for number, line in enumerate(split_lines(path, blocks), 1):
        if not (line := line.strip().lstrip("\ufeff")):  # `cat` leaves each file's BOM
            continue
        try:
            record, fault = decoder.decode(line), ""
        except json.JSONDecodeError as error:
            record, fault = None, f"not valid JSON ({error.msg}, column {error.colno}); "
        except (ValueError, RecursionError):
            record, fault = None, "a number is too long, or the nesting too deep; "
        if isinstance(record, dict):
            yield number, record
        else:
            on_error(UsageError(f"{path}, line {number}: {fault}each line must hold one object."))
