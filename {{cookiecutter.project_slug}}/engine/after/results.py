"""What compare.py knows of each run: its state, its best, and what it trained with. No torch."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from config import NOT_SAVED, WITHOUT_EFFECT, Config
from engine.folder.history import read_starts
from engine.folder.ownership import is_run
from engine.folder.run_dir import is_live
from engine.folder.saved_run import SavedRun, read_newest
from engine.settings.derived import with_usual_values
from engine.settings.parsing import flatten, show
from engine.settings.saved import settings_to_save
from tasks.settings import TaskSettings, find_settings_class, task_keys
from utils.errors import UsageError


@dataclass
class Run:
    folder: Path
    name: str
    state: str
    step: int = 0
    metric: str | None = None
    best: float | None = None
    best_step: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """One that was changed on the way reads like `0.001, 0.5 from step 100`."""
    data: str | None = None
    """The fingerprints of its splits."""
    data_before_folds: str | None = None
    outline: dict[str, str] = field(default_factory=dict)
    """Digests of the model's `layers`, of the code of the `loss`, and of a few `samples`."""
    samples: dict[str, Any] = field(default_factory=dict)
    """As its history has them, unless they may follow from its seed."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_finished = self.state in ("done", "stopped early")
        self.has_result = self.is_finished and self.best is not None
        task = _settings_class(self.settings.get("task.name"))
        folds_key, self.fold_key = task_keys(task.FOLDS)
        self.fold = self.settings.get(self.fold_key)
        self.keys_that_follow_the_fold = []
        if self.settings.get(folds_key, "null") != "null":
            of_the_task = task_keys(task.FOLLOW_THE_FOLD)
            self.keys_that_follow_the_fold = ["scheduler.warmup_steps", *of_the_task]


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _settings_class(name: str | None) -> type[TaskSettings]:
    try:
        return find_settings_class(name)
    except Exception:  # the run's task may be gone, or broken by an edit
        return TaskSettings


def find_runs(root: Path) -> Iterator[Path]:
    """It follows links, but gives a run that several names lead to only once."""
    seen: set[Path] = set()
    trees = [root]
    for tree in trees:  # the links come last, so that a run goes by its real name
        for folder, below, files in os.walk(tree):
            path = Path(folder)
            names = sorted((name for name in below if name[0] != "."), key=lambda n: (len(n), n))
            below.clear()
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            if "starts.jsonl" in files or is_run(path):
                yield path
                continue
            below += names
            trees += [path / name for name in names if (path / name).is_symlink()]
            for link in (path / name for name in files if not (path / name).exists()):
                warn(f"the link {link} leads nowhere.")


def read_run(folder: Path, root: Path) -> Run:
    name = str(folder.relative_to(root)) if folder != root else folder.name
    try:
        saved = read_newest(folder / "checkpoints")
    except UsageError as error:
        warn(f"cannot read {folder}: {error}")
        return Run(folder, name, "UNREADABLE", settings=_last_settings(folder))
    state = "RUNNING" if is_live(folder) else (saved and saved.outcome()) or "UNFINISHED"
    if saved is None:
        return Run(folder, name, state, settings=_last_settings(folder), notes=["no checkpoint"])
    return Run(
        folder,
        name,
        state,
        step=saved.step,
        metric=saved.progress["best_metric"],
        best=saved.progress["best_value"],
        best_step=saved.progress["best_step"],
        settings=_with_effect(saved.settings) | _changed_on_the_way(saved),
        data="; ".join(saved.progress["data"].values()),
        data_before_folds=saved.history.data_before_folds,
        outline=saved.meta.get("reference", {}).get("outline", {}),
        samples={} if saved.history.samples_follow_the_seed else saved.history.samples,
        notes=list(_notes(saved)),
    )


def _last_settings(folder: Path) -> dict[str, str]:
    starts = read_starts(folder)
    if starts and "settings" in starts[-1]:
        return _with_effect(starts[-1]["settings"])
    try:
        return _with_effect(yaml.safe_load((folder / "config.yaml").read_bytes()))
    except (OSError, AttributeError, yaml.YAMLError):
        return {}


def _with_effect(settings: Mapping[str, Any]) -> dict[str, str]:
    """A setting that was added since the run has had its default."""
    defaults = flatten(settings_to_save(Config()))
    values = with_usual_values(defaults | flatten(settings))
    left_out = [*WITHOUT_EFFECT, *NOT_SAVED]
    left_out += task_keys(_settings_class(values["task.name"]).WITHOUT_EFFECT)
    return {key: show(value) for key, value in values.items() if key not in left_out}


def _changed_on_the_way(saved: SavedRun) -> dict[str, str]:
    task = _settings_class(saved.settings["task"]["name"])
    left_out = [*WITHOUT_EFFECT, *task_keys([*task.WITHOUT_EFFECT, *task.PLACES])]
    if not saved.settings["patience"] and saved.settings["scheduler"]["name"] != "plateau":
        left_out.append("best_metric")  # the best was chosen anew, and nothing else followed it
    values: dict[str, list[str]] = defaultdict(list)
    for change in saved.history.changes:
        key = change["key"]
        if change["step"] > 0 and key not in left_out:
            values[key] = values[key] or [change["old"]]
            values[key].append(f"{change['new']} from step {change['step']}")
    changed = {key: ", ".join(each) for key, each in values.items()}
    if "seed" in changed:  # such branches share a past, so they are not averaged with whole seeds
        last = [change for change in saved.history.changes if change["key"] == "seed"][-1]
        changed["new seed"] = f"from step {last['step']}"
    return changed


def _notes(saved: SavedRun) -> Iterator[str]:
    history = saved.history
    if history.parent:
        yield f"branch of {history.parent['checkpoint']}"
        if (saved.progress["best_step"] or math.inf) <= history.parent["step"]:
            yield "its best is its parent's"
    if lost := history.lost_best:
        yield f"step {lost['step']} had {lost['value']:.4g}, but its checkpoint is gone"
    elif saved.progress.get("outcome") and saved.progress["best_value"] is None:
        yield "no finite result"
    if history.skipped_updates:
        yield f"{history.skipped_updates} update(s) skipped"
