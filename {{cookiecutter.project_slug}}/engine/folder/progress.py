"""Where a run stands, and which checkpoint it goes on from."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from engine.folder.history import History
from engine.folder.ownership import adopt_copies, check_output_dir, set_aside, update_links
from engine.folder.run_dir import lock_run_dir
from engine.folder.saved_run import SavedRun
from engine.loop.evaluation import split_and_metric
from utils.distributed import gather_objects
from utils.errors import UsageError
from utils.storage.checkpoint_files import Damaged, find_damage, list_checkpoints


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

    def __post_init__(self) -> None:
        # These are no fields, because meta.json's `progress` has a fixed set of keys.
        self.history = History()
        self.is_revised = False
        """Whether this start has changed what the checkpoint of this step says."""

    @classmethod
    def of(cls, run: SavedRun) -> Self:
        progress = cls(**run.progress)
        progress.history = run.history
        return progress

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
        if self.owes_evaluation:
            self.outcome = None
        elif self.step >= total_steps:
            self.outcome = "done"
        elif patience and self.evaluations_since_best >= patience:
            self.outcome = "stopped early"
        else:
            self.outcome = None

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

    def advice(self) -> str:
        """For a run that has nothing left to do."""
        if self.outcome == "done":
            return "To train further, raise --steps or --epochs."
        if self.outcome == "stopped early":
            return "To train further, raise --patience."
        return "To train further, raise --stop_at or leave it out."

    def check_data(self, fingerprints: Mapping[str, str]) -> None:
        """Refuse to go on with other data than the run has had so far."""
        for split, saved in self.data.items():
            if fingerprints.get(split) != saved:
                raise UsageError(
                    f"the {split} data has changed since this run began ({saved}, now "
                    f"{fingerprints.get(split)}). Go back to the original data, or start a new "
                    "run from these weights with --init_from and another --output_dir."
                )
        self.data = dict(fingerprints)


def _is_better(value: float, other: float, direction: str) -> bool:
    return value > other if direction == "max" else value < other


def find_checkpoint(
    run_dir: Path | str | None, tested: Container[Path] = ()
) -> tuple[Path | None, Progress]:
    """Lock the run, if there is one, and find its newest sound checkpoint. Call it on one rank.

    The checksums of the `tested` ones have just been found right.
    """
    if run_dir is None or not Path(run_dir).is_dir():
        return None, Progress()
    run_dir = Path(run_dir)
    check_output_dir(run_dir)
    lock_run_dir(run_dir)
    directory = run_dir / "checkpoints"
    adopt_copies(directory)
    newest = _find_newest_sound(directory, tested)
    if newest is None:
        return None, Progress()

    run = SavedRun(newest)
    while (best := run.best_checkpoint) and best != newest and (damage := _test(best, tested)):
        set_aside(best, "damaged", f"is damaged ({damage})")
        run = SavedRun(newest)
    update_links(newest, run.progress["best_step"])
    return newest, Progress.of(run)


def _find_newest_sound(directory: Path, tested: Container[Path]) -> Path | None:
    damaged: dict[Path, str] = {}
    for folder in reversed(list_checkpoints(directory)):
        if damage := _test(folder, tested) or _find_damage_in_meta(folder):
            damaged[folder] = damage
            continue
        for newer, damage in damaged.items():
            set_aside(newer, "damaged", f"is damaged ({damage})")
        return folder
    if damaged:
        found = "; ".join(f"{folder.name}: {damage}" for folder, damage in damaged.items())
        raise UsageError(
            f"every checkpoint in {directory} is damaged ({found}). Restore one, or train anew "
            f"with --config {directory.with_name('config.yaml')} and another --output_dir."
        )
    return None


def _test(folder: Path, tested: Container[Path]) -> str | None:
    return None if folder.resolve() in tested else find_damage(folder)


def _find_damage_in_meta(folder: Path) -> str | None:
    try:
        Progress.of(SavedRun(folder))
    except (Damaged, TypeError) as error:
        return f"meta.json: {error.__cause__ or error!r}"
    return None
