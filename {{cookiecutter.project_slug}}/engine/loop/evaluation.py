"""Exact evaluation: every sample counts once, on any number of ranks."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import tqdm

from engine.loop.loading import SplitLoader
from engine.loop.totals import Totals
from tasks.base import Task
from utils.distributed import gather_objects, reduce_tensor
from utils.errors import UsageError, check_choice
from utils.modules import eval_mode
from utils.reading.transfer import to_device
from utils.runs.signals import StopRequest
from utils.seeding import seed_device
from utils.sharding import reshard
from utils.wrappers import is_sharded, unwrap_model

Autocast = Callable[[], AbstractContextManager[Any]]


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    """The task's metrics, and `samples`."""
    totals: dict[str, Any]
    """What the task's `summarize` was given."""


@torch.no_grad()
def evaluate(
    task: Task,
    model: nn.Module,
    loader: SplitLoader,
    autocast: Autocast,
    stop: StopRequest | None = None,
    show_progress: bool = False,
    bitwise: bool = False,
) -> Evaluation | None:
    """The same on every rank; None if any rank was told to stop.

    With `bitwise`, even the last bit is the same on any number of ranks.
    """
    model = unwrap_model(model)  # DDP would wait for ranks that have fewer batches
    device = next(model.parameters()).device
    hide_bar = None if show_progress else True  # None hides it unless there is a terminal
    own, stopped = Totals(in_order=bitwise), False
    with all_in_eval_mode(task, model):
        for batch in tqdm(loader, leave=False, disable=hide_bar):
            # The ranks of a sharded model can only leave together.
            stopped = reduce_tensor(bool(stop), "or") if is_sharded(model) else bool(stop)
            if stopped:
                break
            seed_device(device, "evaluate", batch.position)
            with autocast():
                values = task.evaluate(model, to_device(batch.data, device))
            if batch.samples:
                own.add_batch(values, batch.position, batch.samples, batch.count_with(task.count))
            own.skipped += len(batch.skipped)
    reshard(model)

    merged = Totals()
    for totals_of_rank in gather_objects(None if stopped else own.to_cpu()):
        if totals_of_rank is None:
            return None
        merged.merge(totals_of_rank)
    totals = merged.tensors()
    if not totals:
        raise UsageError("the validation data has no readable samples.")

    seed_device(device, "summarize")  # so that a metric that draws is the same on every rank
    metrics = {}
    for key, value in task.summarize(totals).items():
        if (size := torch.as_tensor(value).numel()) != 1:
            raise UsageError(f"the metric {key!r} has {size} values. Let summarize() give one.")
        metrics[key] = float(value)
    metrics["samples"] = int(totals["samples"])
    if merged.skipped:
        metrics["skipped"] = merged.skipped
    return Evaluation(metrics, totals)


def evaluate_splits(
    task: Task,
    model: nn.Module,
    loaders: Mapping[str, SplitLoader],
    autocast: Autocast,
    stop: StopRequest | None = None,
    bitwise: bool = False,
) -> dict[str, Evaluation] | None:
    """Each validation split's result, by its name; None if any rank was told to stop."""
    results = {}
    for split, loader in loaders.items():
        result = evaluate(task, model, loader, autocast, stop, bitwise=bitwise)
        if result is None:
            return None
        results[split] = result
    return results


def split_and_metric(name: str, splits: Collection[str]) -> tuple[str, str]:
    """`ood/loss` is the loss of the split `ood`. A metric without a split's name is of `val`."""
    split, _, metric = name.partition("/")
    return (split, metric) if metric and split in splits else ("val", name)


def find_metric(results: Mapping[str, Evaluation], name: str) -> float:
    split, metric = split_and_metric(name, results)
    check_choice("best_metric, by the task's summarize():", metric, results[split].metrics)
    return results[split].metrics[metric]


@torch.no_grad()
def preview(task: Task, model: nn.Module, autocast: Autocast) -> Mapping[str, Any]:
    """The task's examples of what the model does, always under one seed. Call it on every rank."""
    model = unwrap_model(model)
    seed_device(next(model.parameters()).device, "preview")
    # Generation changes its shapes at every call, and each would be compiled anew.
    with all_in_eval_mode(task, model), autocast(), torch.compiler.set_stance("force_eager"):
        examples = task.preview(model)
    reshard(model)
    return examples


def all_in_eval_mode(task: Task, model: nn.Module) -> AbstractContextManager[None]:
    """The model, and the modules in the task's `extra_state`, such as a teacher."""
    others = [item for item in task.extra_state().values() if isinstance(item, nn.Module)]
    return eval_mode(nn.ModuleList([model, *others]) if others else model)
