"""Find the data that the settings name, and see to it that there is a validation split."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from tasks.classification.cache import with_cache
from tasks.classification.folders import read_folder
from tasks.classification.holdout import hold_out, pick_fold
from tasks.classification.images import Split
from tasks.classification.named import DATASETS, read_named
from tasks.classification.sample import write_sample
from tasks.classification.settings import Settings
from tasks.classification.tables import read_table
from utils.distributed import run_on_rank
from utils.errors import UsageError

log = logging.getLogger(__name__)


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
    read = read_folder if path.is_dir() else partial(read_table, settings=settings)
    # One rank looks, which spares a shared file system as many walks as there are ranks.
    classes, splits = run_on_rank(0, lambda: read(path, known=known))
    if side := settings.cache_side:
        splits = {
            name: with_cache(s, name, side, data_dir, str(path)) for name, s in splits.items()
        }
    return classes, splits


def add_validation(splits: dict[str, Split], settings: Settings) -> dict[str, Split]:
    """With `val`, and without its images in `train`."""
    train = splits.get("train")
    if train and settings.folds:
        held = pick_fold(train, settings.folds, settings.fold, settings.split_seed)
        train = replace(train, fingerprint_before_folds=train.fingerprint())
    elif "val" in splits or not train:
        return splits
    elif "test" in splits and settings.val_fraction is None:
        return splits | {"val": splits["test"]}
    else:
        held = hold_out(train, settings.val_fraction or 0.1, settings.split_seed)
    return splits | {"train": train.select(~held), "val": train.select(held)}


def load_splits(settings: Settings) -> tuple[list[str], dict[str, Split]]:
    """The class names, and `train`, `val` and perhaps `test`."""
    classes, found = read_data(settings)
    splits = add_validation(found, settings)
    if "val" in found and settings.folds:
        log.warning("The folds are cut from the training split; the validation split is unused.")
    if "val" in found and settings.val_fraction:
        log.warning("Ignoring task.val_fraction, because the data has a validation split.")
    if splits["val"] is splits.get("test"):
        log.warning(
            "The test split stands in for validation, so the best checkpoint is chosen on test "
            "data. Report the last step's figures, or hold data out with --task.val_fraction 0.1."
        )
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    names = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    log.info("Data: %s; %d classes: %s", sizes, len(classes), names)
    return classes, splits
