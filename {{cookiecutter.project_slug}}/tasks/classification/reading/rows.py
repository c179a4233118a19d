"""From a table's rows to each split's listing, whether the images are files or lie in shards."""

import contextlib
import json
import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from tasks.classification.images import Split
from tasks.classification.reading.columns import TRUTH, Table, choose_roles, is_binary
from tasks.classification.reading.labels import BETWEEN_COLUMNS, split_tags
from tasks.classification.reading.listings import Listing, NoLabels
from tasks.classification.settings import Settings
from utils.errors import UsageError, unknown
from utils.reading.listing import normal_name, split_in_name

log = logging.getLogger(__name__)


class Rows:
    """A table's labels, groups and splits. A row goes by its index."""

    def __init__(self, table: Table, settings: Settings, path: str | None, default: str) -> None:
        """`default` is the split of all rows, unless a column says otherwise."""
        self.table, self.settings, self.default = table, settings, default
        self.roles = roles = choose_roles(table, settings, path, is_main=default == "train")
        log.info("Columns of %s: %s", table.file.name, roles)
        self.has_labels = bool(roles.label or roles.classes)
        if settings.most_votes and roles.classes:
            self.labels = self._count_votes()
        elif roles.classes:
            self.labels = self._join_class_columns()
        else:
            self.labels = self.cells(roles.label)
        self.groups, self.splits = self.cells(roles.group), self._read_splits()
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
        is_label = name == self.roles.label
        if name in self.table.nested and not (is_label and self.settings.label_separator):
            where = self.table.where([cell[:1] in ("[", "{") for cell in cells].index(True))
            advice = " For multi-label data, add --task.label_separator ," if is_label else ""
            raise UsageError(f"{where}: each field must be one text or number.{advice}")
        tidied = {}
        for cell in dict.fromkeys(cells):
            if "\n" in cell and (name == self.roles.path or ".json" not in self.table.file.name):
                raise UsageError(f"{self.table.where(cells.index(cell))}: a quote is not closed.")
            tidied[cell] = normal_name(cell) if name == self.roles.path else _tidy(cell)
        return [tidied[cell] for cell in cells]

    def by_split(self) -> dict[str, list[int]]:
        """The rows of each split. Test rows may lack a label, and are then left out."""
        splits: dict[str, list[int]] = {"train": [], "val": [], "test": []}
        for row, split in enumerate(self.splits):
            if self.labels[row] or not self.has_labels or self.settings.is_multi_label:
                splits[split].append(row)
            elif split != "test":
                raise UsageError(f"{self.table.where(row)}: the label is empty.")
        if self.has_labels and not any(self.labels[row] for row in splits["test"]):
            splits["test"] = []
        if count := self.splits.count("test") - len(splits["test"]):
            if self.default == "test" and not splits["test"]:
                raise NoLabels(f"{self.table.file} has no labels.")
            log.info("Ignoring %d test row(s) of %s that have no label.", count, self.table.file)
        return {split: rows for split, rows in splits.items() if rows}

    def listing(self, rows: list[int], images: Split) -> Listing:
        """`images` are those of these rows, as yet without labels."""
        labels = sorted({self.labels[row] for row in rows})
        numbers = {label: number for number, label in enumerate(labels)}
        return Listing(
            self.table.file,
            replace(images, labels=np.array([numbers[self.labels[row]] for row in rows])),
            labels,
            label_column=self.roles.label or ", ".join(self.roles.classes) or None,
            classes=self.stated_classes,
            lines=np.array(self.table.lines)[rows],
            groups=np.array(self.groups, object)[rows] if self.roles.group else None,
            unused_columns={n: np.array(self.table[n], object)[rows] for n in self.roles.unused},
            encoding_is_a_guess=self.table.encoding_is_a_guess,
        )

    def _join_class_columns(self) -> list[str]:
        marked: list[list[str]] = [[] for _ in self.table.lines]
        renamed = self.settings.label_map if self.settings.label_columns else {}
        for name in self.roles.classes:
            for row, cell in enumerate(self.table[name]):
                value = renamed.get(cell, renamed.get(cell.removesuffix(".0"), cell)).lower()
                if value not in TRUTH:
                    cure = f"Map it to 0 or 1, as in --task.label_map '{{{cell}: 0}}'."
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

    def _read_splits(self) -> list[str]:
        if not self.roles.split:
            return [self.default] * len(self.table.lines)
        cells = self.cells(self.roles.split)
        words = {cell.lower(): split for cell in set(cells) if (split := split_in_name(cell))}
        if (marked := split_in_name(self.roles.split)) and is_binary(cells):  # as in `is_valid`
            rest = "val" if marked == "train" else "train"
            words |= {word: marked if is_true else rest for word, is_true in TRUTH.items()}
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


def _tidy(text: str) -> str:
    return normal_name(" ".join(text.split()))
