"""Read a table of images and labels: CSV, TSV or JSON Lines, from Kaggle or a spreadsheet."""

import csv
import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tasks.classification.decoding import EXTENSIONS, is_image, suffix
from tasks.classification.images import Split, make_splits
from tasks.classification.settings import Settings
from utils.errors import UsageError, unknown
from utils.listing import SPLIT_NAMES, is_folder, list_entries, normal_name
from utils.textfiles import guess_encoding, parse_json_lines, read_blocks, split_lines

log = logging.getLogger(__name__)

# The names that each column goes by, without case, spaces and marks. An earlier pattern wins.
COLUMNS = {
    "path": [
        "(image|img)?(file)?paths?|(image|img)?file(name)?s?",
        "(image|img|photo)s?(name|id)?",
        "id|name",
    ],
    "label": ["labels?", "class(name)?|category|target|species|breed|diagnosis"],
    "split": ["split|set|subset|dataset|partition|usage"],
    "group": ["group(id)?", "(patient|subject)(id)?"],
}
LINES_BEFORE_HEADER = 50


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None = None
    group: str | None = None


def read_table(
    table: Path, settings: Settings, known: list[str] | None = None
) -> tuple[list[str], dict[str, Split]]:
    """The classes and splits that a folder of the same images would give, in any order of rows."""
    rows = _sort_into_splits(table, _read_rows(table, settings))
    root = Path(settings.image_dir or table.parent)
    finder = _Finder(table, root)
    files: dict[str, dict[str, list[str]]] = {split: defaultdict(list) for split in rows}
    first_rows: dict[str, Row] = {}
    repeats = 0
    for split in rows:
        for row, path in zip(rows[split], finder.find_all(rows[split], split), strict=True):
            if (first := first_rows.setdefault(path, row)) is row:
                files[split][row.label].append(path)
            elif first[2:] == row[2:]:
                repeats += 1
            else:
                raise UsageError(
                    f"{table}, lines {first.line} and {row.line}: {row.path} is listed twice, "
                    "with another label, split or group."
                )
        for paths in files[split].values():
            paths.sort(key=lambda path: normal_name(path).split("/"))
    if repeats:
        log.warning("Ignoring %d row(s) of %s that repeat another.", repeats, table)
    if not rows or (not known and "train" not in rows):
        raise UsageError(f"{table} has no rows to {'score' if known else 'train on'}.")
    if not known:
        _check_labels(table, sorted(files["train"]))

    classes, splits = make_splits(files, dict.fromkeys(files, root), table, known)
    if "train" in rows and rows["train"][0].group is not None:
        groups = [first_rows[os.fsdecode(path)].group or "" for path in splits["train"].images]
        splits["train"] = replace(splits["train"], groups=np.unique(groups, return_inverse=True)[1])
    return classes, splits


def _check_labels(table: Path, classes: list[str]) -> None:
    if len(classes) < 2:
        raise UsageError(f"{table} needs at least two labels in training, but has {classes}.")
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(re.sub(r"\.0+$", "", name.casefold()), name)
        if other != name:
            log.warning("%s: the labels %r and %r count as two classes.", table, other, name)


def _sort_into_splits(table: Path, rows: Iterator[Row]) -> dict[str, list[Row]]:
    splits: dict[str, list[Row]] = {"train": [], "val": [], "test": []}
    first_of_group: dict[str, Row] = {}
    unlabelled = 0
    for row in rows:
        where, name = f"{table}, line {row.line}:", "train" if row.split is None else row.split
        if name.lower() not in SPLIT_NAMES:
            error = unknown("split", name, splits)
            raise UsageError(f"{where} {error} --task.split_column none ignores that column.")
        row = row._replace(split=(split := SPLIT_NAMES[name.lower()]))
        if not row.label and split == "test":
            unlabelled += 1
            continue
        for role in ("path", "label", "group"):
            if getattr(row, role) == "":
                raise UsageError(f"{where} the {role} is empty.")
        if row.group and (first := first_of_group.setdefault(row.group, row)).split != split:
            raise UsageError(
                f"{where} the group {row.group!r} is in {split} here, and in {first.split} on line "
                f"{first.line}. --task.group_column none allows that."
            )
        splits[split].append(row)
    if unlabelled:
        log.warning("Ignoring %d test row(s) of %s that have no label.", unlabelled, table)
    return {split: found for split, found in splits.items() if found}


