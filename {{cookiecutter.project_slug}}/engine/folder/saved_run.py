"""Read a run by its checkpoints. Its links and config.yaml may be stale. Imports no torch."""

import contextlib
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from engine.folder.history import History, is_evaluation
from engine.folder.older_runs import direction_of
from utils.errors import UsageError
from utils.reading.missing import missing_path
from utils.runs.folder import Row, stream_rows
from utils.storage.checkpoint_files import (
    LINKS,
    damaged,
    is_link,
    list_checkpoints,
    read_meta,
    resolve_checkpoint,
    step_of,
)
from utils.storage.open_checkpoint import HUB_FILES, HUB_INDEX, OpenCheckpoint

MOST_ATTEMPTS = 20


def list_copies(directory: Path) -> dict[Path, int]:
    """Checkpoints under another name than their step's, each with its step.

    `cp -rL` and `scp -r` turn the links into folders, and a crash can leave a `.replaced`.
    """
    copies = {}
    for path in [*directory.glob("step_*.replaced"), *(directory / name for name in LINKS)]:
        if not is_link(path):
            with contextlib.suppress(UsageError):
                copies[path] = read_meta(path)["step"]
    return copies


def checkpoints_by_step(directory: Path) -> dict[int, Path]:
    """All that the directory holds, whatever its links say. Oldest first."""
    found = {step: copy for copy, step in list_copies(directory).items()}
    found |= {step_of(folder): folder for folder in list_checkpoints(directory)}
    return dict(sorted(found.items()))


class SavedRun:
    """A run as it stood at one of its checkpoints.

    Its best is the best evaluation up to there whose checkpoint is still on disk.
    """

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.meta = read_meta(checkpoint)
        self.step: int = self.meta["step"]
        is_in_a_run = checkpoint.parent.name == "checkpoints"
        self.folder = checkpoint.parent.parent if is_in_a_run else None
        on_disk = checkpoints_by_step(checkpoint.parent) if is_in_a_run else {}
        self.checkpoints = {step: path for step, path in on_disk.items() if step < self.step}
        self.checkpoints[self.step] = checkpoint
        try:
            self.settings: dict[str, Any] = self.meta["settings"]
            self.progress: dict[str, Any] = dict(self.meta["progress"])
            self.history = History.from_meta(self.meta, self.folder)
            best_step = self.progress["best_step"]
        except (LookupError, TypeError, ValueError) as error:
            raise damaged(checkpoint / "meta.json", repr(error)) from error
        if self.history.lost_best or best_step not in [None, *self.checkpoints]:
            values, best = self._values(self.progress["best_metric"]), self.progress["best_value"]
            self._choose_best(values, self.history.direction or direction_of(best, values.values()))

    @property
    def best_checkpoint(self) -> Path | None:
        return self.checkpoints.get(self.progress["best_step"])

    def rows(self) -> Iterable[Row]:
        """All of metrics.jsonl, also those past this checkpoint."""
        return stream_rows(self.folder) if self.folder else []

    @cached_property
    def _summary(self) -> tuple[list[Row], int]:
        """Of one pass over the rows: the evaluations, and the highest step."""
        evaluations, last = [], 0
        for row in self.rows():
            last = max(last, row["step"])
            if is_evaluation(row):
                evaluations.append({k: v for k, v in row.items() if not k.startswith("train/")})
        return evaluations, last

    @property
    def last_logged_step(self) -> int:
        return self._summary[1]

    @property
    def evaluations(self) -> list[Row]:
        """Those that were made up to this checkpoint, with the code that made it."""
        owes_evaluation = self.progress["pending_row"] is not None
        end = self.step if owes_evaluation else self.step + 1
        steps = range(self.history.first_comparable_step, end)
        return [row for row in self._summary[0] if row["step"] in steps]

    def follow(self, metric: str, direction: str) -> None:
        """Choose the best anew from all evaluations, unless the run follows that metric."""
        progress, history = self.progress, self.history
        if (metric, direction) == (progress["best_metric"], history.direction):
            return
        former_best, former_record = progress["best_step"], self._step_of_record()
        self._choose_best(self._values(metric), direction)
        history.direction = direction
        record = self._step_of_record()
        progress["best_metric"] = None if record is None else metric
        if progress["best_step"] != former_best:
            history.keep(former_best)
        if record != former_record:
            later = [row for row in self.evaluations if record is not None and row["step"] > record]
            progress["evaluations_since_best"] = len(later)

    def outcome(self) -> str | None:
        """`done` or `stopped early`, unless config.yaml asks for more, as an extension does."""
        outcome = self.progress.get("outcome")
        keys = ["steps", "epochs"] if outcome == "done" else ["patience"]
        with contextlib.suppress(OSError, TypeError, yaml.YAMLError):
            asked = yaml.safe_load(Path(self.folder or self.checkpoint, "config.yaml").read_bytes())
            for key in (key for key in keys if key in asked):
                reached = self.step if key == "steps" else self.settings[key]
                is_switched_off = key == "patience" and asked[key] is None
                if is_switched_off or (asked[key] or 0) > (reached or 0):
                    return None
        return outcome

    def _values(self, metric: str) -> dict[int, float]:
        """The metric's finite values by step, in the order of the steps."""
        values = {r["step"]: r.get(f"val/{metric}", r.get(metric)) for r in self.evaluations}
        if metric == self.progress["best_metric"]:  # these hold even if metrics.jsonl is gone
            values[self.progress["best_step"]] = self.progress["best_value"]
            if lost := self.history.lost_best:
                values[lost["step"]] = lost["value"]
        finite = {step: value for step, value in values.items() if isinstance(value, int | float)}
        return dict(sorted(finite.items()))

    def _choose_best(self, values: dict[int, float], direction: str) -> None:
        ranked = sorted(values, key=values.__getitem__, reverse=direction == "max")
        best = next((step for step in ranked if step in self.checkpoints), None)
        self.progress["best_step"] = best
        self.progress["best_value"] = None if best is None else values[best]
        self.history.lost_best = None
        if ranked and ranked[0] != best:
            self.history.lost_best = {"step": ranked[0], "value": values[ranked[0]]}

    def _step_of_record(self) -> int | None:
        lost = self.history.lost_best
        return lost["step"] if lost else self.progress["best_step"]


