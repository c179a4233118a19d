"""The settings that a run folder or a checkpoint holds. Imports no torch."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from config import NOT_SAVED, Config
from engine.folder.history import read_starts
from engine.folder.ownership import check_output_dir, is_run
from engine.folder.saved_run import SavedRun, checkpoints_by_step
from engine.settings import parsing
from engine.settings.derived import note_derived, with_usual_values
from engine.settings.parsing import Entry, as_entries, as_json_types, flatten, show
from utils.storage.checkpoint_files import Damaged


def settings_to_save(config: Config) -> dict[str, Any]:
    """As plain values, also for a Path."""
    names = [each.name for each in fields(config) if each.init and each.name not in NOT_SAVED]
    values = {name: getattr(config, name) for name in names}
    plain = {k: asdict(value) if is_dataclass(value) else value for k, value in values.items()}  # type: ignore[arg-type]
    settings = as_json_types(plain)
    return settings | {"derived": note_derived(config, flatten(settings))}


def find_changed_settings(config: Config, stored: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The old and the new value of each. One that is not `stored` has had its default."""
    before = with_usual_values(as_json_types(config.saved) | flatten(stored))
    return {
        key: (show(before[key]), show(value))
        for key, value in with_usual_values(flatten(settings_to_save(config))).items()
        if before.get(key, value) != value and key not in ("branch_from", "derived")
    }


def read_run_folder(run_dir: Path, groups: Collection[str]) -> tuple[list[Entry], list[Entry]]:
    """What the run has trained with, and what its config.yaml asks for. Nothing for a new one."""
    check_output_dir(run_dir)
    if not is_run(run_dir):
        return [], []
    starts = [start["settings"] for start in read_starts(run_dir) if "settings" in start]
    trained_with = _settings_of_newest_checkpoint(run_dir) or (starts[-1] if starts else {})

    file = run_dir / "config.yaml"
    # A file that was cut short can end in half a number, so it counts for nothing.
    is_cut = any(_is_beginning_of(file, settings) for settings in [trained_with, *starts])
    asked_for = parsing.split_file(file, groups) if file.exists() and not is_cut else []
    return as_entries(trained_with, run_dir) or asked_for, asked_for


def _settings_of_newest_checkpoint(run_dir: Path) -> dict[str, Any]:
    for checkpoint in reversed(checkpoints_by_step(run_dir / "checkpoints").values()):
        with contextlib.suppress(Damaged):  # the resume will say so
            return SavedRun(checkpoint).settings
    return {}


def _is_beginning_of(file: Path, settings: Mapping[str, Any]) -> bool:
    whole = parsing.as_yaml(settings).encode()
    is_shorter = file.is_file() and file.stat().st_size < len(whole.rstrip())
    return is_shorter and whole.startswith(file.read_bytes())
