"""From a file to a table's cells: CSV and its kin, lists of words, JSON Lines and Parquet."""

import contextlib
import io
import itertools
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import clevercsv

from tasks.classification.decoding import EXTENSIONS, is_image_name
from tasks.classification.reading.columns import Table, find_by_name
from tasks.classification.reading.parquet import is_parquet, read_columns
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.reading.listing import SPLIT_NAMES, is_folder, list_entries
from utils.reading.tables import (
    COMPRESSED,
    LINES_BEFORE_HEADER,
    Rows,
    find_header,
    fit_rows,
    read_rows,
    split_line,
)
from utils.textfiles import decode, open_bytes, parse_json_lines, read_blocks, split_lines

log = logging.getLogger(__name__)

TABLE_NAME = re.compile(rf"\.(csv|tsv|txt|jsonl|parquet){COMPRESSED}$", re.IGNORECASE)
MOST_TABLES_IN_A_FOLDER = 50  # more are a text file beside each image
MOST_TABLES_TO_JOIN = 20
LINES_IN_A_SAMPLE = 200
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
PATH_AND_REST = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, EXTENSIONS))})(?!\S)|\S*)\s*(.*)", re.IGNORECASE
)
NUMBERS = re.compile(r"[-+.\de\s]*")


def list_tables(folder: Path) -> list[Path]:
    files = [
        Path(e) for e in list_entries(folder) if TABLE_NAME.search(e.name) and not is_folder(e)
    ]
    if len(files) > MOST_TABLES_IN_A_FOLDER:
        files = [file for file in files if file.suffix != ".txt" or file.stem in SPLIT_NAMES]
    return files


def open_table(file: Path, settings: Settings, is_an_id: Callable[[str], bool]) -> Table:
    """`is_an_id` tells whether a text is the name of an image, and so cannot be a column's."""
    if is_parquet(file):
        return read_columns(file)
    lines, is_a_guess = _read_lines(file, settings.encoding)
    looks_like_json = "".join(lines[:LINES_BEFORE_HEADER]).lstrip().startswith(("{", "["))
    if ".jsonl" in file.name.lower() or (looks_like_json and ".csv" not in file.name.lower()):
        return replace(_read_json_lines(file, lines), encoding_is_a_guess=is_a_guess)

    delimiter = DELIMITERS.get(settings.delimiter or "") or _guess_delimiter(lines, settings)
    first, header = _find_header(lines, delimiter, settings, is_an_id)
    if delimiter == " " and not header:
        rows = _read_word_list(lines, first, is_an_id)
    else:
        rows = _read_csv(file, lines, first, delimiter)
    return replace(_collect(file, rows, header, delimiter), encoding_is_a_guess=is_a_guess)


def join_paths(table: Table, settings: Settings, is_an_id: Callable[[str], bool]) -> None:
    """If no cell names an image, a table beside it may have a path for each id in column 1."""
    cells = (cell for column in table.columns.values() for cell in column[:LINES_BEFORE_HEADER])
    if not table.lines or any(is_image_name(cell) or is_an_id(cell) for cell in cells):
        return
    for file in list_tables(table.file.parent)[:MOST_TABLES_TO_JOIN]:
        with contextlib.suppress(UsageError, ValueError, LookupError):
            ids, *others = open_table(file, settings, is_an_id).columns.values()
            (paths,) = (column for column in others if all(map(is_image_name, column)))
            path_of, first = dict(zip(ids, paths, strict=True)), next(iter(table.columns), "")
            table.columns[first] = [path_of[cell] for cell in table[first]]
            log.info("%s has the path for each id in %s.", file.name, table.file.name)
            return


def _read_lines(file: Path, encoding: str | None) -> tuple[list[str], bool]:
    """Also tells whether the encoding is a guess."""
    if encoding:
        return list(split_lines(file, read_blocks(file, encoding))), False
    with open_bytes(file) as (_, opened):
        text, encoding = decode(opened.read())
    if not encoding or "\0" in text[:4096]:
        raise UsageError(
            f"{file} is not a text file, or in an unknown encoding. Save it as CSV in UTF-8, or "
            "name its encoding in --task.encoding."
        )
    if not encoding.startswith("utf"):
        log.info("Reading %s as %s. --task.encoding names another.", file.name, encoding)
    return list(split_lines(file, io.StringIO(text, newline=None))), not encoding.startswith("utf")


def _read_json_lines(file: Path, lines: list[str]) -> Table:
    """A field that a line lacks is empty there."""
    fields: dict[str, dict[int, Any]] = defaultdict(dict)
    blocks, numbers = (f"{line}\n" for line in lines), []
    for number, record in parse_json_lines(file, blocks, parse_int=str, parse_float=str):
        numbers.append(number)
        for name, value in record.items():
            fields[name][number] = value
    if not numbers:
        raise UsageError(f"{file} has no rows.")
    table = Table(file, numbers)
    for name, values in fields.items():
        table.add_column(name, list(map(values.get, numbers)))
    return table


