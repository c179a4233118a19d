"""What train.py asks of a task. A task fills in four methods; the others have defaults.

A new run tests a task against the rules that stand here, and `--check` tests it further.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset, IterableDataset, default_collate

from tasks.settings import TaskSettings
from utils.checkpoint import Stateful
from utils.errors import UsageError
from utils.reading.scanning import scan
from utils.sharding import count_macs

T = TypeVar("T")
Shown = dict[str, Any]
"""Texts, numbers, PIL pictures, and tensors: of images, or else for a histogram."""


class Task(ABC):
    """Three rules make a run the same on any number of processes, and across a stop:

    - Return sums over the batch, which the loop divides, or say `Mean(value)`.
    - Draw random numbers from the global generators of torch, NumPy or Python, never from one of
      your own. The loop seeds those for every batch.
    - Change state only in `after_update` or `joint_loss`. Save it in `extra_state` or `state_dict`.
    """

    def __init__(self, settings: TaskSettings) -> None:
        """What the task writes into `settings` here is saved with the run."""
        self.settings: Any = settings

    # ---- Required ----

    @abstractmethod
    def build_model(self) -> nn.Module:
        """An ordinary module, on the CPU."""

    @abstractmethod
    def build_dataset(self, split: str) -> Dataset[Any]:
        """A map-style data set or a stream, for `train`, a validation split, or `test`.

        If the training set has `set_step(step)`, that is called before each batch is loaded.
        """

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any, step: int) -> Loss:
        """The loss, and any named terms to log. Each is a sum over the batch, or a `Mean`.

        The loop divides by the whole step's `count`. `step` is the number of finished updates.
        If a sample's loss depends on other samples, as a contrastive one does, use `JointTask`.
        """

    @abstractmethod
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | Mean | Rows]:
        """Sums or `Mean`s, usually with `loss` among them, or `Rows` for other metrics."""

    # ---- For training: data ----

    unit = "samples"
    """What `count` counts. The speed is logged in it."""

    def count(self, batch: Any) -> float | None:
        """What the loss is averaged over, say tokens, in a batch on the CPU. None: its samples."""
        return None

    collate: Any = staticmethod(default_collate)
    """Makes a batch of a list of samples. Override it with a method, `collate(self, samples)`."""

    def validation_splits(self) -> list[str]:
        """The names of the validation sets, for `build_dataset`. Each logs under `NAME/`."""
        return ["val"]

    def epoch_indices(self, dataset: Any, generator: torch.Generator) -> Tensor | Iterable[int]:
        """An epoch's order, drawn from `generator` alone. All epochs have the same length."""
        return torch.randperm(len(dataset), generator=generator)

    def epoch_batches(self, dataset: Any, generator: torch.Generator) -> Epoch | None:
        """An epoch as steps, each of micro-batches, each of indices, drawn from `generator` alone.

        Ranks share a step's micro-batches. None: `epoch_indices` is cut by the batch sizes.
        """
        return None

    def fingerprint(self, dataset: Any) -> str:
        """Cheap, and different for different data. A resume refuses a change of it.

        Beside this default one, a run compares 64 samples of each split.
        """
        return "a stream" if is_stream(dataset) else f"{len(dataset)} samples"

    def fingerprint_before_folds(self) -> str | None:
        """In a cross-validation, that of all folds together. compare.py averages by it."""
        return None

    def locate_samples(self, dataset: Any, indices: list[int]) -> list[str]:
        """Where each of these training samples comes from, such as its file, for a message."""
        return []

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        """For `--check`: read all the data, and yield whatever is wrong with it."""
        task = cls(settings)
        for split in ["train", *task.validation_splits()]:
            dataset: Any = task.build_dataset(split)
            if split == "train":
                set_step(dataset, 0)
            if not is_stream(dataset):
                findings = scan(partial(_try, dataset), len(dataset), f"Reading {split}")
                yield from filter(None, findings)

    # ---- For training: the model and the optimizer ----

    is_restoring = False
    """True while `build_model` runs for a resume, and so need not fetch pretrained weights."""

    building: Literal["whole", "empty", "shards"] = "whole"
    """What `build_model` is called for. It is `whole` but for a task that `can_start_sharded`."""

    def can_start_sharded(self) -> bool:
        """True lets --parallel fsdp do without a whole model in each process.

        `build_model` then runs twice: for an empty model, on the meta device, and for the values of
        its shards. So it must not call the model, and a teacher belongs in `setup`.
        """
        return False

    def adapt_weights(
        self, model: nn.Module, weights: dict[str, Tensor], file: Path
    ) -> dict[str, Tensor]:
        """Fit what `--init_from` has read to the model, say by resampling a position embedding."""
        return weights

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        """`optimizer` is `adamw` or `sgd`. All others start from AdamW's recipe."""
        return Recipe(lr={"adamw": 1e-3, "sgd": 0.05}[optimizer])

    def build_optimizer(self, model: nn.Module, settings: Any) -> Optimizer | None:
        """Any optimizer of the model's trainable parameters. None: the one in the settings.

        The model is on its device. `settings` has the `--optimizer.*` values, such as `lr`.
        """
        return None

    def build_scheduler(self, optimizer: Optimizer, total_steps: int) -> Any:
        """One of torch's or timm's, or any object with `step`. None: the one in the settings.

        It is stepped after each update, so count in steps and not in epochs. If its `step` takes a
        metric, it is stepped after each evaluation instead, with the metric that `best` follows.
        """
        return None

    # ---- For training: state ----

    def setup(self, device: torch.device) -> None:
        """Runs before `build_model`. Build what else lives on the device, such as a teacher."""

    def after_init(self, model: nn.Module) -> None:
        """Runs once the model has its first weights. Copy a teacher or a reference here.

        Checkpoints hold what it leaves on the task. Under FSDP2, `model` is a copy on the CPU.
        """

    def after_update(self, model: nn.Module, step: int) -> None:
        """Runs on every rank after each update. `step` is the number of finished updates."""

    def extra_state(self) -> Mapping[str, Stateful]:
        """Modules and other objects with a `state_dict`, by name, such as a teacher or a queue.

        Checkpoints hold them, and every script restores them. Change them in place.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors to save. The logging rank's are saved, and loaded on all."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    # ---- For training: what is reported ----

    def summarize(self, totals: Mapping[str, Any]) -> Mapping[str, float | Tensor]:
        """All metrics, from `evaluate`'s sums and rows over a split, its `count` and `samples`."""
        sums = {key: value for key, value in totals.items() if key not in ("count", "samples")}
        if any(isinstance(value, list) for value in sums.values()):
            raise UsageError("evaluate() gives Rows, so the task needs a summarize() of its own.")
        return {key: value.double() / totals["count"] for key, value in sums.items()}

    def directions(self) -> dict[str, str]:
        """`min` or `max` for each metric that `best` can follow. The first is the default."""
        return {"loss": "min"}

    def preview(self, model: nn.Module) -> Shown:
        """Examples for the log and TensorBoard, made on every rank after each evaluation."""
        return {}

    def details(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """PIL pictures for TensorBoard and evaluate.py, and plain values for evaluate.py's JSON."""
        return {}

    def show_batch(self, batch: Any) -> Shown:
        """What to show of the run's first batch, which is on the CPU."""
        return {}

    def flops_per_sample(self, model: nn.Module) -> float | None:
        """Of a forward and a backward pass, for `train/mfu`. None: it is not logged.

        The default takes `loss` to call the model once, on an input like `example_input`.
        """
        example = self.example_input()
        if example is None or not all(p.requires_grad for p in model.parameters()):
            return None
        macs = count_macs(model, example)
        return macs and 6 * macs  # two operations each, and the backward pass has twice as many

    def cure_for_waiting(self) -> str:
        """A sentence for a run that waits for data, on a setting that makes loading quicker."""
        return ""

    def example_input(self) -> Any:
        """The model's input for one sample, on the CPU, for the table of MACs. None: no table."""
        return None

    # ---- For afterwards: evaluate.py, predict.py and export.py ----

    console_format = ".csv"
    """How predict.py prints rows: `.csv`, `.jsonl`, or `.txt` for their texts alone."""

    def reopen(self, state: dict[str, Any]) -> None:
        """Runs first, with what `state_dict` gave: take what `build_model` needs from the data."""

    def build_other_dataset(self) -> Dataset[Any]:
        """What to score of a `--task.data` that the run never saw."""
        return self.build_dataset(self.validation_splits()[0])

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        """A row for each input, or the error that says why not."""
        raise UsageError(f"predict.py needs a method `predict` in {type(self).__name__}.")

    def describe_export(self, model: nn.Module) -> Export:
        example = self.example_input()
        if not isinstance(example, Tensor) or not example.is_floating_point():
            raise UsageError(
                f"this format needs {type(self).__name__}.example_input to give a float tensor, "
                "or a method `describe_export`. --format safetensors needs neither."
            )
        return Export(model, lambda size: torch.randn(size, *example.shape[1:]))

    def save_for_hub(self, model: nn.Module, folder: Path) -> nn.Module:
        """Write a folder that timm or transformers loads, and return the model loaded from it.

        The default is for a model of transformers, with the task's `tokenizer` or `processor`.
        """
        readers = [getattr(self, name, None) for name in ("tokenizer", "processor")]
        parts: list[Any] = [model, *(each for each in readers if each is not None)]
        if not hasattr(model, "save_pretrained"):
            raise UsageError("--format hub is for models of timm or transformers. Use safetensors.")
        if len(parts) == 1 and getattr(model, "main_input_name", None) == "input_ids":
            raise UsageError("--format hub needs the model's tokenizer as the task's `tokenizer`.")
        for part in parts:
            part.save_pretrained(folder)
        return parts[0].from_pretrained(folder)

    def save_adapter(self, model: nn.Module, folder: Path) -> nn.Module:
        """Write a folder that peft loads, and return the model loaded from it."""
        raise UsageError("--format adapter is for runs that trained with LoRA.")


class JointTask(Task):
    """For a loss that couples samples, such as a contrastive one. It sees the whole step at once,
    whatever the micro-batch size and the number of processes.

    Write `encode` and `joint_loss`, and leave `loss` as it is.
    """

    @abstractmethod
    def encode(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        """All that the loss needs, labels too, as tensors with a row for each sample.

        It may run twice on a batch, so it must change no state.
        """

    @abstractmethod
    def joint_loss(self, encoded: Mapping[str, Tensor], step: int) -> Loss:
        """The loss and its terms, from all of the step's rows, in order and in 32 bits.

        It runs once a step and alike on every rank, so it may also update a queue.
        """

    def loss(self, model: nn.Module, batch: Any, step: int) -> Loss:
        if hasattr(batch, "backward_loss"):  # in training, it brings the whole step's gradient
            return batch.backward_loss(partial(self.encode, model))
        return self.joint_loss(self.encode(model, batch), step)


@dataclass(frozen=True)
class Mean:
    """A mean over the batch's `count`, in place of a sum: `Mean(F.cross_entropy(...))`."""

    value: Tensor | float


@dataclass(frozen=True)
class Rows:
    """A value of `evaluate` with a row for each sample, for a metric that is no sum.

    `summarize` gets the rows of all samples, on the CPU and in the data set's order: as one tensor,
    or as one list, whose rows may be texts or of any shape.
    """

    tensor: Tensor | list[Any]


Loss = tuple[Tensor | Mean, Mapping[str, Tensor | Mean]]
Epoch = Sequence[Sequence[Sequence[int]]]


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
    muon_factor: float = 1
    """Muon's rate, as a multiple of AdamW's."""

    def lr_scales(self, lr: float) -> dict[str, float]:
        """The factors on `lr` that give each of the fast parts its rate."""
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
    chat: bool | None = None
    """None leaves it to the task."""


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


def pick_split(splits: Mapping[str, T], name: str) -> T:
    if name not in splits:
        raise UsageError(f"the data has no {name} split.")
    return splits[name]


def as_sum(value: Any, count: float) -> Any:
    """A `Mean` as the sum that it stands for, and anything else as it is."""
    if not isinstance(value, Mean):
        return value
    mean = torch.as_tensor(value.value)
    total = mean.to(torch.promote_types(mean.dtype, torch.float32)) * count
    return total if count else total.nan_to_num(0)  # a mean over nothing is NaN


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


def find_parts(dataset: Any) -> list[Any]:
    """A data set, and then those that it wraps, as a Subset or a ConcatDataset does."""
    parts, known = [dataset], {id(dataset)}
    for part in parts:
        own = getattr(part, "__dict__", {})
        for each in [*own.values(), *tree_leaves(own.get("datasets"))]:
            is_part = isinstance(each, Dataset) or hasattr(type(each), "set_step")
            if is_part and id(each) not in known:
                parts.append(each)
                known.add(id(each))
    return parts


def find_curricula(dataset: Any) -> list[Any]:
    """The parts that have a `set_step`. A wrapper comes last, and so has the last word."""
    return [part for part in reversed(find_parts(dataset)) if hasattr(part, "set_step")]


def set_step(dataset: Any, step: int) -> None:
    for part in find_curricula(dataset):
        part.set_step(step)


def _try(dataset: Any, index: int) -> None:
    dataset[index]
