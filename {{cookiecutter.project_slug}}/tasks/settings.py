"""What the settings of every task share, and how a task's own are found. Imports no torch."""

import importlib
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from utils.errors import UsageError, check_choice


@dataclass
class TaskSettings:
    """The task"""

    INHERITED: ClassVar[tuple[str, ...]] = ()
    """What the weights depend on. Left open, these follow the weights in `--init_from`."""

    FIXED: ClassVar[tuple[str, ...]] = ()
    """Settings for which a resume refuses another value, as the result would be neither run."""

    TRAINING_ONLY: ClassVar[tuple[str, ...]] = ()
    """Settings that evaluate.py and the other scripts refuse, as they would do nothing there."""

    BEFORE_THEY_EXISTED: ClassVar[tuple[tuple[str, Any], ...]] = ()
    """A setting and its value in runs that were saved without it, if that is not its default."""

    name: str = ""
    """The folder under tasks/ that holds the task's task.py, and perhaps its settings.py."""

    @classmethod
    def of_foreign_weights(cls, file: Path) -> dict[str, Any]:
        """The INHERITED settings that lie beside weights which this project did not make."""
        return {}

    def follow_flags(self, given: Collection[str]) -> None:
        """Runs first, with the names of the settings that the user gave, even at their default."""

    def unneeded_methods(self) -> tuple[str, ...]:
        """Methods of the task that, with these settings, do no more than those of `Task`."""
        return ()

    def check(self) -> None:
        """Raise UsageError for what is wrong at a glance. It runs before torch is imported."""


def find_settings_class(name: str | None) -> type[TaskSettings]:
    """The class `Settings` in `tasks/<name>/settings.py`, if the task has that file."""
    folders = {file.parent.name: file.parent for file in Path(__file__).parent.glob("*/task.py")}
    check_choice("task.name", name or "", sorted(folders))
    if not (folders[name or ""] / "settings.py").exists():
        return TaskSettings
    cls = importlib.import_module(f"tasks.{name}.settings").Settings
    known = {field.name for field in fields(cls)}
    for key, value in {**vars(cls), **dict.fromkeys(cls.__annotations__)}.items():
        is_plain = isinstance(value, int | float | str | list | dict | None)
        if is_plain and key.islower() and key[0] != "_" and key not in known:
            raise UsageError(
                f"{key} in tasks/{name}/settings.py is no setting yet. It needs a type, as in "
                "`width: int = 64`, and the class needs @dataclass."
            )
    return cls
