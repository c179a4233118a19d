"""Find the data that the settings name, and see to it that there is a validation split."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tasks.classification.cache import with_cache, with_ids
from tasks.classification.data_checks.copies import drop_copies, looks_for_copies
from tasks.classification.data_checks.resolve import read_and_check
from tasks.classification.holdout import choose_held_out
from tasks.classification.images import Data, Split
from tasks.classification.inputs import find_pixel_range
from tasks.classification.named import DATASETS, read_named
from tasks.classification.reading.labels import number_classes
from tasks.classification.report import log_data, log_sources
from tasks.classification.sample import write_sample
from tasks.classification.settings import Settings
from utils.distributed import run_on_rank
from utils.errors import UsageError
from utils.reading.leaks import sketch


def load_splits(settings: Settings) -> Data:
    """`train`, `val` and perhaps `test`."""
    classes, found = read_data(settings)
    splits = add_validation(found, settings)
    if looks_for_copies(settings):
        splits = splits | {"train": drop_copies(splits, settings)}
    log_data(classes, found, splits, settings)
    return classes, splits


def sketch_training(splits: dict[str, Split]) -> np.ndarray:
    """The ids of the training images, but for those that are held out too, such as blank ones."""
    train = splits["train"].ids
    held_out = [s.ids for name, s in splits.items() if name != "train" and s.ids is not None]
    return sketch() if train is None else sketch(np.setdiff1d(train, np.concatenate(held_out)))


def read_data(settings: Settings, known: list[str] | None = None) -> Data:
    """The splits that the data has. A trained model has `known` classes."""
    if settings.data in DATASETS:
        classes, splits = read_named(settings.data, settings.cache_dir)
        if known and known != classes:
            raise UsageError(f"{settings.data} has other classes than the model was trained on.")
        return classes, {name: with_ids(split, settings) for name, split in splits.items()}
    path = Path(settings.data or write_sample(Path(settings.data_dir).expanduser() / "shapes"))
    # One rank looks, which spares a shared file system as many walks as there are ranks.
    classes, splits = run_on_rank(0, lambda: _read_files(path, settings, known))
    settings.pixel_range = next(iter(splits.values())).pixel_range  # so that the run keeps it
    return classes, {name: with_cache(s, name, settings, path) for name, s in splits.items()}


def add_validation(splits: dict[str, Split], settings: Settings) -> dict[str, Split]:
    """With `val`, and without its images in `train`."""
    train = splits.get("train")
    if not train or ("val" in splits and not settings.folds):
        return splits
    asks_for_hold_out = settings.folds or settings.val_fraction
    if settings.validate_on_test and "test" in splits and not asks_for_hold_out:
        return splits | {"val": splits["test"]}
    held = choose_held_out(train, settings)
    if settings.folds:
        train = replace(train, fingerprint_before_folds=train.fingerprint())
    val = replace(train.select(held), is_held_out=True)
    return splits | {"train": train.select(~held), "val": val}


def _read_files(path: Path, settings: Settings, known: list[str] | None) -> Data:
    is_new = settings.is_new_run and not known
    reading = read_and_check(replace(settings, data=str(path)), known, is_new)
    log_sources(Path(reading.settings.data or path), reading.listings)
    classes, splits = number_classes(reading.listings, reading.settings, known)
    pixel_range = settings.pixel_range
    if is_new and settings.reading_rules > 1 and not pixel_range:
        pixel_range = find_pixel_range(splits["train"])
    splits = {name: replace(split, pixel_range=pixel_range) for name, split in splits.items()}
    return classes, {name: with_ids(split, settings) for name, split in splits.items()}
