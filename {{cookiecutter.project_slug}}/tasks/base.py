"""What train.py asks of a task. A task fills in four methods; the others have defaults."""

import difflib
import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from tasks.settings import TaskSettings
from utils.errors import UsageError, unknown
from utils.scanning import scan

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Recipe:
    """What suits this task and model, for the settings that the user leaves open."""

    lr: float
    """The peak learning rate."""
    fast_parts: dict[str, float] = field(default_factory=dict)
    """Parts that need a higher rate, such as a new head, with the least that each should get."""
    batch_norm: Literal["reduce", "frozen"] = "reduce"
    untrained_parts: list[str] = field(default_factory=lambda: [""])
    """The dotted names of what --weight_init may touch. The empty name is the whole model."""

    def lr_scales(self, lr: float) -> dict[str, float]:
        return {name: round(max(1, least / lr), 3) for name, least in self.fast_parts.items()}


@dataclass
class Request:
    """What predict.py was asked."""

    inputs: list[str]
    device: torch.device
    batch_size: int
    top_k: int
    length: int
    temperature: float


@dataclass
class Export:
    """What export.py needs to know of a model."""

    module: nn.Module
    """Takes one tensor and gives one."""
    make_batch: Callable[[int], Tensor]
    """A random input of so many samples."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What its user must know, such as class names. It travels in the file, as JSON."""
    free_axes: tuple[int, ...] = (0,)
    """The axes of the input that may have any size."""


