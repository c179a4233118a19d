"""Exact evaluation: every sample counts once, on any number of ranks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from utils.distributed import gather_objects
from utils.loading import iterate, to_device
from utils.metrics import widen
from utils.modules import eval_mode
from utils.parallel import unwrap_model
from utils.seeding import seed_device
from utils.signals import StopRequest


class Evaluates(Protocol):
    def count(self, batch: Any) -> float: ...
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]: ...
    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, float]: ...


@torch.no_grad()
def evaluate(
    task: Evaluates,
    model: nn.Module,
    loader: DataLoader[Any],
    autocast: Callable[[], AbstractContextManager[Any]],
    stop: StopRequest | None = None,
) -> dict[str, float] | None:
    """The task's metrics and `samples`, on every rank; None if any rank was told to stop."""
    model = unwrap_model(model)  # DDP would wait for ranks that have fewer batches
    device = next(model.parameters()).device
    totals: dict[str, Tensor] = {}
    stopped = False
    with eval_mode(model):
        for batch in iterate(loader):
            if stopped := bool(stop):
                break
            seed_device(device, "evaluate", batch.position)
            with autocast():
                sums = task.evaluate(model, to_device(batch.data, device))
            _add(totals, {**sums, "count": task.count(batch.data), "samples": batch.samples})

    shares = gather_objects(None if stopped else {k: v.cpu() for k, v in totals.items()})
    totals = {}
    for share in shares:
        if share is None:
            return None
        _add(totals, share)
    return {**task.summarize(totals), "samples": int(totals["samples"])}


def _add(totals: dict[str, Tensor], sums: Mapping[str, Tensor | float]) -> None:
    for key, value in sums.items():
        value = torch.as_tensor(value)
        value = widen(value) if value.is_floating_point() else value.long()
        totals[key] = totals.get(key, torch.tensor(0)) + value
