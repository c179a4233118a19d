"""Read a table of images and labels, from a published data set or a spreadsheet."""

import logging
import os
from functools import partial
from pathlib import Path

import numpy as np

from tasks.classification.images import Split
from tasks.classification.reading.columns import Table, choose_roles, find_path_column
from tasks.classification.reading.finder import Finder
from tasks.classification.reading.listings import Listing
from tasks.classification.reading.rows import Row, Rows
from tasks.classification.reading.table_files import join_paths, open_table
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.reading.listing import normal_name

log = logging.getLogger(__name__)


class ImageTable:
    """Its images lie below its own folder, or else below `data_folder`."""

    def __init__(
        self,
        file: Path,
        settings: Settings,
        data_folder: Path | None = None,
        is_named: bool = False,
    ) -> None:
        """One that the settings name may have ids, which another table turns into paths."""
        self.file, self.settings = file, settings
        roots = [file.parent, data_folder]
        if settings.image_dir:  # another split's images may lie outside it
            roots = [Path(settings.image_dir), file.parent if data_folder else None]
        self.finders = [Finder(file, root) for root in dict.fromkeys(roots) if root]
        self.table: Table = open_table(file, settings, self.is_an_id)
        if is_named:
            join_paths(self.table, settings, self.is_an_id)
        self.path_column = find_path_column(self.table, settings, self.is_an_id)

    def is_an_id(self, text: str) -> bool:
        return any(finder.knows(text) for finder in self.finders)

    def names_images(self) -> bool:
        """A table of the classes, or a log, may have a column `id` too."""
        return any(map(self.is_an_id, self.table[self.path_column][:20]))

    def list_splits(self, default: str = "train") -> dict[str, Listing]:
        """`default` is the split of all rows, unless a column says otherwise."""
        settings = self.settings
        if not self.table.lines:
            raise UsageError(f"{self.file} has no rows.")
        roles = choose_roles(self.table, settings, self.path_column, is_main=default == "train")
        rows = Rows(self.table, roles, settings)
        names = rows.cells(roles.path)
        first_rows: dict[str, Row] = {}
        listings, repeats = {}, 0
        for split, places in rows.by_split(default).items():
            listed = [
                Row(
                    self.table.lines[place],
                    names[place],
                    rows.labels[place],
                    split,
                    rows.groups[place],
                )
                for place in places
            ]
            root, paths = self._find(listed, split)
            kept = {}
            for place, row, path in zip(places, listed, paths, strict=True):
                if self._is_new(row, first_rows.setdefault(path, row)):
                    kept[place] = path
                if not roles.label and not roles.classes:
                    rows.labels[place] = normal_name((root / path).parent.name)
            repeats += len(places) - len(kept)
            order = _order_as_in_folders(kept, rows.labels)
            images = np.array([os.fsencode(kept[place]) for place in order])
            listings[split] = rows.listing(order, partial(Split, images, root=root))
        if repeats:
            log.info("Ignoring %d row(s) of %s that repeat another.", repeats, self.file)
        return listings

    def _find(self, rows: list[Row], split: str) -> tuple[Path, list[str]]:
        if empty := [row for row in rows if not row.path]:
            raise UsageError(f"{self.file}, line {empty[0].line}: the path is empty.")
        finder = self.finders[0]
        if self.finders[1:] and not any(finder.knows(row.path) for row in rows[:20]):
            finder = self.finders[1]
        return finder.root, finder.find_all(rows, split)

    def _is_new(self, row: Row, first: Row) -> bool:
        if first[2:] != row[2:]:
            raise UsageError(
                f"{self.file}, lines {first.line} and {row.line}: {row.path} is listed twice, "
                "with another label, split or group."
            )
        return first is row


def _order_as_in_folders(paths: dict[int, str], labels: list[str]) -> list[int]:
    return sorted(paths, key=lambda place: (labels[place], normal_name(paths[place]).split("/")))
