"""Find what lies unused beside the data, and looks like its official split or its labels."""

import contextlib
import difflib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tasks.classification.data_checks.columns import MOST_SPLITS, guess_split_maps
from tasks.classification.data_checks.doubt import Changes, Doubt, trying
from tasks.classification.folders import subfolders
from tasks.classification.reading.columns import FILE_OF_SPLITS, find_by_name
from tasks.classification.reading.discovery import has_class_folders, table_files
from tasks.classification.reading.layouts import Listings, list_named_split
from tasks.classification.reading.listings import Listing, NoLabels
from tasks.classification.reading.shards import TAR_NAME
from tasks.classification.reading.table_files import TABLE_NAME
from tasks.classification.settings import Settings
from tasks.classification.tables import ImageTable
from utils.errors import UsageError
from utils.reading.leaks import are_many
from utils.reading.listing import SPLIT_NAMES, list_entries, split_in_name

MOST_TRIED = 6
PART_OF_A_DATA_SET = re.compile("im(g|age)|jpe?g|photos|pic(s|tures)|frames|^data$", re.IGNORECASE)
PART_OF_A_DOWNLOAD = re.compile("im(g|age)|photo|part|batch|chunk|fold|shard|set", re.IGNORECASE)
ARRAY_FILES = (".mat", ".npy", ".npz", ".pkl")


def doubt_neighbours(listings: Listings, settings: Settings) -> Iterator[Doubt]:
    data, train = Path(settings.data or ""), listings["train"]
    if settings.named_columns and all(listing.lines is None for listing in listings.values()):
        finding = f"task.{settings.named_columns[0]} is given, but no table was read in {data}."
        yield Doubt(finding, other_readings(data, folders=False), "unused_files")
    if are_many(len(train.passed_over), len(train)):
        yield Doubt(
            f"{len(train.passed_over):,} images are in no class folder, or must be converted to "
            f"JPEG or PNG first, such as {train.passed_over[0]}.",
            other_readings(data, folders=False),
            "unused_files",
        )

    used = {listing.source for listing in listings.values()}
    near = [path for path in _list_neighbours(data) if path not in used]
    for split in ("val", "test"):
        if split not in listings:
            like = listings["val"].source if "val" in listings else data
            yield from _doubt_split(split, _named_for(split, near, like), train, settings)
    files = [path for path in near if path.is_file()]
    if len(listings) < 3 and train.lines is None and not settings.named_columns:
        tables = [file for file in files if TABLE_NAME.search(file.name)]
        tables = [file for file in tables if split_in_name(file.name) in (None, "train")]
        for file in tables[:MOST_TRIED]:
            yield from _doubt_table(file, train, settings)
    if len(listings) == 1 and not settings.split_column:
        yield from _doubt_lists_above(near, train, settings)
        yield from _doubt_by_name(files, settings)


def other_readings(data: Path, folders: bool = True) -> list[Changes]:
    """The tables in a folder or one below, and the folders there that have classes."""
    found: list[Path] = []
    with contextlib.suppress(UsageError):
        below = subfolders(data)[: 2 * MOST_TRIED]
        found += [file for folder in [data, *below] for file in table_files(folder)]
        found += filter(has_class_folders, map(_unwrap, below) if folders else [])
    found = [path for path in found if split_in_name(path.name) in (None, "train")]
    found.sort(key=lambda path: "train" not in path.name.lower())
    return [{"data": str(path)} for path in found[:MOST_TRIED]]


def _named_for(split: str, near: list[Path], like: Path) -> list[Path]:
    """val_1.csv goes with train_1.csv, and so comes first."""
    named = [path for path in near if split_in_name(path.name) == split]
    return sorted(named, key=lambda p: -difflib.SequenceMatcher(None, like.name, p.name).ratio())


def _doubt_split(
    split: str, candidates: list[Path], train: Listing, settings: Settings
) -> list[Doubt]:
    """It counts if it picks some of the training images, or has others of the same classes."""
    data = Path(settings.data or "")
    for path in candidates[:MOST_TRIED]:
        is_the_download = TAR_NAME.search(path.name) and not TAR_NAME.search(data.name)
        if path.suffix in ARRAY_FILES or is_the_download:
            continue
        with trying():
            found = list_named_split(path, split, data, settings, train.labels)
            shared, known = found.is_among(train).sum(), set(found.labels) & set(train.labels)
            fits = len(known) == len(found.labels) or settings.is_multi_label
            if 0 < shared < len(train) or (not shared and len(known) > 1 and fits):
                finding = f"{path} looks like the official {split} split."
                return [Doubt(finding, [{f"{split}_data": str(path)}], "unused_files", True)]
    return []


def _doubt_lists_above(near: list[Path], train: Listing, settings: Settings) -> Iterator[Doubt]:
    """The folder above may hold any data, so a list there must name some of these very images."""
    data = Path(settings.data or "")
    named: Changes = {}
    with trying():
        files = [file for file in table_files(data.parent) if data.is_dir() and file not in near]
        for split in ("val", "test"):
            for file in _named_for(split, files, data)[:1]:
                found = list_named_split(file, split, data, settings, train.labels)
                named |= {f"{split}_data": str(file)} if found.is_among(train).any() else {}
    if named:
        finding = f"{' and '.join(named.values())} may hold the official split."
        yield Doubt(finding, [named], "unused_files")


