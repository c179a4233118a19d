"""Run the checks of the data. Take the options that are safe, and stop for the others."""

import json
import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tasks.classification.data_checks import columns, labels, masks, unused_files
from tasks.classification.data_checks.finding import Changes, Finding, dry_run
from tasks.classification.reading.columns import name_some
from tasks.classification.reading.labels import number_classes
from tasks.classification.reading.layouts import list_files
from tasks.classification.reading.listings import Listings
from tasks.classification.settings import Settings
from utils.errors import UsageError

log = logging.getLogger(__name__)

MOST_OPTIONS_NAMED = 4


class Reading(NamedTuple):
    settings: Settings
    """With the safe options."""
    listings: Listings
    findings: list[Finding]
    """Those that are left."""
    taken: tuple[str, ...] = ()


def read_and_check(settings: Settings, known: list[str] | None, is_new: bool) -> Reading:
    """Every start takes the same safe options. Only a new run stops for the other findings."""
    try:
        reading = _read(settings, known)
    except UsageError as error:
        others = unused_files.other_data_paths(Path(settings.data or "")) if is_new else []
        raise UsageError("\n".join([str(error), *_name_options(settings, others, [])])) from error
    # Of data to score, the model knows the labels, and nothing is held out.
    is_scored = known and settings.reading_rules > 1
    if findings := [f for f in reading.findings if is_new or (is_scored and f.as_is == "masks")]:
        lines = []
        for finding in findings:
            lines += [finding.message, *_name_options(settings, finding.options, findings)]
        lines.append(f"  To train on it as it is: {_as_is_flags(settings, findings)}")
        raise UsageError("\n".join(lines))
    for line in reading.taken:
        log.info(line)
    return reading


def _read(settings: Settings, known: list[str] | None = None) -> Reading:
    listings = list_files(settings, known)
    findings = [f for f in _run_checks(listings, settings) if f.as_is not in settings.as_is]
    for finding in findings:
        if finding.is_safe and settings.reading_rules > 1:
            with dry_run():
                reading = _read(replace(settings, **finding.options[0]), known)
                number_classes(reading.listings, reading.settings, known)
                taken, as_is = _as_flags(finding.options[0]), _as_is_flags(settings, [finding])
                line = f"{finding.message} Taking {taken}; {as_is} would not."
                return reading._replace(taken=(line, *reading.taken))
    return Reading(settings, listings, findings)


def _run_checks(listings: Listings, settings: Settings) -> Iterator[Finding]:
    """Splits come before groups, as those matter only for what is left to hold out."""
    if train := listings.get("train"):
        yield from labels.check_labels(train, settings)
        yield from masks.check_masks(train, settings)
        yield from labels.check_class_folders(train, settings)
        unused = columns.unused_columns(train)
        yield from columns.check_splits(listings, unused, settings)
        yield from unused_files.check_unused_files(listings, settings)
        yield from columns.check_groups(listings, unused, settings)


def _name_options(settings: Settings, options: list[Changes], shown: list[Finding]) -> list[str]:
    """A line for each that works, with what it gives."""
    lines: dict[str, str] = {}
    for changes in options:
        with dry_run():
            reading = _read(replace(settings, **changes))
            for new in reading.findings:  # such as a list whose ids lead to masks
                is_new = all(new.message != old.message for old in shown)
                if is_new and new.options and new.options[0].get("split_column") != "none":
                    changes = changes | new.options[0]
                    reading = _read(replace(settings, **changes))
            classes, splits = number_classes(reading.listings, reading.settings)
            sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
            outcome = f"{sizes}, and {len(classes):,} classes ({name_some(classes, 4)})"
            fingerprints = [split.fingerprint() for split in splits.values()]
            key = repr([outcome, fingerprints, reading.settings.group_column])
            lines.setdefault(key, f"  For {outcome}: {_as_flags(changes)}")
        if len(lines) == MOST_OPTIONS_NAMED:
            break
    return list(lines.values())


def _as_is_flags(settings: Settings, findings: list[Finding]) -> str:
    changes: Changes = {}
    for finding in findings:
        names = dict.fromkeys([*changes.get("as_is", settings.as_is), str(finding.as_is)])
        changes |= {"as_is": list(names)} if isinstance(finding.as_is, str) else finding.as_is
    return _as_flags(changes)


def _as_flags(changes: Changes) -> str:
    words = []
    for key, value in changes.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        words += [f"--task.{key}={text}"] if text.startswith("-") else [f"--task.{key}", text]
    return shlex.join(words)
