"""Read tables as spreadsheets save them, and open Parquet files. Imports no torch."""

import contextlib
import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..textfiles import LONGEST_LINE, stop
from .missing import import_optional

COMPRESSED = r"(\.(gz|bz2|xz|zst))?"
"""A pattern for what may follow a text file's extension."""
QUOTING = "A cell that holds a quote must stand in quotes, with its own doubled."
LINES_BEFORE_HEADER = 50

Rows = Iterator[tuple[int, list[str]]]
"""Each row's cells, after the number of the line where it begins."""
OnError = Callable[[UsageError], None]


def plain_name(name: str) -> str:
    """Without case, spaces and marks, so that `File Name` is `file_name`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name)).casefold()


def split_line(line: str, delimiter: str) -> list[str]:
    cells = csv.reader([line[:100_000].strip(" ")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(cells)]


def find_header(
    lines: list[str], delimiters: Iterable[str], count_known: Callable[[list[str]], int]
) -> tuple[int, str] | None:
    """The first line and delimiter that give the most known names. A title may stand above it."""
    counts = {
        (place, delimiter): count_known(split_line(line, delimiter))
        for place, line in enumerate(lines[:LINES_BEFORE_HEADER])
        for delimiter in delimiters
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def read_rows(file: Path, lines: Iterable[str], first_line: int = 1, **dialect: Any) -> Rows:
    """`dialect` is csv.reader's."""
    csv.field_size_limit(LONGEST_LINE)
    reader = csv.reader((f"{line}\n" for line in lines), **dialect)
    number = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():  # a spreadsheet writes an empty row as commas
                yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise UsageError(f"{file}, line {number}: not valid CSV ({error}). {QUOTING}") from error


def fit_rows(file: Path, rows: Rows, width: int, delimiter: str, on_error: OnError = stop) -> Rows:
    """Each with at most `width` cells."""
    for number, cells in rows:
        where = f"{file}, line {number}"
        if any(cells[width:]):
            cure = f"Put quotes around a cell that holds {delimiter!r}."
            on_error(UsageError(f"{where}: more cells than columns. {cure}"))
        elif delimiter == "\t" and _are_joined_rows(cells):
            problem = "a cell starts with a quote, and so takes in the next rows."
            on_error(UsageError(f"{where}: {problem} {QUOTING}"))
        else:
            yield number, cells[:width]


def _are_joined_rows(cells: list[str]) -> bool:
    """Many TSV files know no quoting. Then each of the row's lines has the tabs of a whole one."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(0 < line.count("\t") == len(cells) - 1 for line in lines)


@contextlib.contextmanager
def open_parquet(file: Path, **options: Any) -> Iterator[Any]:
    """pyarrow's ParquetFile. An error while it is read names the file."""
    parquet = import_optional("pyarrow.parquet", f"to read {file}")
    from pyarrow import ArrowException

    try:
        with parquet.ParquetFile(file, pre_buffer=False, **options) as opened:
            yield opened
    except UsageError:
        raise
    except (OSError, ValueError, IndexError, ArrowException) as error:
        raise UsageError(f"cannot read {file} as Parquet: {error}") from error


def check_encoding(key: str, encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UsageError(f"{key} {encoding!r} is no encoding, such as utf-8 or cp1251.") from None
