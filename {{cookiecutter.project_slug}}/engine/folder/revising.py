"""What a resume or a branch changes: the best, what is left to do, settings, code and data."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from config import BESIDE_THE_UPDATES, WITHOUT_EFFECT, Config
from engine.checks.changed_code import Reference
from engine.checks.samples import find_other_samples, has_drawn_since, look_at_samples
from engine.folder.history import CODE, History, with_nan
from engine.folder.progress import Progress
from engine.folder.saved_run import SavedRun
from engine.settings.parsing import show
from engine.settings.saved import find_changed_settings
from tasks.base import Task
from tasks.settings import task_keys
from utils.distributed import run_on_rank
from utils.errors import UsageError, flag
from utils.storage.checkpoint_files import read_meta

log = logging.getLogger(__name__)

UNDO_OR_ACCEPT = "Undo the change to the code or the data, or go on with --accept_changes."


def is_new_branch(cfg: Config, checkpoint: Path) -> bool:
    return checkpoint.parent != Path(cfg.output_dir or "", "checkpoints")


def check_samples(cfg: Config, task: Task, datasets: Mapping[str, Any], history: History) -> None:
    """A new run notes them, and a later start refuses others. Call it once the data is built."""
    if cfg.task.is_new_run:
        history.samples_follow_the_seed = has_drawn_since(cfg.seed)
    elif not history.samples:
        return
    today = run_on_rank(cfg.logger_rank, lambda: look_at_samples(task, datasets))
    changed = [key for key in find_changed_settings(cfg, {}) if key.startswith("task.")]
    is_meant = cfg.accept_changes or any(_has_effect(cfg, key) for key in changed)
    if (split := find_other_samples(history.samples, today)) and not is_meant:
        what = f"the {split} data has changed since this run began: it has other samples."
        raise UsageError(f"{what} {UNDO_OR_ACCEPT}")
    if split or cfg.task.is_new_run:
        history.samples = today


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
        revised.history.samples = progress.history.samples
        was_evaluated = revised.outcome or any(row["step"] == run.step for row in run.evaluations)
        if run.step >= total_steps and not was_evaluated and not revised.owes_evaluation:
            revised.request_evaluation(_training_metrics(run))  # a shortened run ends with one too
        revised.judge(total_steps, cfg.patience)

        is_branching = is_new_branch(cfg, checkpoint)
        if revised.outcome and not is_branching:
            _check_nothing_is_changed(cfg, run)
        elif run.progress.get("outcome") and not is_branching:
            revised.history.keep(run.step)  # their results have been reported
            revised.history.keep(revised.best_step)

        stored = run.meta["progress"]
        has_new_best = any(run.progress[key] != stored[key] for key in ("best_metric", "best_step"))
        has_new_outcome = revised.outcome not in (None, run.outcome())
        was_rolled_back = run.last_logged_step > run.step
        revised.is_revised = has_new_best or has_new_outcome or was_rolled_back
        if is_branching:
            changes = find_changed_settings(cfg, run.settings)
            if run.step >= total_steps and any(_has_effect(cfg, key) for key in changes):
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


def _check_nothing_is_changed(cfg: Config, run: SavedRun) -> None:
    """Or its result would pass for that of the new settings."""
    derived, of_the_machine = run.settings.get("derived", {}), task_keys(cfg.task.OF_THE_MACHINE)
    changes = find_changed_settings(cfg, run.settings)
    weights, asked = run.settings["init_from"], cfg.asked.get("init_from")
    has_moved = weights and not os.path.exists(weights)
    if asked and os.path.abspath(os.path.expanduser(asked)) != weights and not has_moved:
        changes["init_from"] = (show(weights), asked)
    for key, (old, new) in changes.items():
        was_asked = show(derived[key]["asked"]) if key in derived else "null" * (not derived)
        is_repeated = new in (was_asked, "auto")
        if _shapes_updates(cfg, key) and key not in of_the_machine and not is_repeated:
            raise UsageError(
                f"{cfg.output_dir} has finished with {key} {old}, so {new} would change nothing. "
                f"Go back to {flag(key, old)}, train further with a higher --steps, or use another "
                "--output_dir."
            )


def _shapes_updates(cfg: Config, key: str) -> bool:
    return _has_effect(cfg, key) and key not in BESIDE_THE_UPDATES


def _training_metrics(run: SavedRun) -> dict[str, float]:
    row = next((with_nan(row) for row in run.rows() if row["step"] == run.step), {})
    return {key.removeprefix("train/"): row[key] for key in row if key.startswith("train/")}


def note_changes(cfg: Config, checkpoint: Path, progress: Progress, reference: Reference) -> None:
    """Say and record what differs from the checkpoint, once that is loaded."""
    meta = read_meta(checkpoint)
    settings = find_changed_settings(cfg, meta["settings"])
    for key, (old, new) in settings.items():
        log.warning("Changed setting %s: %s -> %s", key, old, new)
        if _has_effect(cfg, key):
            progress.history.note_change(progress.step, key, old, new)
    history = progress.history
    is_a_new_way = any(_shapes_updates(cfg, key) or key in ("steps", "epochs") for key in settings)
    if is_a_new_way and history.parent and progress.step <= history.parent["step"]:
        progress.forget_best()  # it is the parent's
        history.first_own_step = progress.step + 1
    loss = reference.code["loss"]
    if meta.get("reference", {}).get("outline", {}).get("loss", loss) != loss:
        log.warning("The code of the loss has been edited since %s was saved.", checkpoint)
        history.note_change(progress.step, "loss", "as it began", "edited")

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
        raise UsageError(f"{what} {UNDO_OR_ACCEPT}")


def _has_effect(cfg: Config, key: str) -> bool:
    return key not in (*WITHOUT_EFFECT, *task_keys([*cfg.task.WITHOUT_EFFECT, *cfg.task.places()]))
