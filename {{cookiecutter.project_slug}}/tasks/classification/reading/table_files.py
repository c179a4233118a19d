"""From a file to a table's cells: CSV and its kin, lists of words, JSON Lines and Parquet."""

import csv
import io
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import clevercsv

from tasks.classification.decoding import EXTENSIONS, is_image_name
from tasks.classification.reading.columns import Table, find_by_name
from tasks.classification.reading.parquet import is_parquet, read_columns
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.reading.tables import COMPRESSED, read_rows
from utils.textfiles import decode, open_bytes, parse_json_lines, read_blocks, split_lines

log = logging.getLogger(__name__)

TABLE_NAME = re.compile(rf"\.(csv|tsv|txt|jsonl|parquet){COMPRESSED}$", re.IGNORECASE)
LINES_BEFORE_HEADER = 50
LINES_IN_A_SAMPLE = 200
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
PATH_AND_REST = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, EXTENSIONS))})(?!\S)|\S*)\s*(.*)", re.IGNORECASE
)
NUMBERS = re.compile(r"[-+.\de\s]*")


def open_table(file: Path, settings: Settings, is_an_id: Callable[[str], bool]) -> Table:
    """`is_an_id` tells whether a text is the name of an image, and so cannot be a column's."""
    if is_parquet(file):
        return read_columns(file)
    lines = _read_lines(file, settings.encoding)
    looks_like_json = "".join(lines[:LINES_BEFORE_HEADER]).lstrip().startswith(("{", "["))
    if ".jsonl" in file.name.lower() or (looks_like_json and ".csv" not in file.name.lower()):
        return _read_json_lines(file, lines)

    delimiter = DELIMITERS.get(settings.delimiter or "") or _guess_delimiter(lines, settings)
    start = [_split(line, delimiter) for line in lines[:LINES_BEFORE_HEADER]]
    first, header = _find_header(file, start, settings, is_an_id)
    if delimiter == " " and not header:
        rows = _read_word_list(lines, first)
    else:
        rows = _read_csv(file, lines, first, delimiter)
    return _collect(file, rows, header, delimiter)


def _read_lines(file: Path, encoding: str | None) -> list[str]:
    if encoding:
        return list(split_lines(file, read_blocks(file, encoding)))
    with open_bytes(file) as (_, opened):
        text, encoding = decode(opened.read())
    if not encoding or "\0" in text[:4096]:
        raise UsageError(
            f"{file} is not a text file, or in an unknown encoding. Save it as CSV in UTF-8, or "
            "name its encoding in --task.encoding."
        )
    if not encoding.startswith("utf"):
        log.info("Reading %s as %s. --task.encoding names another.", file.name, encoding)
    return list(split_lines(file, io.StringIO(text, newline=None)))


def _read_json_lines(file: Path, lines: list[str]) -> Table:
    """A field that a line lacks is empty there."""
    table, numbers = Table(file, [], [], []), list[int]()
    blocks = (f"{line}\n" for line in lines)
    for number, record in parse_json_lines(file, blocks, parse_int=str, parse_float=str):
        for name in record:
            if name not in table.names:
                table.names.append(name)
                table.columns.append([""] * len(numbers))
        for name, column in zip(table.names, table.columns, strict=True):
            value = record.get(name)
            if isinstance(value, list | dict | float):  # a float is NaN
                table.first_lists.setdefault(name, len(numbers))
                value = json.dumps(value, ensure_ascii=False)
            column.append("" if value is None else sys.intern(str(value).strip()))
        numbers.append(number)
    if not numbers:
        raise UsageError(f"{file} has no rows.")
    table.lines = numbers
    return table


def _guess_delimiter(lines: list[str], settings: Settings) -> str:
    """A label such as `shark, white` misleads any sniffer, so it chooses only among the marks that
    set off an image's name, or the name of the images' column.
    """

    def sets_off_a_path(mark: str) -> bool:
        rows = (_split(line, mark) for line in lines[:LINES_BEFORE_HEADER])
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


def _split(line: str, delimiter: str) -> list[str]:
    cells = csv.reader([line[:100_000].strip(" ")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(cells)]


def _find_header(
    file: Path, start: list[list[str]], settings: Settings, is_an_id: Callable[[str], bool]
) -> tuple[int, list[str] | None]:
    """The line where the rows begin, and the columns' names. A title may stand above them."""
    header, most_known = None, 0
    for number, cells in enumerate(start):
        if sum(map(bool, cells)) < 2:
            continue
        if any(map(is_image_name, cells)):
            break
        known = sum(bool(find_by_name(role, cells, settings)) for role in ("path", "label"))
        if known > most_known:
            header, most_known = number, known
    if header is not None:
        return header + 1, start[header]

    for names_an_image in (is_image_name, is_an_id):
        for number, cells in enumerate(start):
            if any(map(names_an_image, cells)):
                above = start[number - 1] if number else []
                if len(above) == len(cells) - 1 > 2:  # R names no column of row names
                    above = ["path", *above]
                return number, above if len(above) == len(cells) > 2 else None
    raise UsageError(
        f"{file} is a file, but no table with a column of images and one of labels. If it is one, "
        "set --task.image_dir, --task.path_column or --task.delimiter."
    )


def _read_csv(
    file: Path, lines: list[str], first: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    rows = read_rows(file, lines[first:], first + 1, delimiter=delimiter, skipinitialspace=True)
    for number, cells in rows:
        # Such a cell takes in the line break of each line that is left.
        if "\n" in cells[-1].strip() and number + "".join(cells).count("\n") > len(lines):
            raise UsageError(f"{file}, line {number}: a quote is not closed.")
        yield number, [cell.strip() for cell in cells]


def _read_word_list(lines: list[str], first: int) -> Iterator[tuple[int, list[str]]]:
    """A path, and then its label. Both may hold spaces, but numbers are columns of their own."""
    pairs = [PATH_AND_REST.findall(line.strip())[0] for line in lines[first:]]
    widths = {len(rest.split()) for path, rest in pairs if path}
    are_columns = len(widths) == 1 and all(NUMBERS.fullmatch(rest) for _, rest in pairs)
    for number, (path, rest) in enumerate(pairs, first + 1):
        yield number, [path, *rest.split()] if are_columns else [path, rest]


def _collect(
    file: Path, rows: Iterator[tuple[int, list[str]]], header: list[str] | None, delimiter: str
) -> Table:
    """Without a header, the columns are called 1, 2 and so on, and the first row sets how many."""
    names, numbers = header or [], []
    columns: list[list[str]] = [[] for _ in names]
    for number, cells in rows:
        if not any(cells):
            continue
        if not names:
            names = [str(place + 1) for place in range(len(cells))]
            columns = [[] for _ in names]
        cells += [""] * (len(names) - len(cells))
        if any(cells[len(names) :]):
            raise UsageError(
                f"{file}, line {number}: more cells than columns. Put quotes around any "
                f"{delimiter!r}, or name the right --task.delimiter."
            )
        if cells[: len(names)] != header:  # `cat` repeats it
            numbers.append(number)
            for column, cell in zip(columns, cells, strict=False):
                column.append(sys.intern(cell))
    return Table(file, names, columns, numbers, has_header=header is not None)