def read_newest(directory: Path) -> SavedRun | None:
    """The run at its newest checkpoint. If a live run prunes meanwhile, it is read again."""
    for _ in range(MOST_ATTEMPTS):
        checkpoints = checkpoints_by_step(directory)
        if not checkpoints:
            return None
        newest = checkpoints[max(checkpoints)]
        try:
            run = SavedRun(newest)
        except UsageError:
            if newest.exists():
                raise
            continue
        if not run.history.lost_best or checkpoints_by_step(directory) == checkpoints:
            return run
    raise _pruned_too_fast(directory)


def pick_checkpoint(path: Path) -> Path:
    """A run's best checkpoint, or else its latest; or the checkpoint that `path` is."""
    names_a_link = path.name in LINKS and path.parent.name == "checkpoints"
    directory = path.parent if names_a_link else path / "checkpoints"
    if _has_progress(directory) and (run := read_newest(directory)):
        best = None if names_a_link and path.name == "latest" else run.best_checkpoint
        if names_a_link and path.name == "best" and best is None:
            raise UsageError(f"{directory} holds no evaluated checkpoint, so none is best.")
        return (best or run.checkpoint).resolve()

    if not os.path.lexists(path):
        raise missing_path("the run", path)
    for candidate in (path / "checkpoints/best", path / "checkpoints/latest", path):
        if (resolve_checkpoint(candidate) / "meta.json").is_file():
            return resolve_checkpoint(candidate)
    raise UsageError(f"{path} is neither a checkpoint nor a run that has one.")


def _has_progress(directory: Path) -> bool:
    """Another script's `save_checkpoint` stores none, and then only the links know the best."""
    for checkpoint in checkpoints_by_step(directory).values():
        with contextlib.suppress(UsageError):
            return "progress" in read_meta(checkpoint)
    return True


def hold_checkpoint(path: Path) -> OpenCheckpoint:
    """`pick_checkpoint`, opened. If a live run prunes it first, the next one is taken."""
    for _ in range(MOST_ATTEMPTS):
        folder = pick_checkpoint(path)
        try:
            return OpenCheckpoint(folder)
        except UsageError:
            if folder.exists():
                raise
    raise _pruned_too_fast(path)


def _pruned_too_fast(path: Path) -> UsageError:
    return UsageError(f"{path} is pruned faster than it can be opened. Stop the run first.")


def find_weights(path: Path) -> Path:
    """The file that `path` is, or that of a folder, a checkpoint or a run's best checkpoint.

    A sharded checkpoint gives the name model.pt too, though it has no such file.
    """
    for file in (path, path / "model.pt", *(path / name for name in (*HUB_FILES, HUB_INDEX))):
        if file.is_file() and not resolve_checkpoint(file).is_dir():  # links can be text files
            return file
    return pick_checkpoint(path) / "model.pt"
