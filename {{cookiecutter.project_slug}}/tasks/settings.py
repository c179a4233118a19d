"""What the settings of every task share, and how a task's own are found. Imports no torch."""

import contextlib
import importlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open

from utils.errors import UsageError, check_choice, flag


@dataclass
class TaskSettings:
    """The task"""

    INHERITED: ClassVar[tuple[str, ...]] = ()
    """What the weights depend on. Left open, these follow the weights in `--init_from`."""

    FIXED: ClassVar[tuple[str, ...]] = (
        *("model", "tokenizer"),
        *("folds", "fold", "split_seed", "val_fraction"),
    )
    """Settings for which a resume refuses another value, as the result would be neither run.
    Like the next three, it starts with the usual names, which count if a task has them."""

    PLACES: ClassVar[tuple[str, ...]] = ("data", "val_data", "test_data")
    """Where the data is. Data that has moved is the same data, if its fingerprint holds."""

    OF_THE_MACHINE: ClassVar[tuple[str, ...]] = ("data_dir",)
    """Settings that evaluate.py and the other scripts leave behind with the machine."""

    WITHOUT_EFFECT: ClassVar[tuple[str, ...]] = ("data_dir",)
    """Settings that change no result, so that compare.py averages over them."""

    FOLDS: ClassVar[tuple[str, str]] = ("folds", "fold")
    """For a cross-validation: the settings with the number of folds, and with this run's."""

    FOLLOW_THE_FOLD: ClassVar[tuple[str, ...]] = ()
    """Settings that a run works out from its training data, and that so differ among folds."""

    TRAINING_ONLY: ClassVar[tuple[str, ...]] = ()
    """Settings that evaluate.py and the other scripts refuse, as they would do nothing there."""

    BEFORE_THEY_EXISTED: ClassVar[tuple[tuple[str, Any], ...]] = ()
    """A setting and its value in runs that were saved without it, if that is not its default."""

    is_new_run = True
    """False for a resume and the other scripts. They ask nothing about the data again."""

    is_overfitting = False
    """With --overfit, validation is on training samples anyway."""

    name: str = ""
    """The folder under tasks/ that holds the task's task.py, and perhaps its settings.py."""

    @classmethod
    def of_foreign_weights(cls, file: Path) -> dict[str, Any]:
        """The INHERITED settings that lie beside weights which this project did not make."""
        return {}

    @classmethod
    def is_other_data(cls, given: Collection[str]) -> bool:
        """Whether a script that got these settings is to read other data than the run's."""
        return "data" in given

    def inherit(self, theirs: Mapping[str, Any], given: Collection[str], weights: Path) -> None:
        """Weights mean nothing without the normalisation, or the alphabet, that they had."""
        model = getattr(self, "model", None)
        if "name" in theirs and theirs.get("model") != model and "model" not in given:
            raise UsageError(
                f"{weights} was trained with {flag('task.model', theirs.get('model'))}. Add that, "
                f"or {flag('task.model', model)} --init_partly to load what fits into the default."
            )
        if hasattr(self, "model_args") and "model_args" in theirs and theirs.get("model") == model:
            own = vars(self)["model_args"] if "model_args" in given else {}
            vars(self)["model_args"] = theirs["model_args"] | own
        for name in self.INHERITED:
            if getattr(self, name) is None and name not in given:
                setattr(self, name, theirs.get(name))

    def places(self) -> tuple[str, ...]:
        """The settings that may change because files have moved, even if they are FIXED."""
        return self.PLACES

    def follow_flags(self, given: Collection[str]) -> None:
        """Runs first, with the names of the settings that the user gave, even at their default."""

    def check(self) -> None:
        """Raise UsageError for what is wrong at a glance. It runs before torch is imported."""


def task_keys(names: Iterable[str]) -> list[str]:
    """As flags and files have them."""
    return [f"task.{name}" for name in names]


def names_for_task(keys: Iterable[str]) -> list[str]:
    """The reverse of `task_keys`."""
    return [key.removeprefix("task.") for key in keys if key.startswith("task.")]


def find_task_settings(file: Path) -> dict[str, Any]:
    """What a checkpoint's model.pt or an export says of its task. Others' files say nothing."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, SafetensorError):
        if file.name == "model.pt":
            return dict(json.loads(file.with_name("meta.json").read_bytes())["settings"]["task"])
        with safe_open(file, "numpy") as opened:
            return dict(json.loads(opened.metadata()["facts"])["task"])
    return {}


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
