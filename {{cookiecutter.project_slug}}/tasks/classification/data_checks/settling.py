"""Be right, or stop: take the readings that are safe, and name the flags for those that are not."""

import json
import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tasks.classification.data_checks import columns, labels, masks, neighbours
from tasks.classification.data_checks.doubt import Changes, Doubt, trying
from tasks.classification.reading.columns import name_some
from tasks.classification.reading.labels import number_classes
from tasks.classification.reading.layouts import Listings, list_files
from tasks.classification.settings import Settings
from utils.errors import UsageError

log = logging.getLogger(__name__)

MOST_READINGS_NAMED = 4


class Reading(NamedTuple):
    settings: Settings
    """With what was taken."""
    listings: Listings
    doubts: list[Doubt]
    """Those that are left."""
    taken: tuple[str, ...] = ()


def settle(settings: Settings, known: list[str] | None, asks: bool) -> Reading:
    """Every start takes the same readings. Only one that `asks` stops for the others."""
    try:
        reading = _read(settings, known)
    except UsageError as error:
        others = neighbours.other_readings(Path(settings.data or "")) if asks else []
        raise UsageError("\n".join([str(error), *_name_readings(settings, others)])) from error
    # Of data to score, the model knows the labels, and nothing is held out.
    is_scored = known and settings.reading_rules > 1
    if doubts := [d for d in reading.doubts if asks or (is_scored and d.as_is == "masks")]:
        raise UsageError("\n".join(_explain(settings, doubts)))
    for line in reading.taken:
        log.info(line)
    return reading


def _read(settings: Settings, known: list[str] | None = None) -> Reading:
    listings = list_files(settings, known)
    doubts = [d for d in _find_doubts(listings, settings) if d.as_is not in settings.as_is]
    for doubt in doubts:
        if doubt.is_safe and settings.reading_rules > 1:
            with trying():
                reading = _read(replace(settings, **doubt.readings[0]), known)
                number_classes(reading.listings, reading.settings, known)
                taken, as_is = _as_flags(doubt.readings[0]), _as_flags(_as_is(settings, [doubt]))
                line = f"{doubt.finding} Taking {taken}; {as_is} would not."
                return reading._replace(taken=(line, *reading.taken))
    return Reading(settings, listings, doubts)


def _find_doubts(listings: Listings, settings: Settings) -> Iterator[Doubt]:
    """Splits come before groups, as those matter only for what is left to hold out."""
    if train := listings.get("train"):
        yield from labels.doubt_labels(train, settings)
        yield from masks.doubt_masks(train, settings)
        yield from labels.doubt_class_folders(train, settings)
        unused = columns.unused_columns(train)
        yield from columns.doubt_splits(listings, unused, settings)
        yield from neighbours.doubt_neighbours(listings, settings)
        yield from columns.doubt_groups(listings, unused, settings)


def _explain(settings: Settings, doubts: list[Doubt]) -> Iterator[str]:
    for doubt in doubts:
        yield doubt.finding
        yield from _name_readings(settings, doubt.readings, doubts)
    yield f"  To train on it as it is: {_as_flags(_as_is(settings, doubts))}"


def _name_readings(
    settings: Settings, readings: list[Changes], doubts: list[Doubt] | None = None
) -> list[str]:
    """A line for each that works, with what it gives."""
    lines: dict[str, str] = {}
    for changes in readings:
        with trying():
            reading = _read(replace(settings, **changes))
            for new in reading.doubts:  # such as a list whose ids lead to masks
                is_new = all(new.finding != old.finding for old in doubts or [])
                if is_new and new.readings and new.readings[0].get("split_column") != "none":
                    changes = changes | new.readings[0]
                    reading = _read(replace(settings, **changes))
            classes, splits = number_classes(reading.listings, reading.settings)
            sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
            kind = "tags" if reading.settings.is_multi_label else "classes"
            outcome = f"{sizes}, and {len(classes):,} {kind} ({name_some(classes, 4)})"
            fingerprints = [split.fingerprint() for split in splits.values()]
            key = repr([outcome, fingerprints, reading.settings.group_column])
            lines.setdefault(key, f"  For {outcome}: {_as_flags(changes)}")
        if len(lines) == MOST_READINGS_NAMED:
            break
    return list(lines.values())


def _as_is(settings: Settings, doubts: list[Doubt]) -> Changes:
    changes: Changes = {}
    for doubt in doubts:
        names = dict.fromkeys([*changes.get("as_is", settings.as_is), str(doubt.as_is)])
        changes |= {"as_is": list(names)} if isinstance(doubt.as_is, str) else doubt.as_is
    return changes


def _as_flags(changes: Changes) -> str:
    words = []
    for key, value in changes.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        words += [f"--task.{key}={text}"] if text.startswith("-") else [f"--task.{key}", text]
    return shlex.join(words)
