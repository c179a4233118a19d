"""Find what lies unused beside the data, and looks like its official split or its labels."""

import contextlib
import difflib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tasks.classification.data_checks.columns import MOST_SPLITS, guess_split_maps
from tasks.classification.data_checks.finding import Changes, Finding, dry_run
from tasks.classification.folders import has_class_folders, subfolders
from tasks.classification.reading.columns import FILE_OF_SPLITS, find_by_name
from tasks.classification.reading.layouts import list_named_split
from tasks.classification.reading.listings import Listing, Listings, NoLabels
from tasks.classification.reading.shards import TAR_NAME
from tasks.classification.reading.table_files import TABLE_NAME, list_tables
from tasks.classification.settings import Settings
from tasks.classification.tables import ImageTable
from utils.errors import UsageError
from utils.reading.leaks import are_many
from utils.reading.listing import SPLIT_NAMES, list_entries, split_in_name

MOST_TRIED = 6
PART_OF_A_DATA_SET = re.compile("im(g|age)|jpe?g|photos|pic(s|tures)|frames|^data$", re.IGNORECASE)
PART_OF_A_DOWNLOAD = re.compile("im(g|age)|photo|part|batch|chunk|fold|shard|set", re.IGNORECASE)
ARRAY_FILES = (".mat", ".npy", ".npz", ".pkl")


def check_unused_files(listings: Listings, settings: Settings) -> Iterator[Finding]:
    data, train = Path(settings.data or ""), listings["train"]
    if settings.named_columns and all(listing.lines is None for listing in listings.values()):
        message = f"task.{settings.named_columns[0]} is given, but no table was read in {data}."
        yield Finding(message, other_data_paths(data, folders=False), "unused_files")
    if are_many(len(train.passed_over), len(train)):
        message = (
            f"{len(train.passed_over):,} images are in no class folder, or must be converted to "
            f"JPEG or PNG first, such as {train.passed_over[0]}."
        )
        yield Finding(message, other_data_paths(data, folders=False), "unused_files")

    used = {listing.source for listing in listings.values()}
    near = [path for path in _list_neighbours(data) if path not in used]
    for split in ("val", "test"):
        if split not in listings:
            like = listings["val"].source if "val" in listings else data
            yield from _check_split(split, _named_for(split, near, like), train, settings)
    files = [path for path in near if path.is_file()]
    if len(listings) < 3 and train.lines is None and not settings.named_columns:
        tables = [file for file in files if TABLE_NAME.search(file.name)]
        tables = [file for file in tables if split_in_name(file.name) in (None, "train")]
        for file in tables[:MOST_TRIED]:
            yield from _check_table(file, train, settings)
    if len(listings) == 1 and not settings.split_column:
        yield from _check_lists_above(near, train, settings)
        yield from _check_by_name(files, settings)


def other_data_paths(data: Path, folders: bool = True) -> list[Changes]:
    """The tables in a folder or one below, and the folders there that have classes."""
    found: list[Path] = []
    with contextlib.suppress(UsageError):
        below = subfolders(data)[: 2 * MOST_TRIED]
        found += [file for folder in [data, *below] for file in list_tables(folder)]
        found += filter(has_class_folders, map(_unwrap, below) if folders else [])
    found = [path for path in found if split_in_name(path.name) in (None, "train")]
    found.sort(key=lambda path: "train" not in path.name.lower())
    return [{"data": str(path)} for path in found[:MOST_TRIED]]


def _named_for(split: str, near: list[Path], like: Path) -> list[Path]:
    """val_1.csv goes with train_1.csv, and so comes first."""
    named = [path for path in near if split_in_name(path.name) == split]
    return sorted(named, key=lambda p: -difflib.SequenceMatcher(None, like.name, p.name).ratio())


def _check_split(split: str, near: list[Path], train: Listing, settings: Settings) -> list[Finding]:
    """It counts if it picks some of the training images, or has others of the same classes."""
    for path in near[:MOST_TRIED]:
        is_the_download = TAR_NAME.search(path.name) and not TAR_NAME.search(settings.data or "")
        if path.suffix in ARRAY_FILES or is_the_download:
            continue
        with dry_run():
            found = list_named_split(path, split, settings, train.labels)
            shared, known = found.is_among(train).sum(), set(found.labels) & set(train.labels)
            fits = len(known) == len(found.labels) or settings.is_multi_label
            if 0 < shared < len(train) or (not shared and len(known) > 1 and fits):
                message = f"{path} looks like the official {split} split."
                return [Finding(message, [{f"{split}_data": str(path)}], "unused_files", True)]
    return []


