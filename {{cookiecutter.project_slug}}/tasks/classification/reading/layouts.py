"""Decide what each split is read from: class folders, a table, or shards."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from tasks.classification.decoding import is_image
from tasks.classification.folders import find_splits, list_classes, list_training_folder, subfolders
from tasks.classification.images import Split
from tasks.classification.reading import discovery
from tasks.classification.reading.listings import (
    Listing,
    NoLabels,
    check_groups,
    exclude,
    keep_out_of_training,
)
from tasks.classification.reading.path_columns import use_path_columns
from tasks.classification.reading.shards import is_shard, list_shards
from tasks.classification.settings import Settings
from tasks.classification.tables import ImageTable
from utils.errors import UsageError
from utils.reading.listing import normal_name, walk_files

log = logging.getLogger(__name__)

Listings = dict[str, Listing]


def list_files(settings: Settings, known: list[str] | None) -> Listings:
    """All splits that the settings name. With `known` classes, none need be for training."""
    path = Path(settings.data or "")
    listings = _list_data(path, settings, known)
    for name, source in settings.named_splits.items():
        labels = listings["train"].labels if "train" in listings else known or []
        listings[name] = list_named_split(source, name, path, settings, labels)
    listings = use_path_columns(listings, settings)
    if settings.exclude:
        listings = exclude(listings, settings.exclude)
    if "train" in listings:
        listings = keep_out_of_training(listings)
    elif not known:
        raise UsageError(f"{path} has no labelled images to train on.")
    listings = {name: listings[name] for name in ("train", "val", "test") if name in listings}
    check_groups(listings)
    return listings


def _list_data(path: Path, settings: Settings, known: list[str] | None) -> Listings:
    if path.is_dir():
        listings = _list_folder(path, settings, known)
    elif is_shard(path):
        listings = list_shards([path], settings, "train")
    else:
        listings = ImageTable(path, settings, is_named=True).list_splits()
    if not listings:
        raise UsageError(f"{path} has no labelled images to {'score' if known else 'train on'}.")
    return listings


def list_named_split(
    path: Path, split: str, data: Path, settings: Settings, classes: list[str]
) -> Listing:
    """`path` is `task.val_data` or `task.test_data`."""
    data_folder = data if data.is_dir() else data.parent
    if not path.is_dir():
        if is_shard(path):
            return _best_of(list_shards([path], settings, split), split, path)
        named = ImageTable(path, settings, data_folder, is_named=True)
        return _best_of(named.list_splits(split), split, path)

    if by_folders := _list_known_classes(path, classes):
        return by_folders
    if table := discovery.open_only_table(discovery.table_files(path), settings, data_folder):
        return _best_of(table.list_splits(split), split, path)
    if shards := discovery.shards_by_split(path):
        files = next(
            shards[name] for name in (split, "test", None, "val", "train") if name in shards
        )
        return _best_of(list_shards(files, settings, split), split, path)
    if folder := discovery.folders_of_splits(path).get(split):
        return list_named_split(folder, split, data, settings, classes)
    return list_classes(path) or _list_loose_images(path)


def _list_folder(root: Path, settings: Settings, known: list[str] | None) -> Listings:
    folders = discovery.folders_of_splits(root)
    has_classes = discovery.has_class_folders(folders.get("train", root))
    prefers_tables = settings.layout == "tables" or not has_classes or bool(settings.named_columns)
    files: dict[str | None, list[Path]] = {}
    if settings.layout != "folders":
        files = discovery.tables_by_split(root, look_deeper=not has_classes)

    # train/ with its class folders needs no table. But train_images/ and test_images/ do.
    table = None
    if prefers_tables or "train" not in folders:
        table = discovery.open_only_table(files.get("train", []), settings, root)
    if prefers_tables and not table:
        table = discovery.open_only_table(files.get(None, []), settings, root)
    may_be_shards = settings.layout == "auto" and not has_classes and not table
    if may_be_shards and (shards := discovery.shards_by_split(root)):
        return _list_all_shards(shards, settings, needs_train=not known)

    listings: Listings = {}
    if table:
        listings = table.list_splits()
        if table.table.has_header and (train := listings.get("train")):
            settings = _with_same_label_column(settings, train, table)
    elif settings.layout == "tables" and not known:
        raise UsageError(f"{root} has no table of training images. Name it in --task.data.")
    elif not (known and prefers_tables and _has_tables_to_score(files, settings, root)):
        folders = find_splits(root, needs_train=not known)
        if "train" in folders and (train := list_training_folder(folders["train"], known)):
            listings["train"] = train
        if folders.get("train") == root:
            return listings

    classes = listings["train"].labels if "train" in listings else known or []
    for split in ("val", "test"):
        if split in listings or split in settings.named_splits:
            continue
        found = _list_other(split, root, folders.get(split), files, settings, classes)
        if found:
            listings[split] = found
    return listings


def _list_other(
    split: str,
    root: Path,
    folder: Path | None,
    files: dict[str | None, list[Path]],
    settings: Settings,
    classes: list[str],
) -> Listing | None:
    """The validation or test split that lies beside the training split, if it has labels."""
    if folder and (by_folders := _list_known_classes(folder, classes)):
        return by_folders
    try:
        if table := discovery.open_only_table(files.get(split, []), settings, root):
            listing = _best_of(table.list_splits(split), split, table.file)
            is_bare = not listing.label_column and not set(listing.labels) & set(classes)
            if split == "test" and (is_bare or len(listing.labels) == 1):  # one is a placeholder
                raise NoLabels
            return listing
    except UsageError as error:
        if split == "val":
            raise
        if not isinstance(error, NoLabels):
            if settings.reading_rules > 1 and "unused_files" not in settings.as_is:
                raise UsageError(
                    f"{error} To do without the test split, add --task.as_is unused_files."
                ) from error
            log.info("Ignoring the test split: %s", error)
            return None
        folder = folder or files[split][0]
    if folder is None:
        return None
    if folder.is_dir() and discovery.has_class_folders(folder):
        return list_classes(folder)  # of other classes, which a label_map may rename
    if split == "val" and not (settings.val_fraction or settings.folds):
        raise UsageError(
            f"{folder} has no images in class folders, and no table of its own. Name its labels in "
            "--task.val_data, or validate on a part of train with --task.val_fraction 0.1."
        )
    log.info("Passing over %s, which has no labels.", folder)
    return None


def _list_all_shards(
    shards: dict[str | None, list[Path]], settings: Settings, needs_train: bool
) -> Listings:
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
    names = {normal_name(each.name) for each in subfolders(folder)}
    return list_classes(folder) if names & set(classes) else None


def _list_loose_images(folder: Path) -> Listing:
    """Their labels are the training split's, if that lists them too."""
    names = [name for name in walk_files(folder) if is_image(f"{folder}/{name}")]
    if not names:
        raise UsageError(f"{folder} has no images, no table of them and no shards.")
    images = np.array([os.fsencode(name) for name in names])
    return Listing(folder, Split(images, np.zeros(len(names), int), folder), [folder.name])


def _with_same_label_column(settings: Settings, train: Listing, table: ImageTable) -> Settings:
    """Or the only other column of an unlabelled test table would pass for its labels."""
    if train.label_column in table.table.names and not settings.label_columns:
        return replace(settings, label_column=train.label_column)
    return settings


def _has_tables_to_score(
    files: dict[str | None, list[Path]], settings: Settings, root: Path
) -> bool:
    candidates = (files.get(split, []) for split in ("val", "test"))
    return any(discovery.open_only_table(each, settings, root) for each in candidates)


def _best_of(listings: Listings, wanted: str, source: Path) -> Listing:
    """Without validation rows, the test rows validate."""
    for split in ("val", "test", "train") if wanted == "val" else ("test",):
        if split in listings:
            return listings[split]
    raise NoLabels(f"{source} has no labelled images for {wanted}.")
