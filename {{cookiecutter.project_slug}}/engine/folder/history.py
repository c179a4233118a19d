"""A run's past: its starts, its metrics, and what a checkpoint recalls of it. Imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from engine.folder.older_runs import changes_in_log
from utils.runs.folder import Row, parse_row, read_lines

CODE = "code"
"""The key of a change that no setting explains, after which evaluations are not comparable."""


@dataclass
class History:
    """It is saved in meta.json, beside the progress."""

    parent: dict[str, Any] | None = None
    """For a branch: the `checkpoint` that it began at, and its `step`."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """What was changed on the way, each with its `step`, `key`, `old` and `new`."""
    direction: str | None = None
    """`min` or `max`, for the best metric."""
    lost_best: dict[str, Any] | None = None
    """The `step` and `value` of an evaluation that beats the best, but whose weights are gone."""
    kept_steps: list[int] = field(default_factory=list)
    """Never pruned: milestones, and what was best by an earlier metric."""
    skipped_updates: int = 0
    skips_in_a_row: int = 0
    data_before_folds: str | None = None
    """A fingerprint that all folds of one data set share."""
    first_own_step: int = 0
    """For a branch with other settings: the evaluations before it are its parent's."""
    samples: dict[str, Any] = field(default_factory=dict)
    """For a task without a fingerprint of its own: a few numbers of each split's samples."""
    samples_follow_the_seed: bool = False

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], run_dir: Path | None) -> Self:
        if "history" not in meta:
            log = read_lines(run_dir / "run.log") if run_dir else iter([])
            return cls(changes=changes_in_log(log, meta["step"]))
        known = {each.name for each in fields(cls)}
        return cls(**{key: value for key, value in meta["history"].items() if key in known})

    @property
    def first_comparable_step(self) -> int:
        steps = [change["step"] for change in self.changes if change["key"] == CODE]
        return max(max(steps, default=-1) + 1, self.first_own_step)

    def note_change(self, step: int, key: str, old: str, new: str) -> None:
        self.changes.append({"step": step, "key": key, "old": old, "new": new})

    def keep(self, step: int | None) -> None:
        if step is not None and step not in self.kept_steps:
            self.kept_steps.append(step)


def read_starts(run_dir: Path) -> list[Row]:
    starts = map(parse_row, read_lines(run_dir / "starts.jsonl"))
    return [start for start in starts if "command" in start and "versions" in start]


def is_evaluation(row: Row) -> bool:
    return any("/" in key and not key.startswith("train/") for key in row)


def with_nan(row: Mapping[str, Any]) -> dict[str, float]:
    """JSON has no NaN or infinity, so metrics.jsonl has null for both."""
    return {key: math.nan if value is None else value for key, value in row.items()}
