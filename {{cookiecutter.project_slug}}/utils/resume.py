"""Where a run stands, and which checkpoint it goes on from."""

import logging
import math
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from utils.checkpoint import list_checkpoints, read_meta, update_links
from utils.distributed import gather_objects
from utils.errors import UsageError
from utils.evaluation import split_and_metric
from utils.runs import lock_run_dir

log = logging.getLogger(__name__)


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
        if self.best_value is None or metric != self.best_metric:
            is_best = True
        elif direction == "max":
            is_best = value > self.best_value
        else:
            is_best = value < self.best_value
        if is_best:
            self.best_metric = metric
            self.best_value = value
            self.best_step = self.step
            self.evaluations_since_best = 0

    def judge(self, total_steps: int, patience: int | None) -> None:
        """Set the outcome by today's settings, which may let a finished run go on."""
        self.outcome = None
        if self.finished_step >= total_steps:
            self.outcome = "done"
        elif patience and self.evaluations_since_best >= patience:
            self.outcome = "stopped early"

    def count_skipped(self, on_this_rank: set[int]) -> dict[str, float]:
        """Add the unreadable samples of all ranks, and give their count. Call it on every rank."""
        on_all_ranks = gather_objects(on_this_rank)
        self.skipped = sorted(set(self.skipped).union(*on_all_ranks))
        return {"skipped": len(self.skipped)} if self.skipped else {}

    def describe_best(self) -> str:
        if self.best_metric is None:
            return "no evaluation gave a finite result"
        split, metric = split_and_metric(self.best_metric, self.data)
        return f"best {split}/{metric} {self.best_value:.4f} at step {self.best_step}"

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
                    f"{fingerprints.get(split)}). Point --task.data at the original, or start a "
                    "new run from these weights with --init_from and another --output_dir."
                )
        self.data = dict(fingerprints)


def find_checkpoint(run_dir: Path | str | None) -> tuple[Path | None, Progress]:
    """Lock the run, if there is one, and find its newest sound checkpoint. Call it on one rank."""
    if run_dir is None or not Path(run_dir).is_dir():
        return None, Progress()
    run_dir = Path(run_dir)
    lock_run_dir(run_dir)
    directory = run_dir / "checkpoints"
    for replaced in directory.glob("step_*.replaced"):  # left by a crash between two renames
        if not replaced.with_suffix("").exists():
            replaced.rename(replaced.with_suffix(""))

    damaged: dict[Path, str] = {}
    for folder in reversed(list_checkpoints(directory)):
        damage = _find_damage(folder)
        if damage:
            damaged[folder] = damage
            continue
        _set_aside(damaged)
        progress = Progress(**read_meta(folder)["progress"])
        update_links(folder, progress.best_step)
        return folder, progress
    if damaged:
        found = "; ".join(f"{folder.name}: {damage}" for folder, damage in damaged.items())
        raise UsageError(
            f"every checkpoint in {directory} is damaged ({found}). Restore one, or move that "
            "folder away to train from the start."
        )
    return None, Progress()


def _set_aside(damaged: Mapping[Path, str]) -> None:
    for folder, damage in damaged.items():
        new_name = tempfile.mkdtemp(prefix=f"{folder.name}.damaged-", dir=folder.parent)
        folder.replace(new_name)
        log.warning("%s is damaged (%s); moved it to %s.", folder, damage, Path(new_name).name)


def _find_damage(folder: Path) -> str | None:
    name = "meta.json"
    try:
        Progress(**read_meta(folder)["progress"])
        for name in ("model.pt", "trainer.pt"):
            # torch.save writes checksums, but torch.load does not test them.
            with zipfile.ZipFile(folder / name) as archive:
                if archive.testzip() is not None:
                    return f"{name}: wrong checksum"
    except (UsageError, PermissionError) as error:  # intact, but too new or not readable
        raise UsageError(str(error)) from error
    except Exception as error:  # a broken archive can raise nearly anything
        return f"{name}: {error}"
    return None
