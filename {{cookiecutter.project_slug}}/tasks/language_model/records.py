"""Read the records of JSON Lines, a JSON array, CSV or Parquet, as a stream."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tasks.language_model.settings import Settings
from utils.errors import UsageError
from utils.reading.missing import import_optional
from utils.reading.tables import COMPRESSED, QUOTING, open_parquet, read_rows
from utils.textfiles import LONGEST_LINE, parse_json_lines, read_blocks, split_lines

JSON_LINES = re.compile(rf"\.(jsonl|ndjson|json){COMPRESSED}$", re.IGNORECASE)
JSON = re.compile(rf"\.json{COMPRESSED}$", re.IGNORECASE)
CSV = re.compile(rf"\.(csv|tsv){COMPRESSED}$", re.IGNORECASE)
PARQUET = re.compile(r"\.parquet$", re.IGNORECASE)
ROWS_AT_ONCE = 256

Records = Iterator[tuple[str, dict[str, Any]]]
"""Each with its origin, such as `a.jsonl, line 3`."""
OnError = Callable[[UsageError], None]
Advance = Callable[[int], object]


def holds_records(file: Path, settings: Settings) -> bool:
    is_csv = CSV.search(file.name) and settings.reading_rules > 1  # else it is plain text
    return bool(is_csv or JSON_LINES.search(file.name) or PARQUET.search(file.name))


def read_records(
    file: Path, encoding: str | None, on_error: OnError, advance: Advance | None = None
) -> Records:
    """A bad record goes to `on_error`. `advance` gets the number of the file's bytes that pass."""
    if PARQUET.search(file.name):
        return _read_parquet(file, advance)
    blocks = read_blocks(file, encoding, advance)
    first = next(blocks)
    blocks = itertools.chain([first], blocks)
    if table := CSV.search(file.name):
        header = first.lstrip().partition("\n")[0]
        delimiters = "\t" if table[1].lower() == "tsv" else ",;\t"  # the first that the header has
        delimiter = next((each for each in delimiters if each in header), delimiters[0])
        return _read_csv(file, blocks, delimiter, on_error)
    if JSON.search(file.name) and first.lstrip().startswith("["):
        return _read_json_array(file, blocks, on_error)
    lines = parse_json_lines(file, blocks, on_error)
    return ((f"{file}, line {line}", record) for line, record in lines)


def _read_json_array(file: Path, blocks: Iterable[str], on_error: OnError) -> Records:
    """The parser is fed a line at a time, as it counts no lines itself."""
    ijson = import_optional("ijson", f"to read {file}")
    finished = ijson.sendable_list()
    parser = ijson.items_coro(finished, "item", use_float=True)
    line, number = 1, 0
    try:
        for part in (part for block in blocks for part in re.findall(r".+\n?|\n", block)):
            parser.send(part.encode())
            for record in finished:
                number += 1
                origin = f"{file}, line {line} (the end of record {number})"
                if isinstance(record, dict):
                    yield origin, record
                else:
                    on_error(UsageError(f"{origin}: each item of the array must be an object."))
            finished.clear()
            line += part.endswith("\n")
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"{file}, line {line}: not valid JSON ({reason}).") from error


def _read_csv(file: Path, blocks: Iterable[str], delimiter: str, on_error: OnError) -> Records:
    csv.field_size_limit(LONGEST_LINE)
    header: list[str] = []
    for line, row in read_rows(file, split_lines(file, blocks), delimiter=delimiter, strict=True):
        origin = f"{file}, line {line}"
        if not header:
            header = [name.strip() for name in row]
            if len(set(header)) < len(header):
                raise UsageError(f"{origin}: two columns have the same name, in {header}.")
        elif delimiter == "\t" and _are_joined_rows(row):
            problem = f"{origin}: a cell starts with a quote, and so takes in the next rows."
            on_error(UsageError(f"{problem} {QUOTING}"))
        elif len(row) == len(header):
            yield origin, dict(zip(header, row, strict=True))
        else:
            problem = f"{origin}: {len(row)} cell(s) for the columns {header}."
            on_error(UsageError(f"{problem} Put quotes around a cell that holds {delimiter!r}."))


def _are_joined_rows(row: list[str]) -> bool:
    """Many TSV files know no quoting. Then each of the row's lines has the tabs of a whole one."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(0 < line.count("\t") == len(row) - 1 for line in lines)


def _read_parquet(file: Path, advance: Advance | None) -> Records:
    row = 0
    with open_parquet(file, buffer_size=1 << 20) as table:
        bytes_in_a_row = file.stat().st_size / max(1, table.metadata.num_rows)
        for batch in table.iter_batches(ROWS_AT_ONCE, use_threads=False):
            for record in batch.to_pylist():
                row += 1
                yield f"{file}, row {row}", record
            if advance:
                advance(round(len(batch) * bytes_in_a_row))
