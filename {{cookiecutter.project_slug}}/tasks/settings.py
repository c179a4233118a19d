"""What the settings of every task share, and how a task's own are found. Imports no torch."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from utils.errors import check_choice


@dataclass
class TaskSettings:
    """The task"""

    name: str = ""
    """The folder under tasks/ that holds the task's settings.py and task.py."""

    def check(self) -> None:
        """Raise UsageError for what is wrong at a glance. It runs before torch is imported."""


def find_settings_class(name: str | None) -> type[TaskSettings]:
    """The class `Settings` in `tasks/<name>/settings.py`."""
    names = sorted(file.parent.name for file in Path(__file__).parent.glob("*/settings.py"))
    check_choice("task.name", name or "", names)
    return importlib.import_module(f"tasks.{name}.settings").Settings
