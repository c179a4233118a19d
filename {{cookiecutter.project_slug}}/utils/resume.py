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
    """This step's training metrics, while the evaluation that shares their row is unfinished."""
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
    def finished_step(self) -> int:
        """The last step of which nothing is left to do."""
        return self.step if self.pending_row is None else self.step - 1

    def record(self, metric: str, value: float, direction: str) -> None:
        """Note this step's result. Values of another metric than before are not compared."""
        self.evaluations_since_best += 1
        if not math.isfinite(value):
            return
        best = self.best_value if metric == self.best_metric else None
        if best is None or (value > best if direction == "max" else value < best):
            self.best_metric, self.best_value, self.best_step = metric, value, self.step
            self.evaluations_since_best = 0

    def judge(self, total_steps: int, patience: int | None) -> None:
        """Set the outcome by today's settings, which may let a finished run go on."""
        self.outcome = None
        if self.finished_step >= total_steps:
            self.outcome = "done"
        elif patience and self.evaluations_since_best >= patience:
            self.outcome = "stopped early"

    def count_skipped(self, on_this_rank: set[int]) -> dict[str, float]:
        """Take in what all ranks have met, and give the row's entry. Every rank must ask."""
        self.skipped = sorted(set(self.skipped).union(*gather_objects(on_this_rank)))
        return {"skipped": len(self.skipped)} if self.skipped else {}

    def describe_best(self) -> str:
        if self.best_value is None:
            return "no evaluation gave a finite result"
        return f"best val/{self.best_metric} {self.best_value:.4f} at step {self.best_step}"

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


def find_checkpoint(run_dir: Path | None) -> tuple[Path | None, Progress]:
    """Lock the run, if there is one, and find its newest sound checkpoint. Call it on one rank."""
    if run_dir is None or not run_dir.is_dir():
        return None, Progress()
    lock_run_dir(run_dir)
    directory = run_dir / "checkpoints"
    for replaced in directory.glob("step_*.replaced"):  # left by a crash between two renames
        if not replaced.with_suffix("").exists():
            replaced.rename(replaced.with_suffix(""))

    damaged: dict[Path, str] = {}
    for folder in reversed(list_checkpoints(directory)):
        if damage := _find_damage(folder):
            damaged[folder] = damage
            continue
        for bad, damage in damaged.items():
            aside = bad.replace(tempfile.mkdtemp(prefix=f"{bad.name}.damaged-", dir=directory))
            log.warning("%s is damaged (%s); moved it to %s.", bad, damage, aside.name)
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


def _find_damage(folder: Path) -> str | None:
    name = "meta.json"
    try:
        Progress(**read_meta(folder)["progress"])
        for name in ("model.pt", "trainer.pt"):
            # torch.save writes checksums, but torch.load does not test them.
            with zipfile.ZipFile(folder / name) as archive:
                if archive.testzip() is not None:
                    return f"{name}: wrong checksum"
    except (UsageError, PermissionError) as error:  # sound, but not ours to read
        raise UsageError(str(error)) from error
    except Exception as error:  # a broken archive can raise nearly anything
        return f"{name}: {error}"
    return None
