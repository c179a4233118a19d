"""Go on from a checkpoint: which one, what is left to do, and what has changed since."""

import contextlib
import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from config import WITHOUT_EFFECT, Config
from engine.checks.changed_code import Reference
from engine.folder.history import CODE, with_nan
from engine.folder.progress import Progress, find_checkpoint
from engine.folder.run_dir import flatten
from engine.folder.saved_run import SavedRun, pick_checkpoint
from engine.settings.load import settings_to_save
from tasks.base import Task
from tasks.settings import task_keys
from utils.distributed import run_on_all_ranks, run_on_rank
from utils.errors import UsageError
from utils.fsdp.checkpoint import check_together
from utils.settings import show
from utils.storage.checkpoint_files import LINKS, OpenCheckpoint, read_meta

log = logging.getLogger("train")


def find_start(cfg: Config) -> tuple[Path | None, Progress]:
    """The run's own newest checkpoint, or else the one that it branches from."""
    tested = _test_shards_together(cfg)

    def find() -> tuple[Path | None, Progress]:
        checkpoint, progress = find_checkpoint(cfg.output_dir, tested)
        if checkpoint or not cfg.branch_from:
            return checkpoint, progress
        checkpoint = pick_checkpoint(Path(cfg.branch_from))
        if checkpoint not in tested:
            OpenCheckpoint(checkpoint).check()
        return checkpoint, Progress.of(SavedRun(checkpoint))

    checkpoint, progress = run_on_rank(cfg.logger_rank, find)
    began_with = cfg.saved.get("init_from", cfg.init_from)
    if checkpoint and cfg.init_from != began_with:
        log.warning("--init_from is ignored, as the run has a checkpoint of its own.")
        cfg.init_from = str(began_with) if began_with else None
    return checkpoint, progress


def _test_shards_together(cfg: Config) -> set[Path]:
    """The sound ones among the sharded checkpoints that this start is likely to need.

    One rank would read for minutes. It still has the last word on those that fail here.
    """

    def guess() -> set[Path]:
        paths = [Path(cfg.output_dir or "", "checkpoints", link) for link in LINKS]
        if cfg.branch_from and not paths[0].exists():
            paths = [Path(cfg.branch_from)]
        found = set()
        for path in paths:
            with contextlib.suppress(UsageError):
                if "shards" in read_meta(checkpoint := pick_checkpoint(path)):
                    found.add(checkpoint)
        return found

    sound = set()
    for checkpoint in sorted(run_on_rank(cfg.logger_rank, guess)):
        with contextlib.suppress(UsageError):
            run_on_all_ranks(partial(read_meta, checkpoint))  # so that all go on, or none
            check_together(OpenCheckpoint(checkpoint))
            sound.add(checkpoint)
    return sound


def is_new_branch(cfg: Config, checkpoint: Path) -> bool:
    return checkpoint.parent != Path(cfg.output_dir or "", "checkpoints")


def revise_progress(
    cfg: Config, checkpoint: Path, progress: Progress, best: tuple[str, str], total_steps: int
) -> Progress:
    """By today's best metric, length and patience. `is_revised` says if the folder must follow."""

    def revise() -> Progress:
        run = SavedRun(checkpoint)
        run.follow(*best)
        revised = Progress.of(run)
        revised.data = progress.data
        revised.history.data_before_folds = progress.history.data_before_folds
        was_evaluated = revised.outcome or any(row["step"] == run.step for row in run.evaluations)
        if run.step >= total_steps and not was_evaluated and not revised.owes_evaluation:
            revised.request_evaluation(_training_metrics(run))  # a shortened run ends with one too
        revised.judge(total_steps, cfg.patience)

        has_new_best = any(
            run.progress[key] != run.meta["progress"][key] for key in ("best_metric", "best_step")
        )
        has_new_outcome = revised.outcome not in (None, run.outcome())
        was_rolled_back = any(row["step"] > run.step for row in run.rows)
        revised.is_revised = has_new_best or has_new_outcome or was_rolled_back
        if is_new_branch(cfg, checkpoint):
            has_changes = any(_has_effect(cfg, key) for key in _changed_settings(cfg, run.meta))
            if run.step >= total_steps and has_changes:
                raise UsageError(
                    f"the branch begins at step {run.step}, and has nothing left to train. Raise "
                    "--steps or --epochs, which count from the parent's first step."
                )
            revised.history.parent = {"checkpoint": str(checkpoint), "step": run.step}
            revised.is_revised = True
        return revised

    revised = run_on_rank(cfg.logger_rank, revise)
    if revised.history.lost_best:
        log.warning("So far: %s.", revised.describe_best())
    return revised


def _training_metrics(run: SavedRun) -> dict[str, float]:
    row = next((with_nan(row) for row in run.rows if row["step"] == run.step), {})
    return {key.removeprefix("train/"): row[key] for key in row if key.startswith("train/")}


def create_reference(
    cfg: Config, task: Task, model: nn.Module, train_set: Any, val_sets: Mapping[str, Any]
) -> Reference:
    datasets = {"train": train_set, "val": next(iter(val_sets.values()))}
    batch_size = min(cfg.micro_batch_size, cfg.eval_batch_size or cfg.micro_batch_size)
    return Reference(task, model, {} if cfg.overfit else datasets, batch_size)


def note_changes(cfg: Config, checkpoint: Path, progress: Progress, reference: Reference) -> None:
    """Say and record what differs from the checkpoint, once that is loaded."""
    meta = read_meta(checkpoint)
    settings = _changed_settings(cfg, meta)
    for key, (old, new) in settings.items():
        log.warning("Changed setting %s: %s -> %s", key, old, new)
        if _has_effect(cfg, key):
            progress.history.note_change(progress.step, key, old, new)

    changes = reference.find_changes(meta.get("reference", {}))
    changes = run_on_rank(cfg.logger_rank, lambda: changes)  # all ranks must decide alike
    if not changes:
        return

    what = f"since {checkpoint} was saved, {' and '.join(changes.values())}."
    of_the_task = [key for key in settings if key.startswith("task.") and _has_effect(cfg, key)]
    if of_the_task:
        log.warning("With the new %s, %s", ", ".join(of_the_task), " and ".join(changes.values()))
    elif changes.keys() == {"train"}:
        log.warning("The training data or its augmentation has changed: %s", what)
        progress.history.note_change(progress.step, "training data", "as it began", "changed")
    elif cfg.accept_changes:
        log.warning("The best is chosen afresh, because %s", what)
        progress.forget_best()
        progress.history.note_change(progress.step, CODE, "as it began", "changed")
    else:
        raise UsageError(
            f"{what} Undo the change to the code or the data, or go on with --accept_changes."
        )


def _changed_settings(cfg: Config, meta: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The old and the new value of each. A setting that was added since has had its default."""
    before = json.loads(json.dumps(cfg.saved, default=str)) | flatten(meta["settings"])
    return {
        key: (show(before[key]), show(value))
        for key, value in flatten(settings_to_save(cfg)).items()
        if before.get(key, value) != value and key != "branch_from"
    }


def _has_effect(cfg: Config, key: str) -> bool:
    return key not in (*WITHOUT_EFFECT, *task_keys([*cfg.task.WITHOUT_EFFECT, *cfg.task.places()]))
