"""Call a task's methods on a few samples, under a seed, as the loop would."""

import contextlib
import copy
import math
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_map_only

from engine.loop.evaluation import all_in_eval_mode
from engine.loop.model import build_model
from engine.loop.passes import preserve_buffers
from engine.loop.task import create_task
from tasks.base import Task
from tasks.settings import TaskSettings
from utils.errors import UnreadableSample, UsageError
from utils.reading.transfer import to_device
from utils.seeding import seed_cpu, seed_device, set_random_seed
from utils.sharding import gathers_in_bf16

MOST_TRIES = 1000
MOST_ITEMS_TO_COPY = 100_000
NOISY_LAYERS = (_BatchNorm, _DropoutNd, nn.MultiheadAttention)


@dataclass
class Result:
    value: Any
    count: float
    is_random: bool
    generators: object
    """The global generators' states afterwards. To compare two calls, see draws.py."""
    rounding: float
    """The share of a value that rounding may change."""


@dataclass
class Probe:
    task: Task
    model: nn.Module
    datasets: Mapping[str, Any]
    _samples: dict[tuple[str, int], Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def rounding(self) -> float:
        parameters = _all_modules(self.task, self.model).parameters()
        has_16_bits = any(parameter.element_size() < 4 for parameter in parameters)
        return 3e-2 if has_16_bits or gathers_in_bf16(self.model) else 1e-4

    def name(self, method: str) -> str:
        return f"{type(self.task).__name__}.{method}()"

    def sample(self, split: str, number: int) -> Any:
        """One from anywhere in the split, and the same at every call."""
        if (split, number) not in self._samples:
            # Cloned, as a copy of a view would hold the whole tensor that it is a row of.
            loaded = self.load(split, number)
            self._samples[split, number] = tree_map_only(Tensor, Tensor.clone, loaded)
        return copy.deepcopy(self._samples[split, number])

    def load(self, split: str, number: int) -> Any:
        dataset = self.datasets[split]
        indices = _some_indices(len(dataset))
        for place in range(number, number + MOST_TRIES):
            index = indices[place % len(indices)]
            seed_cpu("probe", index)
            with contextlib.suppress(UnreadableSample):
                return dataset[index]
        raise UsageError(f"too few of the {split} samples are readable.")

    def call(
        self, method: Callable[[Any], Any], split: str, numbers: Iterable[int], seed: int = 0
    ) -> Result:
        """Collate those samples, and call `method` with the batch."""
        samples = [self.sample(split, number) for number in numbers]
        seed_device(self.device, "probe", seed)
        before = _generator_states(self.device)
        batch = self.task.collate(samples)
        count = self.task.count(batch)
        value = method(to_device(batch, self.device))
        after = _generator_states(self.device)
        count = len(samples) if count is None else float(count)
        return Result(value, count, after != before, after, self.rounding)

    def loss(self, batch: Any) -> dict[str, Any]:
        with preserve_buffers(self.model):
            loss, terms = self.task.loss(self.model, batch, 0)
        return {**terms, "loss": loss}

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        with all_in_eval_mode(self.task, self.model):
            return self.task.evaluate(self.model, batch)


@cache
def _some_indices(length: int) -> list[int]:
    return random.Random(0).sample(range(length), min(length, MOST_TRIES))


def start_task(
    settings: TaskSettings, device: torch.device | str, seed: int
) -> tuple[Task, dict[str, Any]]:
    """A new task and its data sets, by the steps of train.py up to `build_model`."""
    set_random_seed(seed)
    task = create_task(copy.deepcopy(settings))
    datasets = {split: task.build_dataset(split) for split in ["train", *task.validation_splits()]}
    set_random_seed(seed)
    task.setup(torch.device(device))
    return task, datasets


def build_probe(settings: TaskSettings, device: torch.device | str = "cpu", seed: int = 0) -> Probe:
    """The model is in training mode, but for BatchNorm and dropout."""
    task, datasets = start_task(settings, device, seed)
    model = build_model(task).to(device).train()
    for module in _all_modules(task, model).modules():
        if isinstance(module, NOISY_LAYERS):
            module.training = False
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=0.02)  # a head of zeros would hide all before it
    return Probe(task, model, datasets)


def stand_in(task: Task) -> Task:
    """A copy with collections and meters of its own, in case `evaluate` gathers results there."""
    twin = copy.copy(task)
    vars(twin).update(_copy_of_gatherer(vars(task)))
    return twin


def _copy_of_gatherer(item: Any) -> Any:
    if isinstance(item, Tensor | np.ndarray):
        return copy.deepcopy(item) if math.prod(item.shape) <= MOST_ITEMS_TO_COPY else item
    if isinstance(item, list | set | deque):
        return copy.copy(item)
    if isinstance(item, dict) and len(item) <= MOST_ITEMS_TO_COPY:
        copied = copy.copy(item)
        copied.update({key: _copy_of_gatherer(value) for key, value in item.items()})
        return copied
    return copy.deepcopy(item) if hasattr(item, "reset") else item  # as in torchmetrics


def _all_modules(task: Task, model: nn.Module) -> nn.Module:
    """The model, and those that the task holds, such as a teacher."""
    return nn.ModuleList([model, *(m for m in vars(task).values() if isinstance(m, nn.Module))])


def _generator_states(device: torch.device) -> object:
    of_torch = [torch.get_rng_state()]
    if device.type != "cpu":
        of_torch.append(torch.get_device_module(device).get_rng_state(device))
    return (
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        [state.numpy().tobytes() for state in of_torch],
    )
