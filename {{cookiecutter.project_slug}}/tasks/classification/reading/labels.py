"""From labels as they are written to numbered classes, or to a row of tags for each image."""

import ast
import bisect
import contextlib
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tasks.classification.images import Data
from tasks.classification.reading.listings import Listing, Listings
from tasks.classification.settings import Settings
from utils.errors import UsageError, unknown
from utils.reading.leaks import identify

BETWEEN_COLUMNS = "\n"
"""Joins the names of an image's `label_columns` into its label."""


def number_classes(listings: Listings, settings: Settings, known: list[str] | None = None) -> Data:
    """Unless `known`, the classes are those of `train`."""
    meanings = {
        name: {label: _classes_in(label, listing, settings) for label in listing.count_labels()}
        for name, listing in listings.items()
    }
    classes = known or _order_classes(listings["train"], meanings["train"].values(), settings)
    numbers, splits = {name: number for number, name in enumerate(classes)}, {}
    for name, listing in listings.items():
        if strange := sorted(set().union(*meanings[name].values()) - numbers.keys()):
            where = listing.source if name == "train" else f"{name} of {listing.source}"
            others = f", nor of {', '.join(strange[1:9])}" if strange[1:] else ""
            raise UsageError(
                f"{unknown(f'class in {where}:', strange[0], classes)} No training image is of "
                f"that class{others}. If it has another name there, use --task.label_map."
            )
        by_label = [[numbers[c] for c in meanings[name].get(label, [])] for label in listing.labels]
        if settings.is_multi_label:
            codes = np.zeros((len(by_label), len(classes)), np.uint8)
            for row, tags in zip(codes, by_label, strict=True):
                row[tags] = 1
        else:
            codes = np.array([found[0] if found else -1 for found in by_label])
        groups = _number_groups(listing, settings)
        splits[name] = replace(listing.split, labels=codes[listing.split.labels], groups=groups)
    return classes, splits


def split_tags(label: str, separator: str) -> list[str]:
    """A list, as JSON, Parquet and pandas write it, needs no separator."""
    tags = label.strip("[]").split(None if separator == "space" else separator)
    if label.startswith("["):
        with contextlib.suppress(ValueError, SyntaxError):
            tags = [str(tag) for tag in ast.literal_eval(label.replace("' '", "', '"))]
    return [tag.strip() for tag in tags if tag.strip()]


def natural_key(name: str) -> list[int | str]:
    """timm's order: without regard to case, and with 2 before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _classes_in(label: str, listing: Listing, settings: Settings) -> list[str]:
    if settings.label_columns and not settings.most_votes:
        if listing.label_column is None:
            raise UsageError(f"task.label_columns is for tables, and {listing.source} is none.")
        return label.split(BETWEEN_COLUMNS) if label else []
    parts = split_tags(label, settings.label_separator) if settings.label_separator else [label]
    return [_class_of(part, listing, settings) for part in parts]


def _class_of(text: str, listing: Listing, settings: Settings) -> str:
    if settings.label_pattern:
        match = re.search(settings.label_pattern, text)
        if not match or not match[0]:
            raise UsageError(f"{listing.source}: task.label_pattern finds nothing in {text!r}.")
        text = match[match.lastindex or 0].strip()
    text = settings.label_map.get(text, text)
    if not settings.label_bins:
        return text
    edges = sorted(set(settings.label_bins))
    with contextlib.suppress(ValueError):
        if not math.isnan(float(text)):
            return _name_bins(edges)[bisect.bisect_right(edges, float(text))]
    raise UsageError(f"{listing.source}: task.label_bins needs numbers, and {text!r} is none.")


def _name_bins(edges: list[float]) -> list[str]:
    between = [f"{low:.12g} to {high:.12g}" for low, high in itertools.pairwise(edges)]
    return [f"below {edges[0]:.12g}", *between, f"from {edges[-1]:.12g}"]


def _order_classes(train: Listing, meanings: Iterable[list[str]], settings: Settings) -> list[str]:
    found = set().union(*meanings)
    if settings.label_bins:
        classes = [name for name in _name_bins(sorted(set(settings.label_bins))) if name in found]
    elif train.classes:
        stated = (name for label in train.classes for name in _classes_in(label, train, settings))
        classes = list(dict.fromkeys(stated))
    else:
        classes = sorted(found)
    if settings.class_order != "auto":
        classes.sort()
    if settings.class_order == "natural":
        classes.sort(key=natural_key)

    if len(found) < (1 if settings.is_multi_label else 2):
        raise UsageError(
            f"{train.source} needs at least two labels in training, but has {sorted(found)}."
        )
    return classes


def _number_groups(listing: Listing, settings: Settings) -> np.ndarray | None:
    """A hash of each one's name, and 0 for an image without a group."""
    if listing.groups is None:
        return None
    if settings.reading_rules > 1:
        return identify(listing.groups) * (listing.groups != "")
    names = [group or f"\n{place}" for place, group in enumerate(listing.groups)]
    return np.unique(names, return_inverse=True)[1]
