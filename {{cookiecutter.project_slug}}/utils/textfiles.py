"""Read text as users have it: compressed or not, in any encoding, with any line ends."""

import codecs
import contextlib
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from bs4.dammit import UnicodeDammit
from xopen import xopen

from .errors import UsageError

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns even of an empty file

BLOCK_BYTES = 1 << 18
LONGEST_LINE = 32_000_000
"""In bytes, for formats that are read a line at a time. Plain text may have any."""


def read_blocks(
    path: Path, encoding: str | None = None, advance: Callable[[int], object] | None = None
) -> Iterator[str]:
    """The text in blocks, without a BOM and with `\\n` for line ends.

    Without an `encoding`, it must be UTF-8, UTF-16 or UTF-32. `advance` gets the number of the
    file's bytes that each block took.
    """
    line, done = 1, 0
    with open_bytes(path) as (raw, file):
        block = file.read(BLOCK_BYTES)
        decoder = codecs.getincrementaldecoder(encoding or json.detect_encoding(block))()
        with_newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
        is_first = True
        while True:
            try:
                text = with_newlines.decode(block, final=not block)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].count(b"\n")
                raise UsageError(
                    f"{path}, line {line}: this is not {(encoding or error.encoding).upper()} "
                    "text. Save it as UTF-8 or, for data, name its encoding in --task.encoding."
                ) from error
            if is_first and "\0" in text[:4096]:
                raise UsageError(f"{path} is not a text file. Convert it to plain text.")
            if advance:
                advance(raw.tell() - done)
                done = raw.tell()
            yield text.removeprefix("\ufeff") if is_first else text
            if not block:
                return
            line += text.count("\n")
            block, is_first = file.read(BLOCK_BYTES), False


def decode(content: bytes) -> tuple[str, str | None]:
    """A table's or a settings file's text, and its encoding: Unicode, or else Excel's own.

    The encoding is None if the bytes fit none, or not the one that their BOM names.
    """
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding
    defies_its_bom = decoded.detector.sniffed_encoding not in (None, encoding)
    is_damaged = decoded.contains_replacement_characters or defies_its_bom
    return text, None if text and is_damaged else encoding


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file as it is, and decompressed. Given no name, xopen goes by the content."""
    try:
        with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
            yield raw, file
    except UsageError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {path}: {reason}.") from error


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
