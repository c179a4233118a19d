"""Make or reopen the run folder as the loop begins, and say how the run has ended."""

import logging
import shutil
from pathlib import Path
from typing import Any

from config import Config
from engine.folder.code import save_code
from engine.folder.progress import Progress
from engine.folder.reporting import Reporter
from engine.folder.revising import is_new_branch
from engine.folder.run_dir import create_run_dir, record_start
from engine.folder.saved_run import SavedRun
from engine.options.tracking import catch_up
from engine.settings.saved import find_changed_settings, settings_to_save
from utils.distributed import NoOp, World, run_on_rank
from utils.errors import flag
from utils.files import sync_folder, synced_file, write_atomically
from utils.logs import init_logger, kept_records
from utils.runs.exits import agree_on_stop
from utils.runs.signals import EXIT_STATUS, StopRequest
from utils.storage.checkpoint_files import format_meta, own_files, read_meta, step_folder
from utils.storage.checkpoint_folder import create_temporary, explaining_failure, update_links

log = logging.getLogger(__name__)


def open_run_folder(
    cfg: Config, world: World, checkpoint: Path | None, progress: Progress, total_steps: int
) -> Any:
    """It sets `cfg.output_dir`, and gives the logging rank a Reporter that writes there."""
    parent = SavedRun(checkpoint) if checkpoint and is_new_branch(cfg, checkpoint) else None
    output_dir = Path(cfg.output_dir) if cfg.output_dir else None
    run_dir = run_on_rank(cfg.logger_rank, lambda: create_run_dir(output_dir))
    cfg.output_dir = str(run_dir)
    report = run_on_rank(0, _data_report)  # rank 0 has read the data
    init_logger(run_dir, logger_rank=cfg.logger_rank, stdout_only=cfg.stdout_only, quiet=cfg.quiet)
    if not world.is_logger:
        return NoOp()
    if report and not (checkpoint and (run_dir / "data_report.txt").exists()):
        write_atomically(run_dir / "data_report.txt", report.encode(errors="backslashreplace"))
    record_start(run_dir, settings_to_save(cfg), cfg.command, save_code(run_dir, cfg))
    reporter = Reporter(cfg, run_dir, -1 if parent else progress.finished_step, total_steps)
    if parent:
        reporter.inherit(row for row in parent.rows() if row["step"] <= progress.finished_step)
        _copy_checkpoints(parent, progress, run_dir / "checkpoints", str(cfg.branch_from))
    return reporter


def _copy_checkpoints(parent: SavedRun, progress: Progress, directory: Path, given_as: str) -> None:
    """The one that a branch begins at, and the best so far. The parent is then no longer needed."""
    steps = [parent.step]
    if progress.best_step is not None and progress.best_step != parent.step:
        steps.append(progress.best_step)
    first = step_folder(directory, parent.step)
    temporary = create_temporary(first)
    with explaining_failure(first, temporary):
        for step in steps:
            _copy(parent.checkpoints[step], step_folder(temporary, step), progress, given_as)
        for step in steps:
            step_folder(temporary, step).rename(step_folder(directory, step))
        temporary.rmdir()
        sync_folder(directory)
    update_links(first, progress.best_step)


def _copy(source: Path, target: Path, progress: Progress, given_as: str) -> None:
    """It keeps the settings that made it, but for `branch_from`, which is `given_as`."""
    target.mkdir()
    for name in set(own_files(source)) - {"meta.json"}:
        with (source / name).open("rb") as original, synced_file(target / name) as file:
            shutil.copyfileobj(original, file)
    meta = read_meta(source)
    meta["settings"]["branch_from"] = given_as
    meta["history"] = vars(SavedRun(source).history) | {"parent": progress.history.parent}
    write_atomically(target / "meta.json", format_meta(meta))


def _data_report() -> str:
    """All that the task has logged so far."""
    return "".join(
        f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}\n"
        for record in kept_records()
        if record.name.partition(".")[0] == "tasks"
    )


def conclude_at_once(cfg: Config, world: World, progress: Progress) -> int:
    """For a start that finds nothing left to train."""
    if cfg.tracker.name != "none" and cfg.output_dir and world.is_logger:
        catch_up(cfg.tracker, Path(cfg.output_dir))
    limits = {"done": "--steps or --epochs", "stopped early": "--patience"}
    advice = f"To train further, raise {limits.get(progress.outcome or '', '--stop_at')}."
    log.info("%s has finished step %d. %s", cfg.output_dir, progress.step, advice)
    if changes := find_changed_settings(cfg, {}):
        listed = "; ".join(f"{key}: {old} -> {new}" for key, (old, new) in changes.items())
        log.warning("These changes therefore have no effect: %s", listed)
    return 0


def conclude(cfg: Config, progress: Progress, last_step: int, stop: StopRequest) -> int:
    """It returns the exit status."""
    # No rank exits before the last write is done. A signal may have come in an evaluation.
    stop_signal = agree_on_stop(stop)
    if skipped := progress.history.skipped_updates:
        log.warning("%d update(s) were skipped, as their gradients were not finite.", skipped)
    if progress.outcome:
        best = progress.describe_best()
        log.info("%s: %s. The run is in %s", progress.outcome.capitalize(), best, cfg.output_dir)
        return 0
    log.info("Stopped at step %d. To go on: %s", progress.step, flag("output_dir", cfg.output_dir))
    return EXIT_STATUS[stop_signal] if stop_signal and progress.finished_step < last_step else 0
