"""A few results that each checkpoint stores. Made again later, they show a changed model or data.

model   the model's outputs for a random input, which needs no data
val     what `evaluate` gives for a few samples of the first validation split
train   the same for a few training samples
batch   in place of `train` under FSDP2, where a pass gathers the whole model: those samples' batch

Beside them, `outline` has digests that do not depend on the weights, so that runs can be compared.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from config import Config
from engine.checks.probe import Probe, as_tensor, gpu_state, on_the_side, tensors_in
from engine.checks.samples import are_close
from engine.folder.code import digest_code
from engine.loop.evaluation import all_in_eval_mode
from tasks.base import Task, find_curricula
from utils.distributed import gather_objects, get_rank
from utils.files import short_hash
from utils.seeding import preserve_rng, seed_device
from utils.sharding import gathers_in_bf16
from utils.wrappers import is_sharded, unwrap_model

Results = dict[str, dict[str, Any]]
"""By part: `samples`, and for each of its `values` a few numbers."""

MOST_SAMPLES = 4
MOST_NUMBERS = 32
ROUNDINGS_ALLOWED = 10
NUMBERS = Tensor | np.ndarray | np.number | int | float

STORED_FOR = {"model": "model", "val": "val", "train": "train", "batch": "train"}
CHANGES = {
    "model": "the model gives other outputs",
    "val": "a few validation samples give another result",
    "train": "a few training samples give another result",
}


class Reference:
    """Every rank makes the same calls. They change nothing in the run."""

    def __init__(
        self, task: Task, model: nn.Module, datasets: Mapping[str, Any], batch_size: int = 1
    ) -> None:
        """`datasets` may have a `train` and a `val`."""
        self.task, self.model, self.datasets = task, unwrap_model(model), datasets
        self.samples = min(MOST_SAMPLES, batch_size)
        self.probe = Probe(task, self.model, datasets)  # which loads each sample only once
        self.repeatable: dict[str, list[str]] = {}
        self.shares_a_pass = False
        self.code: dict[str, str] = {}
        """Digests of the loss and the metrics, as their code was when the run started."""

    def measure(self) -> Results:
        results, measured = {}, self._measure_all(self.probe)
        if not self.repeatable:  # an unseeded generator would pass for a change
            again = self._measure_all(Probe(self.task, self.model, self.datasets))
            self.repeatable = {
                part: [key for key in values if self._agree(values[key], again[part].get(key, []))]
                for part, values in measured.items()
            }
        for part, values in measured.items():
            values = {key: values[key] for key in self.repeatable[part] if key in values}
            if values:
                results[part] = {"samples": self.samples, "values": values}
                if gathers_in_bf16(self.model):  # whoever compares in fp32 must allow for that
                    results[part]["rounding"] = self.probe.rounding
        return results | {"outline": self.outline}

    def _measure_all(self, probe: Probe) -> dict[str, dict[str, list[float]]]:
        def measure(part: str) -> dict[str, list[float]]:
            return self._measure(part, self.samples, probe)

        if not is_sharded(self.model) or not self.datasets:
            return {part: measure(part) for part in ["model", *self.datasets]}

        # If both parts run the same blocks, some ranks make one while the others make the other.
        if self.shares_a_pass:
            model, val, *_ = gather_objects(measure("val" if get_rank() % 2 else "model"))
        else:
            with _record_gathers(self.model) as for_model:
                model = measure("model")
            with _record_gathers(self.model) as for_val:
                val = measure("val")
            are_alike = gather_objects(for_model == for_val)
            self.shares_a_pass = len(are_alike) > 1 and all(are_alike)
        return {"model": model, "val": val, "batch": measure("batch")}

    @cached_property
    def outline(self) -> dict[str, str]:
        kinds = [type(module).__name__.removeprefix("FSDP") for module in self.model.modules()]
        outline = {"layers": short_hash(kinds), **self.code}
        with preserve_rng(), contextlib.suppress(Exception):
            samples = [
                self.probe.sample(split, n) for split in self.datasets for n in range(MOST_SAMPLES)
            ]
            values = [each for each in tree_leaves(samples) if isinstance(each, NUMBERS)]
            outline["samples"] = short_hash([_some_numbers(value) for value in values])
        return outline

    def find_changes(self, stored: Results) -> dict[str, str]:
        """The parts that no longer give what a checkpoint stored, each with an example."""
        changes = {}
        for part, what in STORED_FOR.items():
            if part not in stored or what not in ["model", *self.datasets]:
                continue
            before, rounding = stored[part]["values"], stored[part].get("rounding", 0)
            today = self._measure(part, stored[part]["samples"], self.probe)
            for key in before:
                if key in today and not self._agree(before[key], today[key], rounding):
                    changes[what] = f"{CHANGES[what]} ({key} {_example(before[key], today[key])})"
                    break
        return changes

    def _measure(self, part: str, samples: int, probe: Probe) -> dict[str, list[float]]:
        """Nothing, if the task has no example input or cannot evaluate such a batch."""
        values: dict[str, list[float]] = {}
        with (
            on_the_side(self.task, self.model),
            all_in_eval_mode(self.task, self.model),
            contextlib.suppress(Exception),
        ):
            compute = partial(_compute, probe, part)
            if part == "model":
                found = compute(None)
            else:
                found = probe.call(compute, STORED_FOR[part], range(samples)).values
            if gathers_in_bf16(self.model) and part != "batch":  # rounding may flip a right answer
                found = {key: value for key, value in found.items() if not _is_count(value)}
            values = {key: _some_numbers(value) for key, value in found.items()}
        return {key: numbers for key, numbers in values.items() if all(map(math.isfinite, numbers))}

    def _agree(self, first: list[float], second: list[float], rounding: float = 0) -> bool:
        share = min(0.1, ROUNDINGS_ALLOWED * max(rounding, self.probe.rounding))
        return are_close(first, second, share)


def _compute(probe: Probe, part: str, batch: Any) -> dict[str, Any]:
    """Nothing if it draws random numbers on a GPU, as another device would draw others."""
    seed_device(probe.device, "reference")
    before = gpu_state(probe.device)
    if part == "model":
        export = probe.task.describe_export(probe.model)
        values = {"output": export.module(export.make_batch(1).to(probe.device))}
    elif part == "batch":
        tensors = [tensor for tensor in tensors_in(batch) if tensor.numel()]
        values = {f"tensor {number}": tensor for number, tensor in enumerate(tensors)}
    else:
        values = probe.evaluate(batch)
    return values if gpu_state(probe.device) == before else {}


def _is_count(value: Any) -> bool:
    return all(number.is_integer() for number in _some_numbers(value))


def _some_numbers(value: Any) -> list[float]:
    tensor = as_tensor(value).flatten()
    stride = math.ceil(len(tensor) / MOST_NUMBERS) | 1  # odd, so as not to stay in one column
    return [float(f"{number:.6g}") for number in tensor[::stride].tolist()]


def _example(before: list[float], today: list[float]) -> str:
    if len(before) != len(today):
        return "has another size"
    old, new = max(zip(before, today, strict=True), key=lambda pair: abs(pair[0] - pair[1]))
    return f"was {old:.4g}, is {new:.4g}"


@contextlib.contextmanager
def _record_gathers(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The sharded modules that are called in this block, in their order."""
    called: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for module in filter(is_sharded, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.append(m)))
        yield called


def choose_datasets(cfg: Config, train_set: Any, val_sets: Mapping[str, Any]) -> dict[str, Any]:
    datasets = {"train": train_set, "val": next(iter(val_sets.values()))}
    if find_curricula(train_set):
        del datasets["train"]  # its samples are meant to change
    return {} if cfg.overfit else datasets


def create_reference(
    cfg: Config, task: Task, model: nn.Module, train_set: Any, val_sets: Mapping[str, Any]
) -> Reference:
    batch_size = min(cfg.micro_batch_size, cfg.eval_batch_size or cfg.micro_batch_size)
    reference = Reference(task, model, choose_datasets(cfg, train_set, val_sets), batch_size)
    reference.code = digest_code()
    return reference