# ---- From the file to rows ----


def _read_rows(table: Path, settings: Settings) -> Iterator[Row]:
    encoding = guess_encoding(table)
    start = list(
        itertools.islice(split_lines(table, read_blocks(table, encoding)), LINES_BEFORE_HEADER)
    )
    is_json = "".join(start).lstrip().startswith(("{", "[")) and ".csv" not in table.name.lower()
    is_json, blocks = is_json or ".jsonl" in table.name.lower(), read_blocks(table, encoding)
    read = (
        _json_cells(table, blocks, settings)
        if is_json
        else _csv_cells(table, blocks, start, settings)
    )
    for line, cells in read:
        # Spaces that look alike are alike, except in a file's name.
        cells = {r: t.strip() if r == "path" else " ".join(t.split()) for r, t in cells.items()}
        yield Row(line, **{role: normal_name(text) for role, text in cells.items()})


def _json_cells(
    table: Path, blocks: Iterator[str], settings: Settings
) -> Iterator[tuple[int, dict[str, str]]]:
    columns = None
    for line, record in parse_json_lines(table, blocks, parse_int=str, parse_float=str):
        columns = columns or _choose_columns(table, list(record), settings)
        cells = {role: record.get(name) for role, name in columns.items()}
        if any(isinstance(value, list | dict | float) for value in cells.values()):  # float is NaN
            raise UsageError(f"{table}, line {line}: each field must be one text or number.")
        yield line, {role: "" if value is None else str(value) for role, value in cells.items()}


