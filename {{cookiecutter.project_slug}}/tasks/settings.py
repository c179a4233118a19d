"""What the settings of every task share, and how a task's own are found. Imports no torch."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from utils.errors import check_choice


@dataclass
class TaskSettings:
    """The task"""

    name: str = ""
    """The folder under tasks/ that holds the task's task.py, and perhaps its settings.py."""

    def check(self) -> None:
        """Raise UsageError for what is wrong at a glance. It runs before torch is imported."""


def find_settings_class(name: str | None) -> type[TaskSettings]:
    """The class `Settings` in `tasks/<name>/settings.py`, if the task has that file."""
    folders = {file.parent.name: file.parent for file in Path(__file__).parent.glob("*/task.py")}
    check_choice("task.name", name or "", sorted(folders))
    if not (folders[name or ""] / "settings.py").exists():
        return TaskSettings
    return importlib.import_module(f"tasks.{name}.settings").Settings