def _doubt_table(path: Path, train: Listing, settings: Settings) -> list[Doubt]:
    """One that says more of the images in class folders."""
    with trying():
        table = ImageTable(path, settings)
        try:
            listings = table.list_splits()
        except NoLabels:
            return _doubt_columns(table, train)
        folders = dict(zip(train.split.places(), train.split.labels, strict=True))
        rows = [
            (folders.get(place), each.labels[label])
            for each in listings.values()
            for place, label in zip(each.split.places(), each.split.labels, strict=True)
        ]
        listed, pairs = listings.get("train"), {row for row in rows if row[0] is not None}
        if not pairs or listed is None or not listed.label_column:
            return []
        agrees = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
        if not agrees or len(listings) > 1 or listed.groups is not None:
            what = "splits or groups" if agrees else "other labels than their folders do"
            finding = f"{path} gives these images {what}."
            is_safe = agrees and len(rows) >= len(train)
            return [Doubt(finding, [{"data": str(path)}], "unused_files", is_safe)]
    return []


def _doubt_columns(table: ImageTable, train: Listing) -> list[Doubt]:
    """No column is known as the label. That matters if one is a split, or if the folders are only
    numbered parts.
    """
    first, *others = {re.sub(r"\d+", "", label) for label in train.labels}
    are_parts = not others and PART_OF_A_DOWNLOAD.search(first)
    splits = find_by_name("split", table.table.names, table.settings)
    if not (are_parts or splits) or not table.names_images():
        return []
    names = [name for name in table.table.names if name not in (table.path_column, *splits)]
    names.sort(key=lambda name: len(set(table.table[name])))
    finding = f"the class folders look like parts of a download, and {table.file} has {names}."
    shared: Changes = {"data": str(table.file)}
    if splits:
        finding = f"{table.file} gives these images splits."
        names, counts = ["folder_1", *names], Counter(table.table[splits[0]])
        if len(counts) > 1 and not all(map(split_in_name, counts)):
            shared["split_map"] = guess_split_maps(counts, "val")[0]
    readings = [shared | {"label_column": name} for name in names[:MOST_TRIED]]
    return [Doubt(finding, readings, "unused_files")]


def _doubt_by_name(files: list[Path], settings: Settings) -> Iterator[Doubt]:
    """For a split whose values we cannot know the meaning of, or that we cannot read."""
    for file in files:
        is_an_array = file.suffix in ARRAY_FILES and split_in_name(file.name) in ("val", "test")
        if not (is_an_array or FILE_OF_SPLITS.search(file.stem)):
            continue
        finding = f"{file} looks, by its name, like an official split."
        readings: list[Changes] = []
        with trying():
            data = Path(settings.data or "")
            table = ImageTable(file, settings, data if data.is_dir() else None, is_named=True).table
            counts = Counter(table.columns[-1])
            held_out = "test" if "test" in file.name.lower() else "val"
            maps = guess_split_maps(counts, held_out) if 1 < len(counts) <= MOST_SPLITS else []
            for each in maps:
                each = {value: split_in_name(value) or split for value, split in each.items()}
                places = {f"{name}_data": str(file) for name in each.values() if name != "train"}
                readings.append(places | {"split_map": each})
        if not readings:
            finding += " To follow it, list its images in a text file, as --task.test_data."
        yield Doubt(finding, readings, "unused_files")
        return


def _list_neighbours(data: Path) -> list[Path]:
    """Above the data, only as far as the folders' names say that they are parts of one data set."""
    home = data if data.is_dir() else data.parent
    found: list[Path] = []
    with contextlib.suppress(UsageError):
        found += _list_files(home)
        if not data.is_dir():
            found += [folder for folder in subfolders(home) if split_in_name(folder.name)]
        outer = home.parent if home.parent.name == home.name else home
        if split_in_name(home.name) or PART_OF_A_DATA_SET.search(home.name):
            found += _list_files(outer.parent)
            for folder in subfolders(outer.parent):
                if folder.name.lower() in SPLIT_NAMES or _is_twin(folder, home):
                    found.append(_unwrap(folder))
                elif data.is_dir() and folder != outer and not split_in_name(folder.name):
                    found += [file for file in table_files(folder) if split_in_name(file.name)]
    return [path for path in found if path not in (data, home)]


def _unwrap(folder: Path) -> Path:
    """Unpacking an archive often gives train/train."""
    return folder / folder.name if (folder / folder.name).is_dir() else folder


def _list_files(folder: Path) -> list[Path]:
    names = [entry.name for entry in list_entries(folder)]
    others = [name for name in names if TAR_NAME.search(name) or name.endswith(ARRAY_FILES)]
    others += [name for name in names if name.endswith(".json") and FILE_OF_SPLITS.search(name)]
    return table_files(folder) + [folder / name for name in others]


def _is_twin(folder: Path, other: Path) -> bool:
    """As seg_test is of seg_train."""
    words = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))
    return re.sub(words, "", folder.name.lower()) == re.sub(words, "", other.name.lower())
