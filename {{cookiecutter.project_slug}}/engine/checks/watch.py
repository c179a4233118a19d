"""What a plain run warns of: the faults of `--check` that are cheap to see."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from engine.checks.mean_losses import MEAN_ADVICE, is_a_mean
from engine.checks.metrics import check_batch
from engine.checks.probe import Probe, stand_in
from engine.checks.randomness import check_samples
from engine.checks.snapshots import (
    GENERATOR,
    Snapshot,
    changed_paths,
    is_scratch,
    name_some,
    roots_of,
    take_snapshot,
)
from engine.checks.state import describe_unsaved_state, saved_buffers
from engine.process.tf32 import without_tf32
from tasks.base import JointTask, Task
from utils.distributed import gather_objects, get_rank
from utils.seeding import preserve_rng
from utils.sharding import reshard
from utils.wrappers import is_sharded, unwrap_model

log = logging.getLogger(__name__)

SAMPLES = 4


class Watch:
    """Every rank makes the same calls. They change nothing in the run."""

    evaluates_one_batch = False

    def __init__(self) -> None:
        self.pending = {"data", "loss", "state", "evaluation"}
        self.first_snapshots: tuple[Snapshot, Snapshot] | None = None

    def start(self, task: Task, state: Mapping[str, Any], train_set: Any) -> None:
        self.task, self.state, self.name = task, state, type(task).__name__
        if self._is_pending("data"):
            with _on_the_side():
                _warn(*check_samples(Probe(task, state["model"], {"train": train_set}), SAMPLES))

    def before_update(self) -> None:
        """Only the recorder of `--check` has something to do here."""

    def check_loss(self, loss: Tensor, count: float) -> None:
        if count > 1 and self._is_pending("loss") and is_a_mean(loss, count):
            _warn(f"{self.name}.loss() returns a mean, or has one as a term. {MEAN_ADVICE}")

    def check_loss_before_compiling(self, train_set: Any) -> None:
        """A compiled loss no longer shows its operations, so try a few samples now."""
        if isinstance(self.task, JointTask) or is_sharded(self.state["model"]):
            return  # of these, only the model is compiled
        probe = Probe(stand_in(self.task), self.state["model"], {"train": train_set})
        with _on_the_side():
            result = probe.call(probe.loss, "train", range(2))
            self.check_loss(result.value["loss"], result.count)

    def check_evaluation(
        self, model: nn.Module, val_sets: Mapping[str, Any], batch_size: int
    ) -> None:
        if batch_size > 1 and self._is_pending("evaluation"):
            model = unwrap_model(model)
            size = min(batch_size, SAMPLES)
            with _on_the_side(), without_tf32(), torch.compiler.set_stance("force_eager"):
                probe = Probe(stand_in(self.task), model, val_sets)
                problems: dict[str, str] = {}
                for split in val_sets:
                    problems |= check_batch(probe, split, range(size))
                _warn(*problems.values())
            reshard(model)

    def after_update(self) -> None:
        """It compares what the first two have left."""
        if "state" not in self.pending:
            return
        held = [unwrap_model(m) if isinstance(m, nn.Module) else m for m in self.state.values()]
        others = [item for item in held if item is not self.task]
        unsaved = take_snapshot(roots_of(self.task), skip=others)
        saved = take_snapshot({"state_dict()": self.task.state_dict()})
        if self.first_snapshots is None:
            self.first_snapshots = unsaved, saved
            return
        self.pending.remove("state")
        first_unsaved, first_saved = self.first_snapshots
        changed = [
            path
            for path, digest in first_unsaved.items()
            if unsaved.get(path) != digest
            and (digest.startswith(GENERATOR) or not is_scratch(path))
        ]
        if changed and saved == first_saved:  # or else state_dict() may well hold them
            _warn(describe_unsaved_state(self.name, changed, first_unsaved))
        self._compare_ranks(saved)

    def _compare_ranks(self, saved: Snapshot) -> None:
        extra = {name: item.state_dict() for name, item in self.task.extra_state().items()}
        buffers = {f"model.{name}": b for name, b in saved_buffers(self.state["model"]).items()}
        first, *others = gather_objects(saved | take_snapshot(extra | buffers))
        different = [path for other in others for path in changed_paths(first, other)]
        if different:
            _warn(
                f"{self.name}'s {name_some(different)} differs from process to process, and a "
                "checkpoint holds only one's. Change it alike on all: in after_update(), or in "
                "the joint_loss() of a JointTask."
            )

    def _is_pending(self, check: str) -> bool:
        """True only once."""
        was_pending = check in self.pending
        self.pending.discard(check)
        return was_pending


def _warn(*problems: str) -> None:
    for problem in problems if get_rank() == 0 else ():  # the other ranks would say the same
        log.warning("%s", problem)


@contextlib.contextmanager
def _on_the_side() -> Iterator[None]:
    """A task may refuse a batch that the run itself never gives it, and that is no fault."""
    with preserve_rng(), contextlib.suppress(Exception):
        yield
