"""One split as it was found: its labels are still text, and its unused columns still at hand."""

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from tasks.classification.images import Split
from utils.errors import UsageError

log = logging.getLogger(__name__)


class NoLabels(UsageError):
    """For a test split, that is no mistake."""


@dataclass(frozen=True)
class Listing:
    source: Path
    split: Split
    """Its labels are places in `labels`."""
    labels: list[str]
    label_column: str | None = None
    """None: the labels are the names of folders."""
    classes: list[str] | None = None
    """If the source states them, and their order."""
    lines: np.ndarray | None = None
    groups: np.ndarray | None = None
    unused_columns: dict[str, np.ndarray] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)
    """Images in its folder that are in no class, or of a format that cannot be read."""

    def __len__(self) -> int:
        return len(self.split)

    def count_labels(self) -> dict[str, int]:
        places, counts = np.unique(self.split.labels, return_counts=True)
        return {self.labels[place]: int(n) for place, n in zip(places, counts, strict=True)}

    def select(self, chosen: np.ndarray) -> Self:
        return replace(
            self,
            split=self.split.select(chosen),
            lines=None if self.lines is None else self.lines[chosen],
            groups=None if self.groups is None else self.groups[chosen],
            unused_columns={name: cells[chosen] for name, cells in self.unused_columns.items()},
        )

    def is_among(self, other: "Listing") -> np.ndarray:
        """For each image, whether `other` has it too."""
        theirs = set(other.split.places())
        return np.fromiter((place in theirs for place in self.split.places()), bool, len(self))


def exclude(listings: dict[str, Listing], pattern: str) -> dict[str, Listing]:
    matches = re.compile(pattern, re.IGNORECASE).search
    kept = {
        name: listing.select(np.array([not matches(path) for path in listing.split.names()]))
        for name, listing in listings.items()
    }
    count = sum(map(len, listings.values())) - sum(map(len, kept.values()))
    log.info("task.exclude leaves out %s image(s).", f"{count:,}")
    if emptied := [name for name in kept if not len(kept[name]) and name != "test"]:
        raise UsageError(f"task.exclude {pattern} matches every image of {emptied[0]}.")
    return {name: listing for name, listing in kept.items() if len(listing)}


def keep_out_of_training(listings: dict[str, Listing]) -> dict[str, Listing]:
    """Take the other splits' images out of `train`.

    A list or a folder that has nothing but training images picks them, with their labels.
    """
    train, result = listings["train"], dict(listings)
    taken = np.zeros(len(train), bool)
    for name, other in listings.items():
        if name == "train" or not _may_overlap(train, other):
            continue
        shared = train.is_among(other)
        taken |= shared
        if taken.all():
            raise UsageError(
                f"{other.source} has all images of {train.source}, so none is left to train on."
            )
        if other.label_column is None and shared.sum() == len(other):
            result[name] = replace(train.select(shared), source=other.source)
        if shared.any():
            log.info(
                "%s images of %s are in %s too, so training leaves them out.",
                *(f"{shared.sum():,}", train.source, other.source),
            )
    return result | {"train": train.select(~taken)} if taken.any() else result


def _may_overlap(first: Listing, second: Listing) -> bool:
    """Two folders side by side cannot, which spares a pass over all their names."""
    if first.split.root is None or second.split.root is None:
        return False
    if first.lines is not None or second.lines is not None:
        return True
    one, other = first.split.root.resolve(), second.split.root.resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)


def check_groups(listings: dict[str, Listing]) -> None:
    def where(name: str, index: int) -> str:
        listing = listings[name]
        if listing.lines is None:
            return listing.split.describe(index)
        return f"{listing.source}, line {listing.lines[index]}"

    first_seen: dict[str, tuple[str, int]] = {}
    for name, listing in listings.items():
        for index, group in enumerate([] if listing.groups is None else listing.groups):
            other, its_index = first_seen.setdefault(group, (name, index))
            if group and other != name:
                raise UsageError(
                    f"{where(name, index)}: the group {group!r} is in {name} here, and in {other} "
                    f"at {where(other, its_index)}. --task.group_column none allows that."
                )
