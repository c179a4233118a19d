"""Decide what each split is read from: class folders, a table, or shards."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tasks.classification import folders
from tasks.classification.decoding import is_image
from tasks.classification.images import Split
from tasks.classification.reading.listings import Listing, Listings, NoLabels, arrange_splits
from tasks.classification.reading.shards import is_shard, list_shards, shards_by_split
from tasks.classification.reading.table_files import list_tables
from tasks.classification.settings import Settings
from tasks.classification.tables import ImageTable, open_only_table
from utils.errors import UsageError
from utils.reading.listing import SPLIT_NAMES, normal_name, split_in_name, walk_files

log = logging.getLogger(__name__)

FilesBySplit = dict[str | None, list[Path]]


def list_files(settings: Settings, known: list[str] | None) -> Listings:
    """All splits that the settings name. With `known` classes, none need be for training."""
    path = Path(settings.data or "")
    listings = _list_folder(path, settings, known) if path.is_dir() else _list_file(path, settings)
    if not listings:
        raise UsageError(f"{path} has no labelled images to {'score' if known else 'train on'}.")
    for name, source in settings.named_splits.items():
        labels = listings["train"].labels if "train" in listings else known or []
        listings[name] = list_named_split(source, name, settings, labels)
    listings = arrange_splits(listings, settings)
    if "train" not in listings and not known:
        raise UsageError(f"{path} has no labelled images to train on.")
    return listings


def list_named_split(path: Path, split: str, settings: Settings, classes: list[str]) -> Listing:
    """`path` is `task.val_data` or `task.test_data`."""
    data = Path(settings.data or "")
    home = data if data.is_dir() else data.parent
    if not path.is_dir():
        return _best_of(_list_file(path, settings, split, home), split, path)
    if by_folders := _list_known_classes(path, classes):
        return by_folders
    if table := open_only_table(list_tables(path), settings, home):
        return _best_of(table.list_splits(split), split, path)
    if shards := shards_by_split(path):
        best = next(name for name in (split, "test", None, "val", "train") if name in shards)
        return _best_of(list_shards(shards[best], settings, split), split, path)
    if folder := folders.folders_of_splits(path).get(split):
        return list_named_split(folder, split, settings, classes)
    if by_folders := folders.list_classes(path):
        return by_folders
    # Loose images get their labels from the training split, if that lists them too.
    if names := [name for name in walk_files(path) if is_image(f"{path}/{name}")]:
        return Listing(path, Split.of_files(names, path), [path.name])
    raise UsageError(f"{path} has no images, no table of them and no shards.")


def _list_file(
    file: Path, settings: Settings, split: str = "train", data_folder: Path | None = None
) -> Listings:
    if is_shard(file):
        return list_shards([file], settings, split)
    return ImageTable(file, settings, data_folder, join=True).list_splits(split)


def _list_folder(root: Path, settings: Settings, known: list[str] | None) -> Listings:
    named = folders.folders_of_splits(root)
    has_classes = folders.has_class_folders(named.get("train", root))
    prefers_tables = settings.layout == "tables" or not has_classes or bool(settings.named_columns)
    files = {} if settings.layout == "folders" else _find_tables(root, not has_classes)

    def table_of(split: str | None) -> ImageTable | None:
        return open_only_table(files.get(split, []), settings, root)

    # train/ with its class folders needs no table. But train_images/ and test_images/ do.
    table = table_of("train") if prefers_tables or "train" not in named else None
    if prefers_tables and not table:
        table = table_of(None)
    may_be_shards = settings.layout == "auto" and not has_classes and not table
    if may_be_shards and (shards := shards_by_split(root)):
        return _list_all_shards(shards, settings, needs_train=not known)

    listings: Listings = {}
    if table:
        listings = table.list_splits()
        label = listings["train"].label_column if "train" in listings else None
        # Or the only other column of an unlabelled test table would pass for its labels.
        if table.table.has_header and label in table.table.columns and not settings.label_columns:
            settings = replace(settings, label_column=label)
    elif settings.layout == "tables" and not known:
        raise UsageError(f"{root} has no table of training images. Name it in --task.data.")
    elif not (known and prefers_tables and (table_of("val") or table_of("test"))):
        named = folders.find_splits(root, needs_train=not known)
        train = folders.list_classes(named["train"]) if "train" in named else None
        count = len(train.labels) if train else 0
        if count < 2 and not known:
            raise UsageError(
                f"{named['train']} needs a folder of images for each of at least two classes, as "
                f"in cat/1.jpg and dog/1.jpg, but has {count}. If the labels are in a table, give "
                "that file as --task.data."
            )
        listings = {"train": train} if train else {}
        if named.get("train") == root:
            return listings

    classes = listings["train"].labels if "train" in listings else known or []
    for split in ("val", "test"):
        if split not in listings and split not in settings.named_splits:
            listings |= _list_other(
                split, named.get(split), files.get(split, []), settings, classes
            )
    return listings


def _find_tables(root: Path, look_deeper: bool) -> FilesBySplit:
    """By their names, or by the folders that they are in. They need not be tables of images."""
    found = defaultdict(list)
    for folder in [root, *folders.subfolders(root)]:
        split = None if folder == root else SPLIT_NAMES.get(folder.name.lower())
        if folder == root or split or look_deeper:
            for file in list_tables(folder):
                found[split or split_in_name(file.name)].append(file)
    return found


def _list_other(
    split: str, folder: Path | None, tables: list[Path], settings: Settings, classes: list[str]
) -> Listings:
    """The validation or test split that lies beside the training split, if it has labels."""
    if folder and (by_folders := _list_known_classes(folder, classes)):
        return {split: by_folders}
    try:
        if table := open_only_table(tables, settings, Path(settings.data or "")):
            listing = _best_of(table.list_splits(split), split, table.file)
            is_bare = not listing.label_column and not set(listing.labels) & set(classes)
            if split == "test" and (is_bare or len(listing.labels) == 1):  # one is a placeholder
                raise NoLabels
            return {split: listing}
    except UsageError as error:
        if split == "val":
            raise
        if not isinstance(error, NoLabels):
            if settings.reading_rules > 1 and "unused_files" not in settings.as_is:
                cure = "To do without the test split, add --task.as_is unused_files."
                raise UsageError(f"{error} {cure}") from error
            log.info("Ignoring the test split: %s", error)
            return {}
        folder = folder or tables[0]
    if folder is None:
        return {}
    if folder.is_dir() and folders.has_class_folders(folder):
        others = folders.list_classes(folder)  # other classes, which a label_map may rename
        return {split: others} if others else {}
    if split == "val" and not (settings.val_fraction or settings.folds):
        raise UsageError(
            f"{folder} has no images in class folders, and no table of its own. Name its labels in "
            "--task.val_data, or validate on a part of train with --task.val_fraction 0.1."
        )
    log.info("Passing over %s, which has no labels.", folder)
    return {}


def _list_all_shards(shards: FilesBySplit, settings: Settings, needs_train: bool) -> Listings:
    if None in shards and "train" not in shards and (needs_train or len(shards) == 1):
        shards["train"] = shards.pop(None)
    if others := shards.get(None):
        log.info("Ignoring %d shard(s) that are in no split, such as %s", len(others), others[0])
    listings: Listings = {}
    for split in ("train", "val", "test"):
        if split not in shards or split in listings:
            continue
        try:
            listings |= list_shards(shards[split], settings, split)
        except NoLabels:
            if split != "test":
                raise
            log.info("Passing over the test shards, which have no labels.")
    return listings


def _list_known_classes(folder: Path, classes: list[str]) -> Listing | None:
    """A folder such as `images` is no class."""
    names = {normal_name(each.name) for each in folders.subfolders(folder)}
    return folders.list_classes(folder) if names & set(classes) else None


def _best_of(listings: Listings, wanted: str, source: Path) -> Listing:
    """Without validation rows, the test rows validate."""
    for split in ("val", "test", "train") if wanted == "val" else ("test",):
        if split in listings:
            return listings[split]
    raise NoLabels(f"{source} has no labelled images for {wanted}.")