def _guess_delimiter(lines: list[str], settings: Settings) -> str:
    """A label such as `shark, white` misleads any sniffer, so it chooses only among the marks that
    set off an image's name, or the name of the images' column.
    """

    def sets_off_a_path(mark: str) -> bool:
        rows = (split_line(line, mark) for line in lines[:LINES_BEFORE_HEADER])
        return any(
            any(map(is_image_name, cells)) or find_by_name("path", cells, settings)
            for cells in rows
            if len(cells) > 1
        )

    marks = [mark for mark in DELIMITERS.values() if sets_off_a_path(mark)]
    marks = [mark for mark in marks if mark != " "] or marks
    if len(marks) == 1:
        return marks[0]
    sample = "\n".join(line[:10_000] for line in lines[:LINES_IN_A_SAMPLE] if line.strip())
    dialect = clevercsv.Detector().detect(sample, delimiters=marks or list(",;\t|"))
    return (dialect and dialect.delimiter) or " "


def _find_header(
    lines: list[str], delimiter: str, settings: Settings, is_an_id: Callable[[str], bool]
) -> tuple[int, list[str] | None]:
    """The line where the rows begin, and the columns' names."""

    def count_known(cells: list[str]) -> int:
        known = sum(bool(find_by_name(role, cells, settings)) for role in ("path", "label"))
        return known if sum(map(bool, cells)) > 1 else 0

    def with_path(header: list[str], row: list[str]) -> list[str]:
        """R names no column of row names."""
        return ["path", *header] if len(header) == len(row) - 1 > 1 else header

    start = [split_line(line, delimiter) for line in lines[:LINES_BEFORE_HEADER]]
    with_images = [n for n, row in enumerate(start) if row[1:] and any(map(is_image_name, row))]
    if found := find_header(lines[: min(with_images, default=None)], delimiter, count_known):
        header, first = start[found[0]], found[0] + 1
        is_bare = first in with_images and not find_by_name("path", header, settings)
        return first, with_path(header, start[first]) if is_bare else header

    for names_an_image in (is_image_name, is_an_id):
        for number, cells in enumerate(start):
            if any(map(names_an_image, cells)):
                above = start[number - 1] if number else []
                above = with_path(above, cells) if len(above) > 2 else above
                return number, above if len(above) == len(cells) > 2 else None
    return 0, None


def _read_csv(file: Path, lines: list[str], first: int, delimiter: str) -> Rows:
    rows = read_rows(file, lines[first:], first + 1, delimiter=delimiter, skipinitialspace=True)
    for number, cells in rows:
        # Such a cell takes in the line break of each line that is left.
        if "\n" in cells[-1].strip() and number + "".join(cells).count("\n") > len(lines):
            raise UsageError(f"{file}, line {number}: a quote is not closed.")
        yield number, [cell.strip() for cell in cells]


def _read_word_list(lines: list[str], first: int, is_an_id: Callable[[str], bool]) -> Rows:
    """A path, and then its label. Both may hold spaces, but numbers are columns of their own."""
    line = "".join(lines[first : first + 1]).strip()
    if not is_an_id(line) and is_image_name(line) and is_an_id(line.partition(" ")[2]):
        yield from enumerate((line.split(maxsplit=1) for line in lines[first:]), first + 1)
        return  # the path comes last, after an id or a label
    pairs = [PATH_AND_REST.findall(line.strip())[0] for line in lines[first:]]
    widths = {len(rest.split()) for path, rest in pairs if path}
    are_columns = len(widths) == 1 and all(NUMBERS.fullmatch(rest) for _, rest in pairs)
    for number, (path, rest) in enumerate(pairs, first + 1):
        yield number, [path, *rest.split()] if are_columns else [path, rest]


def _collect(file: Path, rows: Rows, header: list[str] | None, delimiter: str) -> Table:
    """Without a header, the columns are called 1, 2 and so on, and the first row sets how many."""
    rows = (row for row in rows if any(row[1]))
    first = list(itertools.islice(rows, 1))
    names = header or [str(place + 1) for _, cells in first for place in range(len(cells))]
    columns: list[list[str]] = [[] for _ in names]
    numbers = []
    for number, cells in fit_rows(file, itertools.chain(first, rows), len(names), delimiter):
        cells += [""] * (len(names) - len(cells))
        if cells != header:  # `cat` repeats it
            numbers.append(number)
            for column, cell in zip(columns, cells, strict=True):
                column.append(sys.intern(cell))
    table = Table(file, numbers, has_header=header is not None)
    for name, column in zip(names, columns, strict=True):
        while name and name in table.columns:  # both stay, so that neither is picked unasked
            name += "'"
        table.columns.setdefault(name, column)
    return table
