"""Where a run stands: its step, its place in the data, and its best result."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from engine.folder.history import History
from engine.folder.saved_run import SavedRun
from engine.loop.evaluation import split_and_metric
from tasks.base import Task
from utils.distributed import gather_objects
from utils.errors import UsageError

# A part of the checkpoint format, whatever fields Progress gains.
KEYS_IN_META = (
    *("step", "position", "pending_row", "best_metric", "best_value", "best_step"),
    *("data", "skipped", "evaluations_since_best", "outcome"),
)


@dataclass
class Progress:
    """All that a resume needs beside the state dicts. It is saved in meta.json."""

    step: int = 0
    """Updates made."""
    position: int = 0
    """Samples taken from the stream."""
    pending_row: dict[str, float] | None = None
    """While an evaluation is owed: this step's training metrics, which are logged with it."""
    best_metric: str | None = None
    best_value: float | None = None
    best_step: int | None = None
    data: dict[str, str] = field(default_factory=dict)
    """A fingerprint for each split."""
    skipped: list[int] = field(default_factory=list)
    """The unreadable training samples met so far."""
    evaluations_since_best: int = 0
    outcome: str | None = None
    """`done` or `stopped early`, once the run has ended."""
    history: History = field(default_factory=History)
    is_revised: bool = False
    """Whether this start has changed what the checkpoint of this step says."""

    @classmethod
    def from_meta(cls, run: SavedRun) -> Self:
        stored = {key: run.progress[key] for key in KEYS_IN_META if key in run.progress}
        return cls(**stored, history=run.history)

    def to_meta(self) -> dict[str, Any]:
        stored = {key: getattr(self, key) for key in KEYS_IN_META}
        return {"progress": stored, "history": asdict(self.history)}

    @property
    def owes_evaluation(self) -> bool:
        return self.pending_row is not None

    @property
    def finished_step(self) -> int:
        """The last step of which nothing is left to do."""
        return self.step - 1 if self.owes_evaluation else self.step

    def request_evaluation(self, train_metrics: Mapping[str, float] | None = None) -> None:
        self.pending_row = dict(train_metrics or {})

    def finish_evaluation(self) -> dict[str, float]:
        """Gives back the training metrics that waited for it."""
        train_metrics = self.pending_row or {}
        self.pending_row = None
        return train_metrics

    def record(self, metric: str, value: float, direction: str) -> None:
        """Note this step's result. Values of another metric than before are not compared."""
        if self.step < self.history.first_own_step:
            return
        self.evaluations_since_best += 1
        if not math.isfinite(value):
            return
        if metric != self.best_metric:
            self.forget_best()
        if self.best_value is None or _is_better(value, self.best_value, direction):
            self.best_metric = metric
            self.best_value = value
            self.best_step = self.step
            # Patience and plateaus go by all evaluations, whichever checkpoints were deleted.
            lost = self.history.lost_best
            if lost is None or _is_better(value, lost["value"], direction):
                self.evaluations_since_best = 0
                self.history.lost_best = None
        self.history.direction = direction

    def forget_best(self) -> None:
        """Its checkpoint is never pruned."""
        self.history.keep(self.best_step)
        self.history.lost_best = None
        self.best_metric = self.best_value = self.best_step = None
        self.evaluations_since_best = 0

    def judge(self, total_steps: int, patience: int | None) -> None:
        """Set the outcome by today's settings, which may let a finished run go on."""
        self.outcome = None
        if self.owes_evaluation:
            return
        if self.step >= total_steps:
            self.outcome = "done"
        elif patience and self.evaluations_since_best >= patience:
            self.outcome = "stopped early"

    def count_skipped(self, on_this_rank: set[int]) -> dict[str, float]:
        """Add all ranks' unreadable samples, and count all that was skipped. All ranks call it."""
        on_all_ranks = gather_objects(on_this_rank)
        self.skipped = sorted(set(self.skipped).union(*on_all_ranks))
        counts = {"skipped": len(self.skipped), "skipped_updates": self.history.skipped_updates}
        return {key: count for key, count in counts.items() if count}

    def describe_best(self) -> str:
        if self.best_metric is None:
            return "no evaluation gave a finite result"
        split, metric = split_and_metric(self.best_metric, self.data)
        best = f"no checkpoint has a {split}/{metric}"
        if self.best_value is not None:
            best = f"best {split}/{metric} {self.best_value:.4f} at step {self.best_step}"
        if lost := self.history.lost_best:
            best += f" (step {lost['step']} had {lost['value']:.4f}, but its checkpoint is gone)"
        return best

    def check_data(self, task: Task, datasets: Mapping[str, Any]) -> None:
        """Refuse to go on with other data than the run has had so far."""
        fingerprints = {split: task.fingerprint(dataset) for split, dataset in datasets.items()}
        for split, saved in self.data.items():
            if fingerprints.get(split) != saved:
                raise UsageError(
                    f"the {split} data has changed since this run began ({saved}, now "
                    f"{fingerprints.get(split)}). Go back to the original data, or start a new "
                    "run from these weights with --init_from and another --output_dir."
                )
        self.data = fingerprints
        self.history.data_before_folds = task.fingerprint_before_folds()


def _is_better(value: float, other: float, direction: str) -> bool:
    return value > other if direction == "max" else value < other
