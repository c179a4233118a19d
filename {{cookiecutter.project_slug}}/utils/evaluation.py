"""Exact evaluation: every sample counts once, on any number of ranks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from utils.distributed import gather_objects, reduce_tensor
from utils.errors import UsageError
from utils.loading import iterate, to_device
from utils.metrics import widen
from utils.modules import eval_mode
from utils.parallel import unwrap_model
from utils.seeding import seed_device
from utils.sharding import is_sharded, reshard
from utils.signals import StopRequest


class Evaluates(Protocol):
    def count(self, batch: Any) -> float | None: ...
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]: ...
    def summarize(self, totals: Mapping[str, Tensor]) -> Mapping[str, Tensor | float]: ...
    def preview(self, model: nn.Module) -> Mapping[str, str]: ...


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    """The task's, and `samples`."""
    totals: dict[str, Tensor]


@torch.no_grad()
def evaluate(
    task: Evaluates,
    model: nn.Module,
    loader: DataLoader[Any],
    autocast: Callable[[], AbstractContextManager[Any]],
    stop: StopRequest | None = None,
    show_progress: bool = False,
) -> Evaluation | None:
    """The same on every rank; None if any rank was told to stop."""
    model = unwrap_model(model)  # DDP would wait for ranks that have fewer batches
    device = next(model.parameters()).device
    totals: dict[str, Tensor] = {}
    stopped = False
    with eval_mode(model):
        for batch in tqdm(
            iterate(loader), total=len(loader), leave=False, disable=None if show_progress else True
        ):
            # The ranks of a sharded model can only leave together.
            stopped = reduce_tensor(bool(stop), "or") if is_sharded(model) else bool(stop)
            if stopped:
                break
            seed_device(device, "evaluate", batch.position)
            with autocast():
                sums = task.evaluate(model, to_device(batch.data, device))
            if batch.samples:
                count = torch.tensor(batch.count_with(task.count), dtype=torch.float64)
                _add(totals, {**sums, "count": count, "samples": batch.samples})
            if batch.skipped:
                _add(totals, {"skipped": len(batch.skipped)})
    reshard(model)

    shares = gather_objects(None if stopped else {k: v.cpu() for k, v in totals.items()})
    totals = {}
    for share in shares:
        if share is None:
            return None
        _add(totals, share)
    skipped = {"skipped": int(totals.pop("skipped"))} if "skipped" in totals else {}
    if not totals:
        raise UsageError("the validation data has no readable samples.")
    metrics = {key: _number(key, value) for key, value in task.summarize(totals).items()}
    return Evaluation({**metrics, "samples": int(totals["samples"]), **skipped}, totals)


@torch.no_grad()
def preview(
    task: Evaluates, model: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]
) -> Mapping[str, str]:
    """The task's examples of what the model does, always under one seed. Every rank must ask."""
    model = unwrap_model(model)
    seed_device(next(model.parameters()).device, "preview")
    # Generation changes its shapes at every call, and each would be compiled anew.
    with eval_mode(model), autocast(), torch.compiler.set_stance("force_eager"):
        examples = task.preview(model)
    reshard(model)
    return examples


def _number(key: str, value: Tensor | float) -> float:
    if (size := torch.as_tensor(value).numel()) != 1:
        raise UsageError(
            f"the metric {key!r} has {size} values. The task's summarize() must turn the totals "
            "into single numbers."
        )
    return float(value)


def _add(totals: dict[str, Tensor], sums: Mapping[str, Tensor | float]) -> None:
    for key, value in sums.items():
        value = torch.as_tensor(value)
        value = widen(value) if value.is_floating_point() else value.long()
        totals[key] = totals.get(key, torch.tensor(0)) + value
