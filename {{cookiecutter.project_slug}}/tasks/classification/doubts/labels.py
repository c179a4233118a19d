"""Warn of labels that are no plain classes: more text after one, several tags, or a measurement."""

import logging
import os
import re
import shlex
from collections import defaultdict

import numpy as np

from tasks.classification.reading.labels import split_tags
from tasks.classification.reading.listings import Listing
from tasks.classification.settings import Settings

log = logging.getLogger(__name__)

SEPARATORS = ("|", ";", ",", "+", "/", "space")
BEGINNINGS = (r"^[^,;:|(]+", r"^[\w-]+", r"^[^\W_]+")
FEWEST_MEASUREMENTS = 20


def doubt_labels(train: Listing, settings: Settings) -> None:
    if settings.is_multi_label or settings.label_pattern or settings.label_bins or train.classes:
        return
    counts = train.count_labels()
    example = max(counts, key=len)
    if train.label_column and _are_measurements(counts):
        values = np.repeat([float(label) for label in counts], list(counts.values()))
        edges = ",".join(
            dict.fromkeys(f"{edge:.3g}" for edge in np.quantile(values, [1 / 3, 2 / 3]))
        )
        looks = f"a measured number, from {values.min():g} to {values.max():g}"
        cure = f"That calls for a regression task, or for ranges, as by --task.label_bins={edges}"
    elif pattern := _find_beginning(counts):
        looks = f"a class with more text after it, as in {example[:60]!r}"
        cure = f"--task.label_pattern {shlex.quote(pattern)} keeps the class alone"
    elif separator := _find_separator(list(counts)):
        looks = f"several tags in a cell, as in {example[:60]!r}"
        cure = f"--task.label_separator {shlex.quote(separator)} learns each tag"
    else:
        return
    log.warning(
        "%s: the %d labels%s look like %s. %s. If each is a class, "
        "--task.label_pattern '.+' says so.",
        *(train.source, len(counts), f" in {train.label_column!r}" if train.label_column else ""),
        *(looks, cure),
    )


def doubt_class_folders(train: Listing) -> None:
    """One folder below each class, such as `images`, hides no classes."""
    if train.lines is not None:
        return
    starts = np.flatnonzero(np.diff(train.split.labels)) + 1
    for paths in np.split(train.split.images, starts):
        is_all_below = all(path.count(b"/") > 1 for path in paths)
        if is_all_below and len({path.rpartition(b"/")[0] for path in paths}) > 1:
            example = os.fsdecode(paths[0])
            log.warning(
                "%s counts as one class, though its images all lie in folders below it, as in %s. "
                "If those are the classes, point --task.data further down, or name it train.",
                *(example.partition("/")[0], example),
            )
            return


def _are_measurements(counts: dict[str, int]) -> bool:
    """Classes are numbered from 0 or 1, or have ids that lie far apart."""
    if not all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", label) for label in counts):
        return False
    values, sizes = np.array(sorted((float(label), n) for label, n in counts.items())).T
    if (values % 1).any():
        return len(values) >= FEWEST_MEASUREMENTS / 2
    if len(values) < FEWEST_MEASUREMENTS:
        return False
    density = len(values) / (values[-1] - values[0] + 1)
    if values[0] in (0, 1) and density >= 0.9:
        return _is_a_hill(sizes)
    is_evenly_spaced = len(set(np.diff(values))) == 1
    return bool(density >= 0.25 or is_evenly_spaced or sizes.mean() < 3 or _is_a_hill(sizes))


def _is_a_hill(sizes: np.ndarray) -> bool:
    """Neighbouring values are about equally frequent, and those at both ends are rare."""
    tenths = [part.mean() for part in np.array_split(sizes, 10)]
    if max(tenths) < 3 * max(tenths[0], tenths[-1]):
        return False
    return bool(np.corrcoef(sizes[:-1], sizes[1:])[0, 1] > 0.5)


def _find_beginning(counts: dict[str, int]) -> str | None:
    """Most labels are rare, and yet they begin in only a few ways."""
    if sum(size <= 2 for size in counts.values()) < len(counts) / 2:
        return None
    for pattern in BEGINNINGS:
        matches = [re.search(pattern, label) for label in counts]
        parts = [(match[0].strip(), match.string[match.end() :]) for match in matches if match]
        heads = {head for head, _ in parts}
        # Among tags, one that begins a label also stands later in others.
        mixed = sum(bool({*re.findall(r"[\w-]+", rest)} & (heads - {head})) for head, rest in parts)
        if (
            len(parts) == len(counts)
            and 2 <= len(heads) <= len(counts) / 3
            and mixed < len(parts) / 5
        ):
            return pattern
    return None


def _find_separator(labels: list[str]) -> str | None:
    """Tags recur, and in changing places. The words of `ace of clubs` keep theirs."""
    for separator in SEPARATORS:
        places = defaultdict(list)
        for label in labels:
            for place, tag in enumerate(split_tags(label, separator)):
                places[tag].append(place)
        uses = sum(map(len, places.values()))
        moving = sum(len(set(each)) > 1 for each in places.values())
        if uses >= 1.5 * len(places) and moving >= max(1, len(places) / 3):
            return separator
    return None
