"""The splits as they were found: labels are still text, and unused columns still at hand."""

import itertools
import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from tasks.classification.images import Split
from tasks.classification.settings import PART_OF_A_PATH, Settings
from utils.errors import UsageError, unknown
from utils.reading.listing import normal_name, split_in_name

log = logging.getLogger(__name__)

WORD = re.compile(r"[^\W_]+")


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
    encoding_is_a_guess: bool = False

    def __len__(self) -> int:
        return len(self.split)

    def where(self, index: int) -> str:
        if self.lines is None:
            return self.split.describe(index)
        return f"{self.source}, line {self.lines[index]}"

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

    def path_columns(self, with_last: bool = True) -> dict[str, np.ndarray]:
        """The parts of the paths: folder_1, folder_2, ..., name_1, ... Shards have none."""
        folders, names = [], []
        for path in self.split.names() if self.split.images.ndim == 1 else []:
            *parents, file = normal_name(path).split("/")
            folders.append(parents)
            names.append(WORD.findall(file.rpartition(".")[0])[: None if with_last else -1])
        return {
            f"{kind}_{number}": np.array(cells, object)
            for kind, parts in [("folder", folders), ("name", names)]
            for number, cells in enumerate(itertools.zip_longest(*parts, fillvalue=""), 1)
        }


Listings = dict[str, Listing]


def arrange_splits(listings: Listings, settings: Settings) -> Listings:
    """Follow the settings for paths, and see to it that no image or group is in two splits."""
    listings = _use_path_columns(listings, settings)
    if settings.exclude:
        listings = _exclude(listings, settings.exclude)
    if "train" in listings:
        listings = _keep_out_of_training(listings)
    listings = {name: listings[name] for name in ("train", "val", "test") if name in listings}
    _check_groups(listings)
    return listings


def _use_path_columns(listings: Listings, settings: Settings) -> Listings:
    """For a label, a group or a split that only the paths tell."""
    named = {role: getattr(settings, f"{role}_column") for role in ("label", "group", "split")}
    named = {role: name for role, name in named.items() if PART_OF_A_PATH.fullmatch(name or "")}
    if not named:
        return listings
    result: Listings = {}
    for split, listing in listings.items():
        columns = listing.path_columns() | listing.unused_columns
        for name in named.values():
            if name not in columns and split == "train":
                raise unknown(f"part of the paths in {listing.source}:", name, columns)
        cells = {role: columns[name] for role, name in named.items() if name in columns}
        if "label" in cells:
            labels, places = np.unique(cells["label"], return_inverse=True)
            if not labels[0]:
                file = listing.split.describe(int(places.argmin()))
                raise UsageError(f"{file} has no {named['label']}, and so no label.")
            relabelled = replace(listing.split, labels=places)
            listing = replace(listing, split=relabelled, labels=labels.tolist())
        if "group" in cells:
            listing = replace(listing, groups=cells["group"])
        if "split" in cells and split == "train":
            meanings = {cell: split_in_name(cell) or "train" for cell in set(cells["split"])}
            meanings |= settings.split_map
            splits = np.array([meanings[cell] for cell in cells["split"]])
            result |= {str(name): listing.select(splits == name) for name in np.unique(splits)}
        else:
            result[split] = listing
    return result


def _exclude(listings: Listings, pattern: str) -> Listings:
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


def _keep_out_of_training(listings: Listings) -> Listings:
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
            found = f"{shared.sum():,} images of {train.source} are in {other.source} too"
            log.info("%s, so training leaves them out.", found)
    return result | {"train": train.select(~taken)} if taken.any() else result


def _may_overlap(first: Listing, second: Listing) -> bool:
    """Two folders side by side cannot, which spares a pass over all their names."""
    if first.lines is not None or second.lines is not None:
        return True
    one, other = Path(first.split.root or "").resolve(), Path(second.split.root or "").resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)


def _check_groups(listings: Listings) -> None:
    first_seen: dict[str, tuple[str, int]] = {}
    for name, listing in listings.items():
        for index, group in enumerate([] if listing.groups is None else listing.groups):
            other, first = first_seen.setdefault(group, (name, index))
            if group and other != name:
                raise UsageError(
                    f"{listing.where(index)}: the group {group!r} is in {name} here, and in {other}"
                    f" at {listings[other].where(first)}. --task.group_column none allows that."
                )
