"""Find the data that the settings name, and see to it that there is a validation split."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from tasks.classification.cache import with_cache
from tasks.classification.doubts.columns import doubt_columns, doubt_settings
from tasks.classification.doubts.labels import doubt_class_folders, doubt_labels
from tasks.classification.doubts.masks import doubt_masks, doubt_masks_as_images
from tasks.classification.doubts.neighbours import doubt_neighbours
from tasks.classification.holdout import hold_out, pick_fold
from tasks.classification.images import Split
from tasks.classification.named import DATASETS, read_named
from tasks.classification.reading.labels import number_classes
from tasks.classification.reading.layouts import list_data, list_named_split
from tasks.classification.reading.listings import (
    Listing,
    check_groups,
    exclude,
    keep_out_of_training,
)
from tasks.classification.report import log_data, log_sources
from tasks.classification.sample import write_sample
from tasks.classification.settings import Settings
from utils.distributed import run_on_rank
from utils.errors import UsageError


def read_data(
    settings: Settings, known: list[str] | None = None
) -> tuple[list[str], dict[str, Split]]:
    """The class names, and the splits that the data has. A trained model has `known` classes."""
    data_dir = Path(settings.data_dir).expanduser()
    if settings.data in DATASETS:
        classes, splits = read_named(settings.data, data_dir)
        if known and known != classes:
            raise UsageError(f"{settings.data} has other classes than the model was trained on.")
        return classes, splits
    path = Path(settings.data or write_sample(data_dir / "shapes"))
    # One rank looks, which spares a shared file system as many walks as there are ranks.
    classes, splits = run_on_rank(0, lambda: _read_files(path, settings, known))
    if side := settings.cache_side:
        splits = {
            name: with_cache(s, name, side, data_dir, str(path)) for name, s in splits.items()
        }
    return classes, splits


def add_validation(splits: dict[str, Split], settings: Settings) -> dict[str, Split]:
    """With `val`, and without its images in `train`."""
    train = splits.get("train")
    if not train or not _holds_out(splits, settings):
        return splits | {"val": splits["test"]} if train and "val" not in splits else splits
    held = _choose_held_out(train, settings)
    if settings.folds:
        train = replace(train, fingerprint_before_folds=train.fingerprint())
    return splits | {"train": train.select(~held), "val": train.select(held)}


def load_splits(settings: Settings) -> tuple[list[str], dict[str, Split]]:
    """The class names, and `train`, `val` and perhaps `test`."""
    classes, found = read_data(settings)
    splits = add_validation(found, settings)
    log_data(classes, found, splits, settings)
    return classes, splits


def _read_files(
    path: Path, settings: Settings, known: list[str] | None
) -> tuple[list[str], dict[str, Split]]:
    listings = _list_files(path, settings, known)
    log_sources(path, listings)
    if known:
        return number_classes(listings, settings, known)

    doubt_settings(listings, settings)
    doubt_labels(listings["train"], settings)  # now, as it may explain an error below
    classes, splits = number_classes(listings, settings)
    doubt_class_folders(listings["train"])
    doubt_masks(listings["train"])
    doubt_masks_as_images(listings["train"])
    doubt_neighbours(path, listings, settings)
    held = cache(lambda: _choose_held_out(splits["train"], settings))
    doubt_columns(listings["train"], settings, held if _holds_out(splits, settings) else None)
    return classes, splits


def _list_files(path: Path, settings: Settings, known: list[str] | None) -> dict[str, Listing]:
    listings = list_data(path, settings, known)
    for name, source in settings.named_splits.items():
        labels = listings["train"].labels if "train" in listings else known or []
        listings[name] = list_named_split(source, name, path, settings, labels)
    if settings.exclude:
        listings = exclude(listings, settings.exclude)
    if "train" in listings:
        listings = keep_out_of_training(listings)
    listings = {name: listings[name] for name in ("train", "val", "test") if name in listings}
    check_groups(listings)
    return listings


def _holds_out(splits: dict[str, Split], settings: Settings) -> bool:
    test_stands_in = "test" in splits and settings.val_fraction is None
    return bool(settings.folds) or not ("val" in splits or test_stands_in)


def _choose_held_out(train: Split, settings: Settings) -> np.ndarray:
    by_class = replace(train, labels=train.strata())
    if settings.folds:
        return pick_fold(by_class, settings.folds, settings.fold, settings.split_seed)
    return hold_out(by_class, settings.val_fraction or 0.1, settings.split_seed)
