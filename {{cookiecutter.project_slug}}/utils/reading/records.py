"""Read the records of JSON Lines, a JSON array, CSV or Parquet. Imports no torch."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import short_hash
from ..textfiles import LONGEST_LINE, parse_json_lines, read_blocks, split_lines, stop
from . import tables
from .tables import COMPRESSED, OnError, plain_name

JSON_LINES = re.compile(rf"\.(jsonl|ndjson|json){COMPRESSED}$", re.IGNORECASE)
JSON = re.compile(rf"\.json{COMPRESSED}$", re.IGNORECASE)
CSV = re.compile(rf"\.(csv|tsv){COMPRESSED}$", re.IGNORECASE)
PARQUET = re.compile(r"\.parquet$", re.IGNORECASE)
FIRST_ITEM, NEXT_ITEM = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*")
ROWS_AT_ONCE = 256
MOST_LEVELS = 100

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]
"""Each with its origin, such as `a.jsonl, line 3`."""
Advance = Callable[[int], object]


def read_records(path: Path | str, **kinds: Any) -> list[Record]:
    """The named fields of each record, as in `read_records(path, text=str, label=str | int)`."""
    records = []
    for origin, record in stream_records(Path(path).expanduser(), kinds):
        for name, kind in kinds.items():
            if not isinstance(record.get(name), kind) or record[name] == "":
                wanted = getattr(kind, "__name__", kind)
                raise UsageError(f"{origin}: it needs a `{name}` ({wanted}).")
        records.append({name: record[name] for name in kinds})
    return records


def hold_out(records: list[Record], field: str) -> dict[str, list[Record]]:
    """By a hash of `field`, so that copies stay together, and new records move no old ones."""
    splits: dict[str, list[Record]] = {"train": [], "val": []}
    for record in records:
        splits["train" if int(short_hash(record[field]), 16) % 10 else "val"].append(record)
    if not all(splits.values()):
        raise UsageError(f"{len(records)} record(s) are too few to train and to validate on.")
    return splits


def stream_records(
    file: Path,
    names: Collection[str] = (),
    encoding: str | None = None,
    on_error: OnError = stop,
    advance: Advance | None = None,
) -> Records:
    """The fields in `names` are found in any spelling, and a table's header by them.

    A bad record goes to `on_error`. `advance` gets the number of the file's bytes that pass.
    """
    wanted = {plain_name(name): name for name in names}

    @functools.lru_cache(1024)
    def respell(key: str) -> str:
        return wanted.get(plain_name(key), key)

    if PARQUET.search(file.name):
        records = _read_parquet(file, advance)
    else:
        records = _read_text(file, read_blocks(file, encoding, advance), set(wanted), on_error)
    for origin, record in records:
        yield origin, {k if respell(k) in record else respell(k): v for k, v in record.items()}


def _read_text(file: Path, blocks: Iterator[str], wanted: set[str], on_error: OnError) -> Records:
    first = next(blocks)
    blocks = itertools.chain([first], blocks)
    if CSV.search(file.name):
        return _read_csv(file, split_lines(file, blocks), wanted, on_error)
    if JSON.search(file.name) and first.lstrip().startswith("["):
        return _read_json_array(file, blocks, on_error)
    lines = parse_json_lines(file, blocks, on_error)
    return ((f"{file}, line {line}", record) for line, record in lines)


def _read_csv(file: Path, lines: Iterator[str], wanted: set[str], on_error: OnError) -> Records:
    def count_known(cells: list[str]) -> int:
        return sum(plain_name(cell) in wanted for cell in set(cells))

    start = list(itertools.islice(lines, tables.LINES_BEFORE_HEADER))
    first_line = next(filter(str.strip, start), "")
    usual = next((mark for mark in ",;\t" if mark in first_line), ",")
    usual = "\t" if ".tsv" in file.name.lower() else usual
    place, delimiter = tables.find_header(start, [usual, *",;\t|"], count_known) or (0, usual)

    lines = itertools.chain(start[place:], lines)
    rows = tables.read_rows(file, lines, place + 1, delimiter=delimiter, strict=True)
    line, cells = next(rows, (0, []))
    header = [name.strip() for name in cells]
    if any(name and header.count(name) > 1 for name in set(header)):
        raise UsageError(f"{file}, line {line}: two columns have the same name, in {header}.")
    for line, row in tables.fit_rows(file, rows, len(header), delimiter, on_error):
        if any(header[len(row) :]):
            on_error(UsageError(f"{file}, line {line}: {len(row)} cell(s) for {header}."))
        elif row != cells or not wanted:  # `cat` repeats the header
            yield f"{file}, line {line}", dict(zip(header, row, strict=False))


def _read_json_array(file: Path, blocks: Iterable[str], on_error: OnError) -> Records:
    """A record at a time, so that memory follows the longest one."""
    decoder, text, line, number, unfinished = json.JSONDecoder(), "", 1, 0, 0
    for block in itertools.chain(blocks, [None]):
        text += block or ""
        if block is not None and len(text) < min(2 * unfinished, LONGEST_LINE):
            continue  # or a long record would be parsed again for each block
        place, fault = 0, json.JSONDecodeError("Expecting ',' or ']'", text, len(text))
        while opening := (NEXT_ITEM if number else FIRST_ITEM).match(text, place):
            try:
                record, end = decoder.raw_decode(text, opening.end())
                _check_depth(record)
            except json.JSONDecodeError as error:
                fault = error
                break
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"{file}, record {number + 1}: nested more than {MOST_LEVELS} levels deep, or "
                    "a number is too long."
                ) from error
            line, place, number = line + text.count("\n", place, end), end, number + 1
            origin = f"{file}, line {line} (the end of record {number})"
            if isinstance(record, dict):
                yield origin, record
            else:
                on_error(UsageError(f"{origin}: each item of the array must be an object."))
        faulty_line = line + text.count("\n", place, fault.pos)
        text, unfinished = text[place:], len(text) - place
        is_closed = re.fullmatch(r"\s*\]\s*" if number else r"\s*\[\s*\]\s*", text)
        if unfinished >= LONGEST_LINE or (block is None and not is_closed):
            limit = f", or a record of over {LONGEST_LINE:,} characters" * (block is not None)
            raise UsageError(f"{file}, line {faulty_line}: not valid JSON ({fault.msg}){limit}.")


def _check_depth(value: Any, levels: int = MOST_LEVELS) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for each in value.values() if isinstance(value, dict) else value:
            _check_depth(each, levels - 1)


def _read_parquet(file: Path, advance: Advance | None) -> Records:
    row = 0
    with tables.open_parquet(file, buffer_size=1 << 20) as table:
        bytes_in_a_row = file.stat().st_size / max(1, table.metadata.num_rows)
        for batch in table.iter_batches(ROWS_AT_ONCE, use_threads=False):
            for record in batch.to_pylist():
                row += 1
                yield f"{file}, row {row}", record
            if advance:
                advance(round(len(batch) * bytes_in_a_row))
