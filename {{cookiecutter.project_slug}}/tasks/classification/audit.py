"""For `train.py --check`: read every image, count the classes, and compare all images."""

import logging
from collections.abc import Iterator
from functools import partial

from tasks.classification.data_checks.copies import describe_copies, find_copies
from tasks.classification.images import Split
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits, looks_for_copies
from utils.reading.scanning import scan

log = logging.getLogger(__name__)


def audit_images(settings: Settings) -> Iterator[Exception | str]:
    settings.cache_side = None
    classes, splits = load_splits(settings)
    distinct = {n: s for n, s in splits.items() if n != "test" or s is not splits["val"]}
    _log_class_counts(classes, distinct)
    for name, split in distinct.items():
        yield from filter(None, scan(partial(_read, split), len(split), f"Reading {name}"))
    if looks_for_copies(settings) and settings.is_new_run and settings.overlap == "auto":
        for name, copies in find_copies(splits, settings, everywhere=True).items():
            finding = describe_copies(splits, name, copies)
            yield f"{finding}. A run compares only a sample, unless you add --task.overlap drop."


def _read(split: Split, index: int) -> None:
    split.read(index)


def _log_class_counts(classes: list[str], splits: dict[str, Split]) -> None:
    counts = [split.count_by_class(len(classes)) for split in splits.values()]
    lines = [("class", *splits), *zip(classes, *counts, strict=True)]
    width = max(len(line[0]) for line in lines)
    for name, *cells in lines:
        log.info("  %s%s", name.ljust(width), "".join(f"{cell:>9}" for cell in cells))
