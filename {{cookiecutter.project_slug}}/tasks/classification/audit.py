"""For `train.py --check`: read every image, count the classes, and compare all images."""

import logging
from collections.abc import Iterator
from functools import partial

from tabulate import tabulate

from tasks.classification.data_checks.copies import find_copies, looks_for_copies
from tasks.classification.images import Split
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits
from utils.reading.scanning import scan

log = logging.getLogger(__name__)


def audit_images(settings: Settings) -> Iterator[Exception | str]:
    settings.cache_side = None
    classes, splits = load_splits(settings)
    distinct = {n: s for n, s in splits.items() if n != "test" or s is not splits["val"]}
    counts = {name: split.count_by_class(len(classes)) for name, split in distinct.items()}
    table = tabulate({"class": classes, **counts}, "keys", "plain", disable_numparse=[0])
    log.info("%s", table)
    for name, split in distinct.items():
        yield from filter(None, scan(partial(_read, split), len(split), f"Reading {name}"))
    if looks_for_copies(settings) and settings.is_new_run and settings.overlap == "auto":
        cure = "A run compares only a sample, unless you add --task.overlap drop."
        for copies in find_copies(splits, settings, everywhere=True):
            yield f"{copies.message}. {cure}"


def _read(split: Split, index: int) -> None:
    split.read(index)
