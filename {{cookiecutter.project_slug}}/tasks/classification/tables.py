"""Read a table of images and labels, from a published data set or a spreadsheet."""

import logging
from pathlib import Path

from tasks.classification.images import Split
from tasks.classification.reading.columns import find_path_column
from tasks.classification.reading.finder import Finder, Row
from tasks.classification.reading.listings import Listing
from tasks.classification.reading.rows import Rows
from tasks.classification.reading.shards import is_shard
from tasks.classification.reading.table_files import join_paths, open_table
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.reading.listing import SPLIT_NAMES, normal_name
from utils.reading.tables import plain_name

log = logging.getLogger(__name__)


class ImageTable:
    """Its images lie below its own folder, or else below `data_folder`."""

    def __init__(
        self, file: Path, settings: Settings, data_folder: Path | None = None, join: bool = False
    ) -> None:
        """With `join`, it may have ids, which another table turns into paths."""
        self.file, self.settings = file, settings
        roots = [file.parent, data_folder]
        if settings.image_dir:  # another split's images may lie outside it
            roots = [Path(settings.image_dir), file.parent if data_folder else None]
        self.finders = [Finder(file, root) for root in dict.fromkeys(roots) if root]
        self.table = open_table(file, settings, self.is_an_id)
        if join:
            join_paths(self.table, settings, self.is_an_id)
        self.path_column = find_path_column(self.table, settings, self.is_an_id)

    def is_an_id(self, text: str) -> bool:
        return any(finder.knows(text) for finder in self.finders)

    def names_images(self) -> bool:
        """A table of the classes, or a log, may have a column `id` too."""
        return any(map(self.is_an_id, self.table[self.path_column][:20]))

    def list_splits(self, default: str = "train") -> dict[str, Listing]:
        """`default` is the split of all rows, unless a column says otherwise."""
        if not self.table.lines:
            raise UsageError(f"{self.file} has no rows.")
        rows = Rows(self.table, self.settings, self.path_column, default)
        names, lines = rows.cells(self.path_column), self.table.lines
        first_rows: dict[str, int] = {}
        listings, repeats = {}, 0
        for split, indices in rows.by_split().items():
            if empty := [row for row in indices if not names[row]]:
                raise UsageError(f"{self.table.where(empty[0])}: the path is empty.")
            listed = [Row(lines[row], names[row], rows.labels[row]) for row in indices]
            finder = self.finders[0]
            if self.finders[1:] and not any(finder.knows(row.path) for row in listed[:20]):
                finder = self.finders[1]
            paths = {}
            for row, path in zip(indices, finder.find_all(listed, split), strict=True):
                if not rows.has_labels:
                    rows.labels[row] = normal_name((finder.root / path).parent.name)
                first = first_rows.setdefault(path, row)
                if first == row:
                    paths[row] = path
                elif any(of[first] != of[row] for of in (rows.labels, rows.splits, rows.groups)):
                    raise UsageError(
                        f"{self.file}, lines {lines[first]} and {lines[row]}: {names[row]} is "
                        "listed twice, with another label, split or group."
                    )
            repeats += len(indices) - len(paths)
            # The order of class folders, so that a table gives the same run as those.
            order = sorted(paths, key=lambda r: (rows.labels[r], normal_name(paths[r]).split("/")))
            files = Split.of_files([paths[row] for row in order], finder.root)
            listings[split] = rows.listing(order, files)
        if repeats:
            log.info("Ignoring %d row(s) of %s that repeat another.", repeats, self.file)
        return listings


def open_only_table(files: list[Path], settings: Settings, root: Path) -> ImageTable | None:
    """The one that lists images. Of several, `train.csv` wins over `train_boxes.csv`."""
    plain = [file for file in files if file.name.partition(".")[0].lower() in SPLIT_NAMES]
    tables = []
    for file in files:
        if "submission" in file.name.lower():  # a competition's form, filled with placeholders
            continue
        try:
            table = ImageTable(file, settings, root)
        except UsageError:
            if file in plain and file.suffix != ".txt" and not is_shard(file):
                raise
            continue
        if table.names_images():
            tables.append(table)
    tables = [each for each in tables if each.file in plain] or tables
    labels = {plain_name(n) for n in [settings.label_column, *(settings.label_columns or [])] if n}
    tables = [each for each in tables if labels & {*map(plain_name, each.table.columns)}] or tables
    if tables[1:]:
        raise UsageError(
            f"{root} has several tables for one split, such as {tables[0].file.name} and "
            f"{tables[1].file.name}. Name yours in --task.data and --task.val_data."
        )
    return tables[0] if tables else None
