"""Find the data that the settings name, and see to it that there is a validation split."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tasks.classification.cache import with_cache, with_ids
from tasks.classification.data_checks.copies import check_val_and_test, mark_copies
from tasks.classification.data_checks.settling import settle
from tasks.classification.holdout import choose_held_out
from tasks.classification.images import Split
from tasks.classification.named import DATASETS, read_named
from tasks.classification.pixel_range import find_pixel_range
from tasks.classification.reading.labels import number_classes
from tasks.classification.report import log_data, log_sources
from tasks.classification.sample import write_sample
from tasks.classification.settings import Settings
from utils.distributed import run_on_rank
from utils.errors import UsageError
from utils.reading.leaks import sketch

Data = tuple[list[str], dict[str, Split]]
"""The class names, and the splits."""


def load_splits(settings: Settings) -> Data:
    """`train`, `val` and perhaps `test`."""
    classes, found = read_data(settings)
    splits = add_validation(found, settings)
    if looks_for_copies(settings):
        if settings.is_new_run:
            check_val_and_test(splits, settings)
        is_copy = run_on_rank(0, lambda: mark_copies(splits, settings))
        splits = splits | {"train": splits["train"].select(~is_copy)}
    log_data(classes, found, splits, settings)
    return classes, splits


def sketch_training(splits: dict[str, Split]) -> np.ndarray:
    """The ids of the training images, but for those that are held out too, such as blank ones."""
    train = splits["train"].ids
    held_out = [s.ids for name, s in splits.items() if name != "train" and s.ids is not None]
    return sketch() if train is None else sketch(np.setdiff1d(train, np.concatenate(held_out)))


def looks_for_copies(settings: Settings) -> bool:
    is_asked = settings.is_new_run or settings.reading_rules > 1
    return is_asked and settings.overlap != "keep" and not settings.is_overfitting


def read_data(settings: Settings, known: list[str] | None = None) -> Data:
    """The splits that the data has. A trained model has `known` classes."""
    data_dir = Path(settings.data_dir).expanduser()
    if settings.data in DATASETS:
        classes, splits = read_named(settings.data, data_dir)
        if known and known != classes:
            raise UsageError(f"{settings.data} has other classes than the model was trained on.")
        return classes, _with_ids(splits, settings)
    path = Path(settings.data or write_sample(data_dir / "shapes"))
    # One rank looks, which spares a shared file system as many walks as there are ranks.
    classes, splits = run_on_rank(0, lambda: _read_files(path, settings, known))
    settings.pixel_range = next(iter(splits.values())).pixel_range  # so that the run keeps it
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
    held = choose_held_out(train, settings)
    if settings.folds:
        train = replace(train, fingerprint_before_folds=train.fingerprint())
    val = replace(train.select(held), is_held_out=True)
    return splits | {"train": train.select(~held), "val": val}


def _holds_out(splits: dict[str, Split], settings: Settings) -> bool:
    on_test = settings.validate_on_test and "test" in splits and settings.val_fraction is None
    return bool(settings.folds) or not ("val" in splits or on_test)


def _read_files(path: Path, settings: Settings, known: list[str] | None) -> Data:
    is_new = settings.is_new_run and not known
    reading = settle(replace(settings, data=str(path)), known, asks=is_new)
    log_sources(Path(reading.settings.data or path), reading.listings)
    classes, splits = number_classes(reading.listings, reading.settings, known)
    pixel_range = settings.pixel_range
    if is_new and settings.reading_rules > 1 and not pixel_range:
        pixel_range = find_pixel_range(splits["train"])
    splits = {name: replace(split, pixel_range=pixel_range) for name, split in splits.items()}
    return classes, _with_ids(splits, settings)


def _with_ids(splits: dict[str, Split], settings: Settings) -> dict[str, Split]:
    if settings.reading_rules == 1:
        return splits
    data_dir = Path(settings.data_dir).expanduser()
    return {name: with_ids(split, data_dir) for name, split in splits.items()}
