"""Where a run may begin without overwriting a file, and how a copy is mended. Imports no torch."""

import contextlib
import logging
import os
from pathlib import Path

from engine.folder.history import read_starts
from engine.folder.older_runs import has_surely_saved
from engine.folder.saved_run import checkpoints_by_step, list_copies
from utils.errors import UsageError, flag
from utils.runs.folder import read_rows
from utils.storage.checkpoint_files import (
    LINKS,
    SHARD_INDEX,
    find_damage,
    is_link,
    own_files,
    read_meta,
    step_folder,
)
from utils.storage.checkpoint_folder import NONE_YET, have_same_bytes, merge_into, set_aside

log = logging.getLogger(__name__)

WRITTEN_BY_A_RUN = (
    *("config.yaml", "metrics.jsonl", "dropped_metrics.jsonl", "starts.jsonl"),
    *("run.log", "tracker.log", "logs/rank_*.log", "profile/rank_*.json", "tensorboard/*"),
    *("data_report.txt", "code/*.zip"),
    *("checkpoints/latest", "checkpoints/best", "checkpoints/step_*"),
)


def is_run(folder: Path) -> bool:
    """Whether train.py has started there."""
    starts = folder / "starts.jsonl"
    if read_starts(folder) or (starts.is_file() and starts.stat().st_size == 0):
        return True
    for checkpoint in checkpoints_by_step(folder / "checkpoints").values():
        with contextlib.suppress(UsageError):
            if "progress" in read_meta(checkpoint):
                return True
    return False


def check_output_dir(folder: Path) -> None:
    """Refuse a start that would destroy something there."""
    if not is_run(folder):
        _check_is_free(folder)
        return
    directory = folder / "checkpoints"
    for link in (directory / name for name in LINKS):
        if link.exists() and not is_link(link) and link not in list_copies(directory):
            raise UsageError(f"{link} is no checkpoint, but the run needs that name. Move it away.")
    if checkpoints_by_step(directory) or (directory / NONE_YET).exists():
        return
    if has_surely_saved(read_starts(folder), read_rows(folder)):
        raise UsageError(
            f"{folder} has metrics, but its checkpoints are gone, so it cannot go on. Restore "
            f"them, or train anew with {flag('config', folder / 'config.yaml')} and another "
            "--output_dir."
        )


def _check_is_free(folder: Path) -> None:
    if os.path.isfile(folder):
        raise UsageError(f"output_dir {folder} is a file, not a folder.")
    if os.path.exists(folder / "model.pt") or os.path.exists(folder / SHARD_INDEX):
        raise UsageError(
            f"{folder} is a checkpoint. Give its run, or --branch_from or --init_from."
        )
    if inner := next(folder.glob("*/starts.jsonl"), None):
        raise UsageError(f"{folder} holds runs. Give one, such as {inner.parent}, or a new folder.")
    if found := [path for pattern in WRITTEN_BY_A_RUN for path in folder.glob(pattern)]:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:5])
        raise UsageError(
            f"output_dir {folder} is no run of train.py, and a run there would overwrite {names}. "
            "Use another --output_dir. Settings go in --config, and weights in --init_from."
        )


def adopt_copies(directory: Path) -> None:
    """Give each checkpoint its step's name, so that `latest` and `best` can be links again."""
    for copy, step in list_copies(directory).items():
        folder = step_folder(directory, step)
        damage = find_damage(folder) if folder.exists() else None
        if damage:
            set_aside(folder, "damaged", f"is damaged ({damage})")
        if not folder.exists():
            copy.rename(folder)
            log.info("%s held step %d, and is now called %s.", copy, step, folder.name)
        elif copy.suffix == ".replaced" or all(
            have_same_bytes(copy / name, folder / name) for name in own_files(copy)
        ):
            merge_into(folder, copy)
        else:
            set_aside(copy, "kept", f"differs from {folder.name}")