class Task(ABC):
    """Draw random numbers from the global generators of torch, NumPy or Python, never from one of
    your own: the loop seeds those for every batch, which is what makes a run repeatable.
    """

    unit = "samples"
    """What `count` counts. The speed is logged in it."""

    def __init__(self, settings: TaskSettings) -> None:
        """What the task writes into `settings` here is saved with the run."""
        self.settings: Any = settings

    @abstractmethod
    def build_model(self) -> nn.Module:
        """An ordinary module, on the CPU."""

    @abstractmethod
    def build_dataset(self, split: str) -> Dataset[Any]:
        """An ordinary map-style data set with a length, for `train`, `val` or `test`."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss summed over the batch, and any named terms to log, also summed.

        The loop divides by the whole step's `count`. `step` is the number of finished updates.
        """

    @abstractmethod
    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Tensors that add up across batches, one of them the summed `loss`."""

    def summarize(self, totals: Mapping[str, Tensor]) -> Mapping[str, float | Tensor]:
        """All metrics, from the undivided totals of `evaluate` and of `count` and `samples`."""
        sums = {key: value for key, value in totals.items() if key not in ("count", "samples")}
        return {key: value.double() / totals["count"] for key, value in sums.items()}

    def directions(self) -> dict[str, str]:
        """`min` or `max` for each metric that `best` can follow. The first is the default."""
        return {"loss": "min"}

    def preview(self, model: nn.Module) -> dict[str, str]:
        """Named texts for the log and TensorBoard, made on every rank after each evaluation."""
        return {}

    def details(self, totals: Mapping[str, Tensor]) -> dict[str, Any]:
        """PIL pictures for TensorBoard and evaluate.py, and plain values for the latter's JSON."""
        return {}

    def show_batch(self, batch: Any) -> dict[str, Any]:
        """Texts or PIL pictures of the run's first batch, which is on the CPU."""
        return {}

    def count(self, batch: Any) -> float | None:
        """What the loss is averaged over, say tokens, in a batch on the CPU. None: its samples."""
        return None

    collate: Any = staticmethod(default_collate)
    """Makes a batch of a list of samples. Override it with a method, `collate(self, samples)`."""

    def epoch_indices(self, dataset: Any, generator: torch.Generator) -> Tensor | Iterable[int]:
        """An epoch's order, drawn from `generator` alone. All epochs have the same length."""
        return torch.randperm(len(dataset), generator=generator)

    def fingerprint(self, dataset: Any) -> str:
        """Cheap, and different for different data. A resume refuses a change of it."""
        return f"{len(dataset)} samples"

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        """For `--check`: read all the data, and yield whatever is wrong with it."""
        task = cls(settings)
        for split in ("train", "val"):
            dataset: Any = task.build_dataset(split)
            yield from filter(
                None, scan(partial(_read_sample, dataset), len(dataset), f"Reading {split}")
            )

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        return Recipe(lr={"adamw": 1e-3, "sgd": 0.05}[optimizer])

    def example_input(self) -> Any:
        """The model's input for one sample, on the CPU, for the table of MACs. None: no table."""
        return None

    def setup(self, device: torch.device) -> None:
        """Runs before `build_model`. Build what else lives on the device, such as a teacher."""

    def after_update(self, model: nn.Module, step: int) -> None:
        """Runs on every rank after each update. `step` is the number of finished updates."""

    def state_dict(self) -> dict[str, Any]:
        """Whatever else changes in training. The logging rank's is saved, and loaded on all."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    # ---- For evaluate.py, predict.py and export.py ----

    console_format = ".csv"
    """How predict.py prints rows: `.csv`, `.jsonl`, or `.txt` for their texts alone."""

    def reopen(self, state: dict[str, Any]) -> None:
        """Runs first, with what `state_dict` gave: take what `build_model` needs from the data."""

    def build_other_dataset(self) -> Dataset[Any]:
        """What to score of a `--task.data` that the run never saw."""
        return self.build_dataset("val")

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        """A row for each input, or the error that says why not."""
        raise UsageError(f"predict.py needs a method `predict` in {type(self).__name__}.")

    def describe_export(self, model: nn.Module) -> Export:
        example = self.example_input()
        if not isinstance(example, Tensor) or not example.is_floating_point():
            raise UsageError(
                f"export.py needs {type(self).__name__}.example_input to give a float tensor, "
                "or a method `describe_export`."
            )
        return Export(model, lambda size: torch.randn(size, *example.shape[1:]))

    def save_for_hub(self, model: nn.Module, folder: Path) -> nn.Module:
        """Write a folder that timm or transformers loads, and return the model loaded from it."""
        raise UsageError("--format hub is for timm's and transformers' models. Use pt2 or onnx.")


def pick_split(splits: Mapping[str, T], name: str) -> T:
    if name not in splits:
        raise UsageError(f"the data has no {name} split.")
    return splits[name]


def pick_split_to_score(splits: Mapping[str, T]) -> T:
    """Of data that the run never saw. Data that is not split is all under `train`."""
    name = next(name for name in ("val", "test", "train") if name in splits)
    log.info("Scoring %s.", "all of the data" if name == "train" else f"the data's {name} split")
    return splits[name]


def _read_sample(dataset: Any, index: int) -> None:
    dataset[index]


def create_task(settings: TaskSettings) -> Task:
    cls = find_task_class(settings.name)
    left_alone = [name for name in vars(Task) if getattr(cls, name) == getattr(Task, name)]
    for name in vars(cls).keys() - vars(Task).keys():
        for meant in difflib.get_close_matches(name, left_alone, 1, 0.82) if name[0] != "_" else []:
            log.warning("%s.%s overrides nothing. Did you mean %s?", cls.__name__, name, meant)
    return cls(settings)


def find_task_class(name: str) -> type[Task]:
    """The one subclass of Task that `tasks/<name>/task.py` defines."""
    module = importlib.import_module(f"tasks.{name}.task")
    classes = [item for item in vars(module).values() if isinstance(item, type)]
    tasks = [c for c in classes if issubclass(c, Task) and c.__module__ == module.__name__]
    if len(tasks) != 1:
        raise TypeError(f"{module.__file__} must define one subclass of Task, not {len(tasks)}.")
    return tasks[0]


def choose_best_metric(task: Task, name: str | None) -> tuple[str, str]:
    """The metric that `best` follows, and its direction."""
    directions = task.directions()
    name = name.removeprefix("val/") if name else next(iter(directions))
    if name not in directions:
        raise UsageError(f"{unknown('best_metric', name, directions)} directions() lists those.")
    return name, directions[name]
