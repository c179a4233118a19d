"""Read the rows of delimited text, such as CSV, and open Parquet files. Imports no torch."""

import contextlib
import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .missing import import_optional

COMPRESSED = r"(\.(gz|bz2|xz|zst))?"
"""A pattern for what may follow a text file's extension."""
QUOTING = "A cell that holds a quote must stand in quotes, with its own doubled."


def read_rows(
    file: Path, lines: Iterable[str], first_line: int = 1, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, after the number of the line where it begins. `dialect` is csv.reader's."""
    reader = csv.reader((f"{line}\n" for line in lines), **dialect)
    number = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():  # a spreadsheet writes an empty row as commas
                yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise UsageError(f"{file}, line {number}: not valid CSV ({error}). {QUOTING}") from error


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
