"""Call a task's methods on a few samples, under a seed, as the loop would."""

import contextlib
import copy
import math
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.loop.data import open_dataset
from engine.loop.evaluation import all_in_eval_mode
from engine.loop.loading import is_opened_stream
from engine.loop.model import build_model, finish_init
from engine.loop.passes import preserve_buffers
from engine.loop.task import create_task
from engine.loop.totals import is_list_of_rows
from engine.process.tf32 import without_tf32
from tasks.base import JointTask, Mean, Rows, Task, as_sum
from tasks.settings import TaskSettings
from utils.errors import UnreadableSample, UsageError
from utils.reading.transfer import to_device
from utils.seeding import preserve_rng, seed_cpu, seed_device, set_random_seed
from utils.sharding import gathers_in_bf16, reshard
from utils.wrappers import local_part

MOST_TRIES = 1000
MOST_ITEMS_TO_COPY = 100_000
NOISY_LAYERS = (_BatchNorm, _DropoutNd, nn.MultiheadAttention)


@dataclass
class Result:
    values: dict[str, Any]
    """Each Mean has become a sum."""
    count: float
    is_random: bool
    rounding: float
    """The share of a value that rounding may change."""


Method = Callable[[Any], Mapping[str, Any]]
Measure = Callable[[tuple[int, ...], int], Result]
"""Takes the numbers of a batch's samples and a seed."""


@dataclass
class Probe:
    task: Task
    model: nn.Module
    datasets: Mapping[str, Any]
    step: int = 0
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
        """One from anywhere in the split. It is loaded only once."""
        if (split, number) not in self._samples:
            self._samples[split, number] = self.load(split, number)
        return copy.deepcopy(self._samples[split, number])

    def load(self, split: str, number: int) -> Any:
        dataset = self.datasets[split]
        dataset = dataset.head if is_opened_stream(dataset) else dataset
        indices = _some_indices(len(dataset))
        for place in range(number, number + MOST_TRIES):
            index = indices[place % len(indices)]
            seed_cpu("probe", index)
            with contextlib.suppress(UnreadableSample):
                # Cloned, as a copy of a view would hold the whole tensor that it is a row of.
                return tree_map_only(Tensor, Tensor.clone, dataset[index])
        raise UsageError(f"too few of the {split} samples are readable.")

    def call(self, method: Method, split: str, numbers: Iterable[int], seed: int = 0) -> Result:
        """Collate those samples, and call `method` with the batch."""
        samples = [self.sample(split, number) for number in numbers]
        seed_device(self.device, "probe", seed)
        before = _generator_states(self.device)
        batch = self.task.collate(samples)
        count = self.task.count(batch)
        values = method(to_device(batch, self.device))
        after = _generator_states(self.device)
        count = len(samples) if count is None else float(count)
        sums = {key: as_sum(value, count) for key, value in values.items()}
        return Result(sums, count, after != before, self.rounding)

    def measure(self, method: Method, split: str = "train") -> Measure:
        return cache(partial(self.call, method, split))

    def loss(self, batch: Any) -> dict[str, Any]:
        try:
            with preserve_buffers(self.model), self.keeping_state():
                loss, terms = self.task.loss(self.model, batch, self.step)
        except RuntimeError:
            if torch.is_grad_enabled():
                raise
            with torch.enable_grad():  # as a gradient penalty or an attack needs
                values = self.loss(batch)
            self.model.zero_grad()
            return {key: _detach(value) for key, value in values.items()}
        return {**terms, "loss": loss}

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """joint_loss() may change what a checkpoint holds, so that is put back."""
        held = [self.task, *self.task.extra_state().values()]
        held = held if isinstance(self.task, JointTask) else []
        modules = nn.ModuleList(item for item in held if isinstance(item, nn.Module))
        others = [item for item in held if not isinstance(item, nn.Module)]
        states = [copy.deepcopy(item.state_dict()) for item in others]
        with preserve_buffers(modules), _keeping_attributes(modules):
            yield
        for item, state in zip(others, states, strict=True):
            item.load_state_dict(state)

    def evaluate(self, batch: Any) -> dict[str, Any]:
        """Without lists of rows, which may hold anything."""
        with all_in_eval_mode(self.task, self.model):
            values = self.task.evaluate(self.model, batch)
        return {key: value for key, value in values.items() if not is_list_of_rows(value)}


def as_tensor(value: Any) -> Tensor:
    return torch.as_tensor(value.tensor if isinstance(value, Rows) else value).detach()


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _detach(value: Any) -> Any:
    return Mean(as_tensor(value.value)) if isinstance(value, Mean) else as_tensor(value)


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
    task, datasets = start_task(settings, device, seed)
    model = build_model(task).to(device).train()
    finish_init(task, model, seed)
    opened = {split: open_dataset(dataset, split) for split, dataset in datasets.items()}
    return Probe(task, model, opened)


@contextlib.contextmanager
def on_the_side(task: Task, model: nn.Module) -> Iterator[None]:
    """Calls in this block leave no trace in a run. They are in fp32, which all devices do alike."""
    own = dict(vars(task))
    vars(task).update(_copy_of_gatherer(own))  # `evaluate` may gather its results there
    try:
        with (
            preserve_rng(),
            torch.no_grad(),
            without_tf32(),
            torch.compiler.set_stance("force_eager"),
            _keeping_attributes(_all_modules(task, model)),
        ):
            yield
    finally:
        vars(task).clear()
        vars(task).update(own)
        reshard(model)


@contextlib.contextmanager
def for_comparing(probe: Probe) -> Iterator[None]:
    """`on_the_side`, and without BatchNorm's and dropout's noise. No weight is all zeros."""
    weights = [local_part(p).data for p in probe.model.parameters() if p.is_floating_point()]
    zeros = [each for each in weights if not each.any()]  # such a head would hide all before it
    with on_the_side(probe.task, probe.model):
        for module in _all_modules(probe.task, probe.model).modules():
            module.training &= not isinstance(module, NOISY_LAYERS)
        seed_device(probe.device, "probe")
        try:
            for each in zeros:
                each.normal_(std=0.02)
            yield
        finally:
            for each in zeros:
                each.zero_()


@contextlib.contextmanager
def _keeping_attributes(root: nn.Module) -> Iterator[None]:
    """Such as a module's mode, a counter, or a buffer that is replaced by another."""
    before = {module: (dict(vars(module)), dict(module._buffers)) for module in root.modules()}
    try:
        yield
    finally:
        for module, (attributes, buffers) in before.items():
            vars(module).update(attributes)
            module._buffers.update(buffers)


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
    of_numpy = pickle.dumps(np.random.get_state())
    return random.getstate(), of_numpy, torch.get_rng_state().numpy().tobytes(), gpu_state(device)


def gpu_state(device: torch.device) -> list[int]:
    """Of its random generator."""
    if device.type == "cpu":
        return []
    return torch.get_device_module(device).get_rng_state(device).tolist()
