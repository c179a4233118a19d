"""For `train.py --check`: read every image, count the classes, and look for leaks."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tasks.classification.images import Split
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits
from utils.reading.scanning import scan

log = logging.getLogger(__name__)


def audit_images(settings: Settings) -> Iterator[Exception | str]:
    classes, splits = load_splits(replace(settings, cache_side=None))
    if splits["val"] is splits.get("test"):
        del splits["test"]
    _log_class_counts(classes, splits)
    first_seen: dict[bytes, tuple[str, int]] = {}
    for name, split in splits.items():
        digests = scan(partial(_digest, split), len(split), f"Reading {name}")
        for index, outcome in enumerate(digests):
            if isinstance(outcome, Exception):
                yield outcome
                continue
            other, twin = first_seen.setdefault(outcome, (name, index))
            if other == name and np.array_equal(split.labels[twin], split.labels[index]):
                continue
            pair = f"{splits[other].describe(twin)} and {split.describe(index)}"
            if other == name:
                log.warning("One image has two labels: %s", pair)
            elif split.root is None:  # a published data set is as it is
                log.warning("The same image is in both %s and %s: %s", other, name, pair)
            else:
                yield f"the same image is in both {other} and {name}: {pair}"


def _digest(split: Split, index: int) -> bytes:
    """Of the pixels, so that a copy under another name or with other tags is found too."""
    pixels = split.read(index)
    return hashlib.sha1(repr(pixels.shape).encode() + pixels.tobytes()).digest()


def _log_class_counts(classes: list[str], splits: dict[str, Split]) -> None:
    counts = [split.count_by_class(len(classes)) for split in splits.values()]
    lines = [("class", *splits), *zip(classes, *counts, strict=True)]
    width = max(len(line[0]) for line in lines)
    for name, *cells in lines:
        log.info("  %s%s", name.ljust(width), "".join(f"{cell:>9}" for cell in cells))
    in_val = splits["val"].count_by_class(len(classes))
    if absent := [name for name, count in zip(classes, in_val, strict=True) if not count]:
        log.warning("%d class(es) have no validation image, such as %s.", len(absent), absent[0])
