"""What a resume or a branch changes: the best, what is left to do, settings, code and data."""

import logging
from pathlib import Path

from config import WITHOUT_EFFECT, Config
from engine.checks.changed_code import Reference
from engine.folder.history import CODE, with_nan
from engine.folder.progress import Progress
from engine.folder.saved_run import SavedRun
from engine.settings.saved import find_changed_settings
from tasks.settings import task_keys
from utils.distributed import run_on_rank
from utils.errors import UsageError
from utils.storage.checkpoint_files import read_meta

log = logging.getLogger(__name__)


def is_new_branch(cfg: Config, checkpoint: Path) -> bool:
    return checkpoint.parent != Path(cfg.output_dir or "", "checkpoints")


def revise_progress(
    cfg: Config, checkpoint: Path, progress: Progress, best: tuple[str, str], total_steps: int
) -> Progress:
    """By today's best metric, length and patience. `is_revised` says if the folder must follow."""

    def revise() -> Progress:
        run = SavedRun(checkpoint)
        run.follow(*best)
        revised = Progress.from_meta(run)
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
            has_changes = any(
                _has_effect(cfg, key) for key in find_changed_settings(cfg, run.settings)
            )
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


def note_changes(cfg: Config, checkpoint: Path, progress: Progress, reference: Reference) -> None:
    """Say and record what differs from the checkpoint, once that is loaded."""
    meta = read_meta(checkpoint)
    settings = find_changed_settings(cfg, meta["settings"])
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


def _has_effect(cfg: Config, key: str) -> bool:
    return key not in (*WITHOUT_EFFECT, *task_keys([*cfg.task.WITHOUT_EFFECT, *cfg.task.places()]))
