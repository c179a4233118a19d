"""When the loop saves a checkpoint, and what goes into it beside the state dicts."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from engine.folder.progress import Progress
from engine.folder.reporting import Reporter
from engine.loop.loading import Loaders
from engine.loop.nonfinite import BadGradient, Guard
from utils.checkpoint import Stateful, save_checkpoint
from utils.distributed import get_rank
from utils.fsdp.checkpoint import find_own_parts
from utils.storage.background import BackgroundWriter


@dataclass
class Saver:
    """Every rank makes the same calls. Leaving the `with` block waits for the last write."""

    directory: Path
    state: Mapping[str, Stateful]
    progress: Progress
    settings: Mapping[str, Any]
    reporter: Reporter
    loaders: Loaders
    every_steps: int
    every_minutes: float | None
    keep: int
    writer_rank: int
    in_background: bool
    keep_every: int | None
    guard: Guard
    measure_reference: Callable[[], Mapping[str, Any]]
    sharded: bool = False
    is_requested: bool = field(default=False, init=False)
    """Set it, alike on all ranks, to have the next `save_if_due` save."""

    def __post_init__(self) -> None:
        self._writer = BackgroundWriter()
        self._first_step = self.progress.step
        self._note_saved()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, BadGradient):
            with self._writer:
                self.save()
        else:
            self._writer.__exit__(kind, error, traceback)

    def is_overdue(self) -> bool:
        """By this rank's clock. The ranks must agree on it before they act."""
        minutes = (time.monotonic() - self._saved_at) / 60
        return self.every_minutes is not None and minutes > self.every_minutes

    def save_if_due(self) -> None:
        step = self.progress.step
        if self.in_background and step > self._first_step:
            if self.sharded:
                self._writer.reserve_for(lambda: find_own_parts(self.state))
            elif get_rank() == self.writer_rank:
                self._writer.reserve(self.state)
        is_scheduled = step % self.every_steps == 0 or step in self._milestones()
        is_best = step == self.progress.best_step
        # A stop saved this step before its evaluation, which may have been made since.
        is_incomplete = step == self._saved_step
        if is_scheduled or is_best or is_incomplete or self.is_requested:
            self.save()
        self._writer.check()

    def save(self) -> None:
        """Does nothing if the last checkpoint is up to date."""
        self.guard.settle()
        progress = self.progress
        is_saved = (progress.step, progress.finished_step) == (
            self._saved_step,
            self._finished_step,
        )
        if is_saved and not progress.is_revised:
            return
        if progress.step < progress.history.first_comparable_step:
            return  # other code has made these weights, and their checkpoint must go on saying so
        self.reporter.flush()  # so that no checkpoint is ever ahead of the curves
        progress.count_skipped(self.loaders.skipped)
        if progress.step in self._milestones():  # it stays one, whatever a later start is told
            progress.history.keep(progress.step)
        meta = {
            "progress": asdict(progress),
            "settings": self.settings,
            "history": asdict(progress.history),
            "reference": self.measure_reference(),
        }
        save_checkpoint(
            self.directory,
            progress.step,
            self.state,
            meta,
            best_step=progress.best_step,
            keep=self.keep,
            spared={*progress.history.kept_steps, *self._milestones()},
            writer_rank=self.writer_rank,
            background=self._writer if self.in_background else None,
            sharded=self.sharded,
        )
        progress.is_revised = False
        self._note_saved()

    def _milestones(self) -> range:
        if self.keep_every is None:
            return range(0)
        return range(self.keep_every, self.progress.step + 1, self.keep_every)

    def _note_saved(self) -> None:
        self._saved_step = self.progress.step
        self._finished_step = self.progress.finished_step
        self._saved_at = time.monotonic()
        self.is_requested = False
