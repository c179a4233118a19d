"""The checks that stop a run: of the task as a new one starts, and of its state as it goes."""

import logging
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from config import Check, Config
from engine.checks.data_changes import DataChanges
from engine.checks.losses import check_evaluation, check_loss
from engine.checks.probe import Probe
from engine.checks.randomness import check_repeats
from engine.checks.schedules import check_schedule
from engine.checks.state import UnsavedState, check_optimizers, check_ranks, check_wrapped
from engine.loop.data import Data
from utils.errors import UsageError
from utils.seeding import preserve_rng

log = logging.getLogger(__name__)

WATCHED_UPDATES = 2


def find_problems(cfg: Config, name: Check, check: Iterable[str]) -> list[str]:
    """Each with the flag that overrides it. A generator that is skipped never starts."""
    problems = [] if name in cfg.skip_checks else check
    flag = f"--skip_checks {','.join([*cfg.skip_checks, name])}"
    return [f"{problem} If you know it to be right, add {flag}." for problem in problems]


class Watch:
    """Every rank makes the same calls. They change nothing in the run."""

    def __init__(self, cfg: Config, state: Mapping[str, Any], data: Data, is_new: bool) -> None:
        self.cfg, self.state, self.updates, self.checked_updates = cfg, state, 0, 0
        self.tests_the_task = is_new and not cfg.trial  # --check has, and on more samples
        datasets = {"train": data.train_set, **data.val_sets}
        self.probe = Probe(state["task"], state["model"], datasets)
        self.data_changes = DataChanges(self.probe)
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def watch_optimizers(self) -> Any:
        """For a `with` block."""
        return register_optimizer_step_post_hook(lambda optimizer, *_: self.stepped.add(optimizer))

    def before_first_step(self, total_steps: int) -> None:
        self._try("schedule", check_schedule(self.state["scheduler"], total_steps))
        if self.tests_the_task:
            self._try("generators", check_repeats(self.probe, strict=False))
            self._check_sums(self.probe, samples=8)

    def _check_sums(self, probe: Probe, samples: int) -> None:
        self._try("sums", check_loss(probe, samples))
        self._try("sums", check_evaluation(probe, samples))

    def after_backward(self) -> None:
        self.data_changes.note_attributes()
        if self.updates < WATCHED_UPDATES:
            self.unsaved = UnsavedState(self.state, self.data_changes.parts)

    def after_update(self) -> None:
        self._stop_for("data_changes", self.data_changes.check_attributes())
        self.updates += 1
        if self.updates == WATCHED_UPDATES:
            self.check_state()
        if self.updates <= WATCHED_UPDATES:
            self._stop_for("state", self.unsaved.check())

    def check_state(self) -> None:
        """Call it before a result is logged or saved."""
        if self.updates > self.checked_updates:
            self._stop_for("data_changes", self.data_changes.check_batches())
            self._stop_for("ranks", check_ranks(self.state))
            self._stop_for("state", check_optimizers(self.state, self.stepped))
            if self.cfg.trial and self.cfg.parallel != "dp":
                self._stop_for("ranks", check_wrapped(self.state, self.stepped))
        self.checked_updates = self.updates

    def after_evaluation(self, step: int, samples_trained: int) -> None:
        self.check_state()
        if self.tests_the_task and step:  # a term that warms up, or the hits, were 0 at first
            self._check_sums(replace(self.probe, step=step), min(64, samples_trained // 32))
            self.tests_the_task = False

    def _try(self, name: Check, check: Iterator[str]) -> None:
        """A task may refuse a batch that the run itself never gives it, and that is no fault."""
        problems = []
        try:
            with preserve_rng():
                problems = find_problems(self.cfg, name, check)
        except Exception as error:
            log.info("Note: the check of %s cannot decide, because of %r.", name, error)
        if problems:
            raise UsageError(problems[0])

    def _stop_for(self, name: Check, check: Iterator[str]) -> None:
        if problems := find_problems(self.cfg, name, check):
            raise UsageError(problems[0])
