"""The checks that stop a run: of the task as a new one starts, and of its state as it goes."""

import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from config import Check, Config
from engine.checks.data_changes import DataChanges
from engine.checks.losses import check_evaluation, check_loss
from engine.checks.probe import Probe
from engine.checks.randomness import blame_generators, check_passes, check_samples
from engine.checks.schedules import check_schedule
from engine.checks.snapshots import Snapshot, changed_paths, is_scratch, roots_of, take_snapshot
from engine.checks.state import check_optimizers, check_ranks, describe_unsaved_state
from engine.loop.data import Data
from utils.distributed import get_rank
from utils.errors import UsageError
from utils.seeding import preserve_rng
from utils.wrappers import unwrap_model

log = logging.getLogger(__name__)

SAMPLES = 4
WATCHED_UPDATES = 2


def find_problems(cfg: Config, name: Check, check: Callable[[], Iterable[str]]) -> list[str]:
    """Each with the flag that overrides it."""
    problems = [] if name in cfg.skip_checks else check()
    flag = f"--skip_checks {','.join([*cfg.skip_checks, name])}"
    return [f"{problem} If you know it to be right, add {flag}." for problem in problems]


class Watch:
    """Every rank makes the same calls. They change nothing in the run."""

    evaluates_one_batch = False

    def start(self, cfg: Config, state: Mapping[str, Any], data: Data) -> None:
        self.cfg, self.state, self.task, self.updates = cfg, state, state["task"], 0
        self.name, self.data = type(self.task).__name__, data
        self.probe = Probe(self.task, state["model"], {"train": data.train_set, **data.val_sets})
        self.data_changes = DataChanges(self.probe)
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.after_last_update: tuple[Snapshot, Snapshot] | None = None
        self.is_before_first_evaluation = False

    def watch_optimizers(self) -> Any:
        """For a `with` block."""
        return register_optimizer_step_post_hook(lambda optimizer, *_: self.stepped.add(optimizer))

    def check_new_run(self, total_steps: int) -> None:
        probe = self.probe
        with preserve_rng():
            self._try("generators", lambda: check_samples(probe, SAMPLES, strict=False))
        self._try("generators", lambda: check_passes(probe, strict=False))
        self._try("sums", lambda: check_loss(probe, seconds=0))
        self._try("sums", lambda: check_evaluation(probe, seconds=0))
        self.check_schedule(total_steps)
        self.is_before_first_evaluation = True

    def check_schedule(self, total_steps: int) -> None:
        if hasattr(scheduler := self.state["scheduler"], "follows_metric"):
            with preserve_rng():
                self._try("schedule", lambda: check_schedule(scheduler, total_steps))

    def before_update(self) -> None:
        """Only the recorder of `--check` has something to do here."""

    def after_backward(self) -> None:
        self.data_changes.note_attributes()
        if self.updates < WATCHED_UPDATES:
            self.snapshots = self._take_snapshots()

    def after_update(self) -> None:
        self._stop_for("data_changes", self.data_changes.check_attributes)
        self.updates += 1
        if self.updates == WATCHED_UPDATES:
            self.check_state()
        if self.updates <= WATCHED_UPDATES:
            self._stop_for("state", self._check_attributes)

    def check_state(self) -> None:
        """Call it before a result is logged or saved."""
        self._stop_for("data_changes", self.data_changes.check_batches)
        self._stop_for("ranks", lambda: check_ranks(self.state))
        self._stop_for("state", lambda: check_optimizers(self.state, self.stepped))

    def after_evaluation(self, model: nn.Module) -> None:
        """Once more, as an untrained model may have had no hit to take the mean of."""
        self.check_state()
        if self.is_before_first_evaluation:
            probe = Probe(self.task, unwrap_model(model), self.probe.datasets)
            self._try("sums", lambda: check_evaluation(probe, seconds=0))
        self.is_before_first_evaluation = False

    def _take_snapshots(self) -> tuple[Snapshot, Snapshot]:
        """Of what the task holds and no checkpoint does, and of its state_dict()."""
        held = [unwrap_model(m) if isinstance(m, nn.Module) else m for m in self.state.values()]
        held += [part for m in held if isinstance(m, nn.Module) for part in m.modules()]
        others = [item for item in held if item is not self.task]
        unsaved = take_snapshot(roots_of(self.task), skip=others)
        return unsaved, take_snapshot({"state_dict()": self.task.state_dict()})

    def _check_attributes(self) -> Iterable[str]:
        """What changes after the backward passes is for later steps. What they write may not be."""
        (before, saved_before), (unsaved, saved) = self.snapshots, self._take_snapshots()
        earlier, saved_earlier = self.after_last_update or self.snapshots
        self.after_last_update = unsaved, saved
        in_passes, later = (
            [path for path in changed_paths(*pair) if not is_scratch(path)]
            for pair in [(earlier, before), (before, unsaved)]
        )
        if not saved == saved_before == saved_earlier:  # then state_dict() may well hold them
            return
        if later or blame_generators(self.name, in_passes, unsaved):
            yield describe_unsaved_state(self.name, later or in_passes, unsaved)
        elif in_passes and get_rank() == 0:
            log.warning("%s", describe_unsaved_state(self.name, in_passes, unsaved))

    def _try(self, name: Check, check: Callable[[], Iterable[str]]) -> None:
        """A task may refuse a batch that the run itself never gives it, and that is no fault."""
        try:
            problems = find_problems(self.cfg, name, check)
        except Exception as error:
            log.info("Note: the check of %s cannot decide, because of %r.", name, error)
        else:
            _stop(problems)

    def _stop_for(self, name: Check, check: Callable[[], Iterable[str]]) -> None:
        _stop(find_problems(self.cfg, name, check))


def _stop(problems: list[str]) -> None:
    if problems:
        raise UsageError(problems[0])
