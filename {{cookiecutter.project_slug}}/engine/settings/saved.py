"""The settings that a run folder or a checkpoint holds, as entries. Imports no torch."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from config import BEFORE_THEY_EXISTED
from engine.folder.history import read_starts
from engine.folder.ownership import check_output_dir, is_run
from engine.folder.run_dir import as_yaml, flatten
from engine.folder.saved_run import SavedRun
from engine.settings.parsing import Entry, split_file
from tasks.settings import TaskSettings
from utils.errors import UsageError
from utils.settings import show
from utils.storage.checkpoint_files import SHARD_INDEX, Damaged, checkpoints_by_step


def read_run_folder(run_dir: Path, groups: Collection[str]) -> tuple[list[Entry], list[Entry]]:
    """What the run has trained with, and what its config.yaml asks for. Nothing for a new one."""
    _check_is_for_one_run(run_dir)
    check_output_dir(run_dir)
    if not is_run(run_dir):
        return [], []
    starts = [start["settings"] for start in read_starts(run_dir) if "settings" in start]
    trained_with = settings_of_newest_checkpoint(run_dir) or (starts[-1] if starts else {})

    file = run_dir / "config.yaml"
    # A file that was cut short can end in half a number, so it counts for nothing.
    is_cut = any(_is_beginning_of(file, settings) for settings in [trained_with, *starts])
    asked_for = split_file(file, groups) if file.exists() and not is_cut else []
    return as_entries(trained_with, run_dir) or asked_for, asked_for


def settings_of_newest_checkpoint(run_dir: Path) -> dict[str, Any]:
    for checkpoint in reversed(checkpoints_by_step(run_dir / "checkpoints").values()):
        with contextlib.suppress(Damaged):  # the resume will say so
            return SavedRun(checkpoint).settings
    return {}


def _is_beginning_of(file: Path, settings: Mapping[str, Any]) -> bool:
    whole = as_yaml(settings).encode()
    is_shorter = file.is_file() and file.stat().st_size < len(whole.rstrip())
    return is_shorter and whole.startswith(file.read_bytes())


def _check_is_for_one_run(run_dir: Path) -> None:
    if os.path.isfile(run_dir):
        raise UsageError(f"output_dir {run_dir} is a file, not a folder.")
    if is_run(run_dir):
        return
    if os.path.exists(run_dir / "model.pt") or os.path.exists(run_dir / SHARD_INDEX):
        raise UsageError(
            f"{run_dir} is a checkpoint. Give its run's folder, or use --branch_from or "
            "--init_from."
        )
    if inner := next(run_dir.glob("*/starts.jsonl"), None):
        raise UsageError(
            f"output_dir {run_dir} holds runs, but is none. Give one of them, such as "
            f"{inner.parent}, or a new folder."
        )


def as_entries(settings: Mapping[str, Any], source: Path) -> list[Entry]:
    flat = flatten(settings)
    return [Entry(key, [_as_word(value)], f"{source}: ") for key, value in flat.items()]


def is_of_a_run(entries: list[Entry]) -> bool:
    """A run's config.yaml has every setting, also those that nobody writes by hand."""
    keys = {entry.key for entry in entries}
    return keys >= {"logger_rank", "stdout_only", "timeout_minutes", "optimizer.base_batch_size"}


def with_older_values(
    saved: list[Entry], task: type[TaskSettings], is_new_data: bool = False
) -> list[Entry]:
    """A run that was saved before a setting existed goes on as it began.

    For new data, that holds only for the settings that are fixed for a run.
    """
    older = [Entry(key, [_as_word(value)], "") for key, value in BEFORE_THEY_EXISTED]
    older += [
        Entry(f"task.{key}", [_as_word(value)], "")
        for key, value in task.BEFORE_THEY_EXISTED
        if key in task.FIXED or not is_new_data
    ]
    return older + saved if saved else []


def _as_word(value: Any) -> str:
    if isinstance(value, list | dict):
        return yaml.safe_dump(value, default_flow_style=True)
    return show(value)
