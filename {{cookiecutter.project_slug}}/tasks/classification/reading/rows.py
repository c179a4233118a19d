"""From a table's rows to each split's listing, whether the images are files or lie in shards."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tasks.classification.images import Split
from tasks.classification.reading.columns import TRUTH, Roles, Table, is_binary, log_roles
from tasks.classification.reading.labels import BETWEEN_COLUMNS, split_tags
from tasks.classification.reading.listings import Listing, NoLabels
from tasks.classification.settings import Settings
from utils.errors import UsageError, unknown
from utils.reading.listing import normal_name, split_in_name

log = logging.getLogger(__name__)


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None = None
    group: str | None = None


class Rows:
    """A table whose columns have their roles. Rows go by their places in it."""

    def __init__(self, table: Table, roles: Roles, settings: Settings) -> None:
        self.table, self.roles, self.settings = table, roles, settings
        log_roles(table, roles)
        if settings.most_votes and roles.classes:
            self.labels = self._count_votes()
        elif roles.classes:
            self.labels = self._join_class_columns()
        else:
            self.labels = self.cells(roles.label)
        self.groups = self.cells(roles.group)
        self.stated_classes = list(map(_tidy, table.class_names.get(roles.label or "", [])))
        if settings.label_columns:
            self.stated_classes = roles.classes
        elif settings.label_separator:
            self._read_multi_hot(settings.label_separator)

    def cells(self, name: str | None) -> list[str]:
        """Spaces that look alike are alike, except in a file's name."""
        if name is None:
            return [""] * len(self.table.lines)
        cells = self.table[name]
        holds_tags = name == self.roles.label and self.settings.label_separator
        if name in self.table.first_lists and not holds_tags:
            advice = " For several tags, add --task.label_separator ," * (name == self.roles.label)
            where = self.table.where(self.table.first_lists[name])
            raise UsageError(f"{where}: each field must be one text or number.{advice}")
        tidied = {}
        for cell in dict.fromkeys(cells):
            if "\n" in cell and (name == self.roles.path or ".json" not in self.table.file.name):
                raise UsageError(f"{self.table.where(cells.index(cell))}: a quote is not closed.")
            tidied[cell] = normal_name(cell) if name == self.roles.path else _tidy(cell)
        return [tidied[cell] for cell in cells]

    def by_split(self, default: str) -> dict[str, list[int]]:
        """The rows of each split. Test rows may lack a label, and are then left out."""
        splits: dict[str, list[int]] = {"train": [], "val": [], "test": []}
        for row, split in enumerate(self._splits(default)):
            splits[split].append(row)
        if not self.roles.label and not self.roles.classes:
            return {split: rows for split, rows in splits.items() if rows}

        test = splits["test"]
        labelled = [row for row in test if self.labels[row]]
        if test and not labelled and default == "test":
            raise NoLabels(f"{self.table.file} has no labels.")
        if len(labelled) < len(test) and not (labelled and self.settings.is_multi_label):
            count, splits["test"] = len(test) - len(labelled), labelled
            log.info("Ignoring %d test row(s) of %s that have no label.", count, self.table.file)
        for row in splits["train"] + splits["val"]:
            if not self.labels[row] and not self.settings.is_multi_label:
                raise UsageError(f"{self.table.where(row)}: the label is empty.")
        return {split: rows for split, rows in splits.items() if rows}

    def listing(self, rows: list[int], make_split: Callable[[np.ndarray], Split]) -> Listing:
        """`make_split` adds the images to the labels' numbers."""

        def pick(cells: list[str]) -> np.ndarray:
            return np.array(cells, object)[rows]

        labels = sorted({self.labels[row] for row in rows})
        places = {label: place for place, label in enumerate(labels)}
        return Listing(
            self.table.file,
            make_split(np.array([places[self.labels[row]] for row in rows])),
            labels,
            label_column=self.roles.label or ", ".join(self.roles.classes) or None,
            classes=self.stated_classes,
            lines=np.array(self.table.lines)[rows],
            groups=pick(self.groups) if self.roles.group else None,
            unused_columns={name: pick(self.table[name]) for name in self.roles.unused(self.table)},
        )

    def _join_class_columns(self) -> list[str]:
        marked: list[list[str]] = [[] for _ in self.table.lines]
        renamed = self.settings.label_map if self.settings.label_columns else {}
        for name in self.roles.classes:
            for row, cell in enumerate(self.table[name]):
                value = renamed.get(cell, renamed.get(cell.removesuffix(".0"), cell)).lower()
                if value not in TRUTH:
                    cure = f"For tags, add --task.label_map '{{{cell}: 0}}', or 1 for its 0."
                    if self._read_votes() is not None:
                        cure = "For the class with the most votes, add --task.most_votes true."
                    raise UsageError(
                        f"{self.table.where(row)}: {name!r} holds {cell!r}, and not 0 or 1. {cure}"
                    )
                if TRUTH[value]:
                    marked[row].append(name)
        return [BETWEEN_COLUMNS.join(names) for names in marked]

    def _read_votes(self) -> np.ndarray | None:
        """A row for each class."""
        with contextlib.suppress(ValueError):
            votes = np.array([[cell or 0 for cell in self.table[n]] for n in self.roles.classes])
            return votes.astype(float) if (votes.astype(float) >= 0).all() else None
        return None

    def _count_votes(self) -> list[str]:
        if (votes := self._read_votes()) is None:
            raise UsageError(f"{self.table.file}: task.most_votes needs numbers from 0 up.")
        if ties := ((votes == votes.max(0)).sum(0) > 1).sum():
            log.info("In %d row(s) the votes tie, and the first of those classes wins.", ties)
        return [self.roles.classes[row.argmax()] if row.any() else "" for row in votes.T]

    def _read_multi_hot(self, separator: str) -> None:
        """If all labels are rows of 0 and 1 of one length, the tags are the places of the ones."""
        rows = {label: split_tags(label.lower(), separator) for label in set(self.labels) if label}
        lengths = set(map(len, rows.values()))
        if len(lengths) != 1 or max(lengths) < 2 or not all(map(is_binary, rows.values())):
            return
        self.stated_classes = [str(place) for place in range(max(lengths))]
        log.info("Its labels have a 0 or 1 for each of the tags 0 to %d.", max(lengths) - 1)
        tags = {
            label: json.dumps([place for place, mark in enumerate(row) if TRUTH[mark]])
            for label, row in rows.items()
        }
        self.labels = [tags.get(label, "") for label in self.labels]

    def _splits(self, default: str) -> list[str]:
        if not self.roles.split:
            return [default] * len(self.table.lines)
        cells = self.cells(self.roles.split)
        words = {cell.lower(): split for cell in set(cells) if (split := split_in_name(cell))}
        words |= _meanings_of_a_flag(self.roles.split, cells)
        words |= {value.lower(): split for value, split in self.settings.split_map.items()}
        for cell in dict.fromkeys(cells):
            if cell.lower() not in words:
                counts = [f"{value!r} {n:,} times" for value, n in Counter(cells).most_common(6)]
                raise UsageError(
                    f"{self.table.where(cells.index(cell))}: "
                    f"{unknown('split', cell, ['train', 'val', 'test'])} The column has "
                    f"{', '.join(counts)}. Give each its split, as in --task.split_map "
                    "'{0: train, 1: val}', or ignore them with --task.split_column none."
                )
        return [words[cell.lower()] for cell in cells]


def _meanings_of_a_flag(name: str, cells: list[str]) -> dict[str, str]:
    """For a column such as `is_valid`, whose name says which split its true rows are in."""
    marked = split_in_name(name)
    if marked is None or not all(cell.lower() in TRUTH for cell in set(cells)):
        return {}
    rest = "val" if marked == "train" else "train"
    return {word: marked if is_true else rest for word, is_true in TRUTH.items()}


def _tidy(text: str) -> str:
    return normal_name(" ".join(text.split()))
