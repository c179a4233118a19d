"""What earlier releases did not store. A run of theirs goes on as it began. Imports no torch."""

import re
from collections.abc import Iterable
from typing import Any

from engine.settings.parsing import Entry, as_entries
from tasks.settings import TaskSettings

# A run that was saved without one of these settings goes on with this value, not with the default.
# A task has such a table in its Settings.
BEFORE_THEY_EXISTED = {
    "gather_precision": "fp32",
    "ema_warmup": True,
    "skip_checks": ["state", "ranks", "data_changes"],  # the others are for new runs alone
}


def with_older_values(
    saved: list[Entry], task: type[TaskSettings], is_new_data: bool = False
) -> list[Entry]:
    """For new data, only the task's settings that are fixed for a run get theirs."""
    of_the_task = {k: v for k, v in task.BEFORE_THEY_EXISTED if k in task.FIXED or not is_new_data}
    older = as_entries({**BEFORE_THEY_EXISTED, "task": of_the_task}, "an older run")
    return older + saved if saved else []


def is_of_a_run(entries: list[Entry]) -> bool:
    """A run's config.yaml has every setting, also those that nobody writes by hand."""
    keys = {entry.key for entry in entries}
    return keys >= {"logger_rank", "stdout_only", "timeout_minutes", "optimizer.base_batch_size"}


def changes_in_log(lines: Iterable[str], last_step: int) -> list[dict[str, Any]]:
    """For a checkpoint without `history`: the settings that were changed on the way."""
    changes, step = [], 0
    for line in lines:
        if resumed := re.search(r" INFO Resuming from .*step_(\d+)$", line):
            step = int(resumed[1])
        changed = re.search(r" WARNING Changed setting (\S+): (.*) -> (.*)$", line)
        if changed and step < last_step:
            changes.append({"step": step, "key": changed[1], "old": changed[2], "new": changed[3]})
    return changes


def direction_of(best_value: float, values: Iterable[float]) -> str:
    """For a checkpoint without `history`, whose best value shows it."""
    return "min" if best_value == min(values) else "max"


def has_surely_saved(starts: list[dict[str, Any]], rows: list[dict[str, Any]]) -> bool:
    """For a run without the mark `NONE_YET`. One from before that has saved if it has evaluated."""
    if any("settings" in start for start in starts):
        return bool(rows)
    return any(key.startswith("val/") for row in rows for key in row)
