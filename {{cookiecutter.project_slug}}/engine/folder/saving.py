"""When the loop saves a checkpoint, and what goes into it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from config import Config
from engine.checks.changed_code import Reference
from engine.folder.progress import Progress
from engine.folder.reporting import Reporter
from engine.loop.data import Data
from engine.loop.nonfinite import BadGradient, Guard
from engine.process.layout import saves_shards
from engine.settings.saved import settings_to_save
from tasks.base import Task
from utils.checkpoint import save_checkpoint
from utils.distributed import get_rank, run_on_rank
from utils.errors import UsageError
from utils.metrics import WeightedAvgStats
from utils.storage.background import BackgroundWriter


def complete_state(cfg: Config, task: Task, state: dict[str, Any]) -> None:
    """Add the task, its `extra_state`, and the losses since the last log line."""
    state |= {"task": task, "losses": WeightedAvgStats()}
    if cfg.bitwise:
        from engine.options.bitwise import OrderedAvgStats

        state["losses"] = OrderedAvgStats()
    for name, item in task.extra_state().items():
        if name in state or name == "ema":
            raise UsageError(f"extra_state() has the name {name!r}, which is taken. Use another.")
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise UsageError(
                f"{name!r} in extra_state() is a {type(item).__name__}, which has no state_dict() "
                "and load_state_dict(). Make it a buffer of a module, or return it from the task's "
                "own state_dict()."
            )
        state[name] = item


@dataclass
class Saver:
    """Every rank makes the same calls. Leaving the `with` block waits for the last write."""

    cfg: Config
    parallel: str
    state: dict[str, Any]
    progress: Progress
    data: Data
    guard: Guard
    reporter: Reporter
    reference: Reference

    def __post_init__(self) -> None:
        cfg, size = self.cfg, _count_checkpoint_bytes(self.state)
        self.sharded = run_on_rank(cfg.logger_rank, lambda: saves_shards(cfg, self.parallel, size))
        if self.sharded:
            from utils.fsdp.shard_files import check_index_can_be_read

            check_index_can_be_read()
        self.every_steps = cfg.save_every or min(self.data.eval_every, 1000)
        self.settings = settings_to_save(cfg)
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

    def after_update(self) -> None:
        """Raise the error of a write that has failed."""
        self._writer.check()
        if not self.cfg.background_save or self.progress.step != self._first_step + 1:
            return
        large = {k: v for k, v in self.state.items() if isinstance(v, nn.Module | Optimizer)}
        if self.sharded:
            from utils.fsdp.checkpoint import split_state

            self._writer.reserve(split_state(large)[1])
        elif get_rank() == self.cfg.logger_rank:
            self._writer.reserve([item.state_dict() for item in large.values()])

    def is_overdue(self) -> bool:
        """By this rank's clock. Once the ranks have agreed on it, they set `is_requested`."""
        minutes = (time.monotonic() - self._saved_at) / 60
        return self.cfg.save_minutes is not None and minutes > self.cfg.save_minutes

    def is_due(self) -> bool:
        step = self.progress.step
        is_scheduled = step % self.every_steps == 0 or step in self._milestones()
        # A stop saved this step before its evaluation, which may have been made since.
        is_incomplete = step == self._saved_steps[0]
        return is_scheduled or step == self.progress.best_step or is_incomplete or self.is_requested

    def save(self, check: Callable[[], None] = lambda: None) -> None:
        """Does nothing if the last checkpoint is up to date. `check` may refuse the state."""
        self.guard.settle()
        cfg, progress = self.cfg, self.progress
        if (progress.step, progress.finished_step) == self._saved_steps and not progress.is_revised:
            return
        if progress.step < progress.history.first_comparable_step:
            return  # other code has made these weights, and their checkpoint must go on saying so
        check()
        self.reporter.flush(progress.step)  # so that no checkpoint is ever ahead of the curves
        progress.count_skipped(self.data.loaders.skipped)
        if progress.step in self._milestones():  # it stays one, whatever a later start is told
            progress.history.keep(progress.step)
        reference = {} if cfg.trial else self.reference.measure()
        save_checkpoint(
            Path(cfg.output_dir or "", "checkpoints"),
            progress.step,
            self.state,
            {**progress.to_meta(), "settings": self.settings, "reference": reference},
            best_step=progress.best_step,
            keep=cfg.keep_checkpoints,
            spared={*progress.history.kept_steps, *self._milestones()},
            writer_rank=cfg.logger_rank,
            background=self._writer if cfg.background_save else None,
            sharded=self.sharded,
        )
        progress.is_revised = False
        self._note_saved()

    def _milestones(self) -> range:
        every = self.cfg.keep_every
        return range(every, self.progress.step + 1, every) if every else range(0)

    def _note_saved(self) -> None:
        self._saved_steps = self.progress.step, self.progress.finished_step
        self._saved_at = time.monotonic()
        self.is_requested = False


def _count_checkpoint_bytes(state: dict[str, Any]) -> int:
    """Before the first update, so the optimizer is taken to keep as much as AdamW does."""
    modules = [item for item in state.values() if isinstance(item, nn.Module)]
    values = (value for module in modules for value in module.state_dict(keep_vars=True).values())
    saved = {value for value in values if isinstance(value, Tensor) and not value.is_sparse}
    trained = [parameter for parameter in state["model"].parameters() if parameter.requires_grad]
    return sum(tensor.nbytes for tensor in [*saved, *trained, *trained])
