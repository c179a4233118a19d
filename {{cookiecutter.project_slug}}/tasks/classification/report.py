"""The data report: what was read, what was left unread, and how it is augmented."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from tasks.classification.decoding import is_image_name
from tasks.classification.images import Split
from tasks.classification.reading.columns import name_some
from tasks.classification.reading.listings import Listings
from tasks.classification.reading.shards import ShardSplit
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.reading.listing import is_folder, list_entries

log = logging.getLogger(__name__)

MOST_NAMED = 10


def log_sources(data: Path, listings: Listings) -> None:
    """Where each split comes from, and what else lies there."""
    home = data if data.is_dir() else data.parent
    sources = [f"{name} from {_short(each.source, home)}" for name, each in listings.items()]
    log.info("Read in %s: %s", home, ", ".join(sources))
    with contextlib.suppress(UsageError):  # a folder may be closed to listing, yet open to reading
        unused = _find_unused(home, listings)
        if unlisted := _count_unlisted(listings):
            unused.insert(0, f"{unlisted:,} image(s) that no row lists")
        if unused:
            log.info("Unused there: %s", name_some(unused, MOST_NAMED))


def log_data(
    classes: list[str], found: dict[str, Split], splits: dict[str, Split], settings: Settings
) -> None:
    """`found` are the data's own splits, and `splits` those of the run."""
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    kind = "classes (multi-label)" if settings.is_multi_label else "classes"
    log.info("Data: %s; %d %s: %s", sizes, len(classes), kind, name_some(classes, MOST_NAMED))
    _log_validation(found, splits, settings)

    train, val = (splits[name].count_by_class(len(classes)) for name in ("train", "val"))
    counts = [f"{classes[c]} {train[c]:,}/{val[c]:,}" for c in np.argsort(-train, kind="stable")]
    if len(counts) > MOST_NAMED:
        counts[MOST_NAMED // 2 : -MOST_NAMED // 2] = ["..."]
    absent = f"; {(val == 0).sum():,} have none in val" if not val.all() else ""
    log.info("Images in train/val: %s%s", ", ".join(counts), absent)
    log.info("A sample: %s", _describe_sample(splits["train"], classes))
    if settings.pixel_range:
        log.info("Pixels: %g is black, and %g is white", *settings.pixel_range)


def log_augmentation(steps: list[Any], settings: Settings) -> None:
    """`steps` are those that training has, and evaluation has not."""
    names = [f"{type(s).__name__}{f' with p={s.p:g}' if hasattr(s, 'p') else ''}" for s in steps]
    names = [name for name in names if "PIL" not in name]  # which only convert
    on_batches = {name: getattr(settings, name) for name in ("erasing", "mixup", "cutmix")}
    names += [f"{name} {value:g}" for name, value in on_batches.items() if value]
    log.info("Augmentation: %s", ", ".join(names) or "none")


def _log_validation(found: dict[str, Split], splits: dict[str, Split], settings: Settings) -> None:
    if "val" in found and settings.folds:
        log.info("The folds are cut from the training split; the validation split is unused.")
    if "val" in found and settings.val_fraction:
        log.info("Ignoring task.val_fraction, because the data has a validation split.")
    how = f"by split_seed {settings.split_seed}"
    how += ", in whole groups" if found["train"].groups is not None else ""
    if settings.folds:
        log.info("Validation: fold %d of %d of train, %s", settings.fold, settings.folds, how)
    elif "val" in found:
        log.info("Validation: %s", settings.val_data or "the data's own split")
    elif splits["val"] is splits.get("test"):
        log.info("Validation: the test split. It picks the best, so report the last step.")
    else:
        share = 100 * (settings.val_fraction or 0.1)
        log.info("Validation: about %g%% of each class, held out of train %s", share, how)


def _describe_sample(split: Split, classes: list[str]) -> str:
    index = len(split) // 2
    label = split.labels[index]
    names = [classes[c] for c in (np.flatnonzero(label) if label.ndim else [label])]
    try:
        height, width, channels = split.read(index).shape
        looks = f"{width} x {height}, {'grey' if channels == 1 else 'colour'}"
    except UsageError:
        looks = "unreadable"
    return f"{split.describe(index)} ({looks}) is {', '.join(map(repr, names)) or 'without labels'}"


def _find_unused(home: Path, listings: Listings) -> list[str]:
    used = set()
    for listing in listings.values():
        split = listing.split
        paths = [listing.source, split.root or home]
        if isinstance(split, ShardSplit):
            paths += split.shards
        elif split.root == home:
            used |= {os.fsdecode(top) for top in {path.partition(b"/")[0] for path in split.images}}
        used |= {os.path.relpath(path, home).partition("/")[0] for path in paths}
    entries = [entry for entry in list_entries(home) if entry.name not in used]
    return [e.name + "/" * is_folder(e) for e in entries if not is_image_name(e.name)]


def _count_unlisted(listings: Listings) -> int:
    """In the folders that tables take images from."""
    splits = [listing.split for listing in listings.values() if listing.split.images.ndim == 1]
    if not splits or all(listing.lines is None for listing in listings.values()):
        return 0
    listed = {place for split in splits for place in split.places()}
    folders = set(map(os.path.dirname, listed))
    entries = (entry for folder in folders for entry in list_entries(folder))
    return sum(is_image_name(entry.name) and entry.path not in listed for entry in entries)


def _short(path: Path, home: Path) -> str:
    if path == home:
        return "its class folders"
    return str(path.relative_to(home) if path.is_relative_to(home) else path) + "/" * path.is_dir()