def _check_lists_above(near: list[Path], train: Listing, settings: Settings) -> Iterator[Finding]:
    """The folder above may hold any data, so a list there must name some of these very images."""
    data = Path(settings.data or "")
    named: Changes = {}
    with dry_run():
        files = [file for file in list_tables(data.parent) if data.is_dir() and file not in near]
        for split in ("val", "test"):
            for file in _named_for(split, files, data)[:1]:
                found = list_named_split(file, split, settings, train.labels)
                named |= {f"{split}_data": str(file)} if found.is_among(train).any() else {}
    if named:
        message = f"{' and '.join(named.values())} may hold the official split."
        yield Finding(message, [named], "unused_files")


def _check_table(path: Path, train: Listing, settings: Settings) -> list[Finding]:
    """One that says more of the images in class folders."""
    with dry_run():
        table = ImageTable(path, settings)
        try:
            listings = table.list_splits()
        except NoLabels:
            return _check_columns(table, train)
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
            message = f"{path} gives these images {what}."
            is_safe = agrees and len(rows) >= len(train)
            return [Finding(message, [{"data": str(path)}], "unused_files", is_safe)]
    return []


def _check_columns(table: ImageTable, train: Listing) -> list[Finding]:
    """No column is known as the label. That matters if one is a split, or if the folders are only
    numbered parts.
    """
    first, *others = {re.sub(r"\d+", "", label) for label in train.labels}
    are_parts = not others and PART_OF_A_DOWNLOAD.search(first)
    splits = find_by_name("split", table.table.columns, table.settings)
    if not (are_parts or splits) or not table.names_images():
        return []
    names = [name for name in table.table.columns if name not in (table.path_column, *splits)]
    names.sort(key=lambda name: len(set(table.table[name])))
    message = f"the class folders look like parts of a download, and {table.file} has {names}."
    shared: Changes = {"data": str(table.file)}
    if splits:
        message = f"{table.file} gives these images splits."
        names, counts = ["folder_1", *names], Counter(table.table[splits[0]])
        if len(counts) > 1 and not all(map(split_in_name, counts)):
            shared["split_map"] = guess_split_maps(counts, "val")[0]
    options = [shared | {"label_column": name} for name in names[:MOST_TRIED]]
    return [Finding(message, options, "unused_files")]


def _check_by_name(files: list[Path], settings: Settings) -> Iterator[Finding]:
    """For a split whose values we cannot know the meaning of, or that we cannot read."""
    for file in files:
        is_an_array = file.suffix in ARRAY_FILES and split_in_name(file.name) in ("val", "test")
        if not (is_an_array or FILE_OF_SPLITS.search(file.stem)):
            continue
        message = f"{file} looks, by its name, like an official split."
        options: list[Changes] = []
        with dry_run():
            data = Path(settings.data or "")
            table = ImageTable(file, settings, data if data.is_dir() else None, join=True).table
            counts = Counter([*table.columns.values()][-1])
            held_out = "test" if "test" in file.name.lower() else "val"
            maps = guess_split_maps(counts, held_out) if 1 < len(counts) <= MOST_SPLITS else []
            for each in maps:
                each = {value: split_in_name(value) or split for value, split in each.items()}
                places = {f"{name}_data": str(file) for name in each.values() if name != "train"}
                options.append(places | {"split_map": each})
        if not options:
            message += " To follow it, list its images in a text file, as --task.test_data."
        yield Finding(message, options, "unused_files")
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
                    found += [file for file in list_tables(folder) if split_in_name(file.name)]
    return [path for path in found if path not in (data, home)]


def _unwrap(folder: Path) -> Path:
    """Unpacking an archive often gives train/train."""
    return folder / folder.name if (folder / folder.name).is_dir() else folder


def _list_files(folder: Path) -> list[Path]:
    names = [entry.name for entry in list_entries(folder)]
    others = [name for name in names if TAR_NAME.search(name) or name.endswith(ARRAY_FILES)]
    others += [name for name in names if name.endswith(".json") and FILE_OF_SPLITS.search(name)]
    return list_tables(folder) + [folder / name for name in others]


def _is_twin(folder: Path, other: Path) -> bool:
    """As seg_test is of seg_train."""
    words = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))
    return re.sub(words, "", folder.name.lower()) == re.sub(words, "", other.name.lower())