def _csv_cells(
    table: Path, blocks: Iterator[str], start: list[str], settings: Settings
) -> Iterator[tuple[int, dict[str, str]]]:
    skipped, delimiter, header = _find_header(table, start, settings)
    columns = {
        role: header.index(n) for role, n in _choose_columns(table, header, settings).items()
    }
    lines = (f"{line}\n" for line in itertools.islice(split_lines(table, blocks), skipped, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than columns. Put quotes around any {delimiter!r}")
            if any("\n" in cells[index] for index in columns.values()):
                raise csv.Error("a quote is not closed")
            if any(cells) and cells[: len(header)] != header:  # `cat` repeats the header
                yield line, {role: cells[index] for role, index in columns.items()}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{table}, line {line}: {error}.") from error


def _find_header(table: Path, start: list[str], settings: Settings) -> tuple[int, str, list[str]]:
    """The lines to skip, the delimiter and the columns' names. A title may stand above them."""
    best = (-1, 0, "", [""])
    for (number, line), delimiter in itertools.product(enumerate(start), ",;\t|"):
        cells = [
            c.strip()
            for c in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
        ]
        if sum(map(bool, cells)) < 2:
            continue
        if len(cells) == 2 and suffix(cells[0]) in EXTENSIONS and best[0] < 1:
            return number, delimiter, ["path", "label"]  # no header: the data begins
        known = sum(bool(_candidates(role, cells, settings)) for role in ("path", "label"))
        if known > best[0]:
            best = (known, number + 1, delimiter, cells)
    if best[0] < 0:
        raise UsageError(
            f"{table} is a file, but no table with a column of images and one of labels."
        )
    return best[1:]


def _candidates(role: str, names: list[str], settings: Settings) -> list[str]:
    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", normal_name(name)).casefold()

    given = getattr(settings, f"{role}_column")
    for pattern in [re.escape(plain(given))] if given else COLUMNS[role]:
        if found := [name for name in names if re.fullmatch(pattern, plain(name))]:
            return found
    return []


def _choose_columns(table: Path, names: list[str], settings: Settings) -> dict[str, str]:
    columns: dict[str, str] = {}
    for role in COLUMNS:
        found = _candidates(role, [n for n in names if n not in columns.values()], settings)
        given, others = getattr(settings, f"{role}_column"), {*names} - {"", *columns.values()}
        if role == "label" and not found and not given and len(others) == 1:
            taken = [_candidates(other, [*others], settings) for other in ("split", "group")]
            found = [] if any(taken) else list(others)
        if len(found) == 1:
            columns[role] = found[0]
        elif found or role in ("path", "label") or given not in (None, "none"):
            raise UsageError(
                f"{table}: {'several columns could be' if found else 'no column is'} the "
                f"{given or role}, among {found or names}. Name one in --task.{role}_column."
            )
    log.info("Columns: %s", ", ".join(f"{name!r} for the {role}" for role, name in columns.items()))
    return columns


# ---- From rows to files ----


class _Finder:
    """Finds a file as a row names it: with backslashes, in other case, or without an extension."""

    def __init__(self, table: Path, root: Path) -> None:
        self.table, self.root = table, root
        self.names_in = cache(self._names_in)

    def find_all(self, rows: list[Row], split: str) -> list[str]:
        folder = self._choose_folder(rows[:: max(1, len(rows) // 20)], split)
        paths = [self._find(folder, row) for row in rows]
        if missing := [row for row, path in zip(rows, paths, strict=True) if not path]:
            listed = ", ".join(f"{row.path} (line {row.line})" for row in missing[:5])
            zeros = " A spreadsheet may have dropped leading zeros." * missing[0].path.isdigit()
            raise UsageError(
                f"{self.table}: {len(missing)} image(s) are not in {self.root / folder}: "
                f"{listed}.{zeros} Mend those rows, or set --task.image_dir."
            )
        return paths

    def _choose_folder(self, rows: list[Row], split: str) -> str:
        """The table's own, or else one up to two levels below, such as train_images/."""
        level = [""]
        for _ in range(3):
            hits = {folder: sum(bool(self._find(folder, row)) for row in rows) for folder in level}
            if most := max(hits.values(), default=0):
                best = [folder for folder in level if hits[folder] == most]
                # Both train/ and test/ may have a 1.jpg.
                word = split if rows[0].split != "train" else re.split(r"[\W_]", self.table.name)[0]
                for hint in (word.lower(), split):
                    best = [folder for folder in best if hint and hint in folder.lower()] or best
                if best[1:]:
                    raise UsageError(
                        f"{self.table} could mean the images in {best[0]} or those in {best[1]}. "
                        "Set --task.image_dir."
                    )
                return best[0]
            level = [
                f"{f}{e.name}/" for f in level for e in list_entries(self.root / f) if is_folder(e)
            ]
        return ""

    def _find(self, folder: str, row: Row) -> str:
        """The path below the root, as the file system spells it; empty if there is none."""
        path = os.path.normpath(os.path.expanduser(row.path.replace("\\", "/")))
        if os.path.isabs(path):
            path, folder = os.path.relpath(path, self.root), ""
        *parents, name = path.split("/")
        for part in parents:
            is_hidden = part.startswith(".")  # and so in no listing
            found = [part] if is_hidden else self._match(folder, part, row)
            if not found:
                return ""
            folder += f"{found[0]}/"
        found = self._match(folder, name, row) or self._match(folder, f"{name}.*", row)
        return folder + found[0] if found and is_image(f"{self.root}/{folder}{found[0]}") else ""

    def _match(self, folder: str, name: str, row: Row) -> list[str]:
        found = self.names_in(folder).get(name.casefold(), [])
        if found[1:]:
            stem = name.removesuffix(".*")
            found = [n for n in found if normal_name(n).startswith(stem)] or found
        if found[1:]:
            raise UsageError(f"{self.table}, line {row.line}: {row.path} could be any of {found}.")
        return found

    def _names_in(self, folder: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        for entry in list_entries(self.root / folder) if (self.root / folder).is_dir() else []:
            key = normal_name(entry.name).casefold()
            names[key].append(entry.name)
            if suffix(key) in EXTENSIONS:
                names[f"{key.rpartition('.')[0]}.*"].append(entry.name)
        return names
