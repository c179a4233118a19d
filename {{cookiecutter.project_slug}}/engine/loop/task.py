"""Find the task that the settings name, and the metric that its best checkpoint follows."""

import difflib
import importlib
import logging

from tasks.base import Task
from tasks.settings import TaskSettings
from utils.errors import UsageError, unknown

log = logging.getLogger(__name__)

LIKE_A_TYPO = 0.82  # how similar a method's name must be to one of Task's


def create_task(settings: TaskSettings) -> Task:
    """It warns of a method whose name seems to be misspelt."""
    cls = find_task_class(settings.name)
    not_overridden = [name for name in vars(Task) if getattr(cls, name) == getattr(Task, name)]
    new_names = [name for name in vars(cls) if name not in vars(Task) and name[0] != "_"]
    for name in new_names:
        for meant in difflib.get_close_matches(name, not_overridden, n=1, cutoff=LIKE_A_TYPO):
            log.warning("%s.%s overrides nothing. Did you mean %s?", cls.__name__, name, meant)
    return cls(settings)


def find_task_class(name: str) -> type[Task]:
    """The one subclass of Task that `tasks/<name>/task.py` defines."""
    module = importlib.import_module(f"tasks.{name}.task")
    classes = [item for item in vars(module).values() if isinstance(item, type)]
    defined_here = [cls for cls in classes if cls.__module__ == module.__name__]
    tasks = [cls for cls in defined_here if issubclass(cls, Task)]
    if len(tasks) != 1:
        raise TypeError(f"{module.__file__} must define one subclass of Task, not {len(tasks)}.")
    return tasks[0]


def plans_batches(name: str) -> bool:
    return find_task_class(name).epoch_batches is not Task.epoch_batches


def choose_best_metric(task: Task, name: str | None) -> tuple[str, str]:
    """The metric that `best` follows, and its direction. Only those of `val` lack their split."""
    splits = task.validation_splits()
    is_list = isinstance(splits, list | tuple) and len(splits) > 0
    if not is_list or any(split == "train" or "/" in split for split in splits):
        raise UsageError(
            f"validation_splits() gave {splits!r}. Give a list of names without /, and not 'train'."
        )
    directions = task.directions()
    name = name or next(iter(directions))
    split, _, metric = name.partition("/")
    if split not in splits or not metric:
        split, metric = splits[0], name
    direction = directions.get(f"{split}/{metric}") or directions.get(metric)
    if direction is None:
        of_splits = f" The splits are {', '.join(splits)}." if len(splits) > 1 else ""
        error = unknown("best_metric", metric, directions)
        raise UsageError(f"{error} directions() lists those.{of_splits}")
    if direction not in ("min", "max"):
        raise UsageError(f"directions() must give 'min' or 'max' for {metric}, not {direction!r}.")
    return metric if split == "val" else f"{split}/{metric}", direction
