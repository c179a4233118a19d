"""BatchNorm's running statistics as one process would get them, on any number of processes.

Each micro-batch starts from the statistics that the step began with, and its change is noted. A
running average is linear, so all changes can then be replayed in the stream's order.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from utils.data import BatchPlan
from utils.errors import UsageError
from utils.loading import Passes, Step


class OrderedBatchNorm:
    """Stands in for `passes`, and sets the statistics after the step's last micro-batch."""

    def __init__(self, passes: Passes, model: nn.Module, plan: BatchPlan) -> None:
        self.passes, self.plan = passes, plan
        self.owners = find_statistics(model)
        self.sizes = [getattr(layer, name).numel() for layer, name in self.owners]

    def __call__(
        self, model: nn.Module, step: Step, counts: list[float], total_count: float
    ) -> Iterator[Any]:
        statistics = [getattr(layer, name) for layer, name in self.owners]
        device = statistics[0].device
        # Other layers, such as InstanceNorm, do not count their updates.
        counters = [
            layer.num_batches_tracked if isinstance(layer, _BatchNorm) else None
            for layer, _ in self.owners
        ]
        start = _flatten(statistics)
        calls_at_start = _read(counters, device, default=0)

        own = start.new_zeros(self.plan.accumulation_steps, len(start) + len(counters))
        for turn, item in enumerate(self.passes(model, step, counts, total_count)):
            yield item
            calls = _read(counters, device, default=1) - calls_at_start
            own[turn] = torch.cat([_flatten(statistics) - start, calls])
            _write(statistics, counters, start, calls_at_start)

        start, changes = self._gather(start, own)
        shifts, calls = changes.split([len(start), len(counters)], dim=1)
        weights = self._weights(calls.long(), calls_at_start)
        shift = (shifts * weights[:, _spread(tuple(self.sizes), device)]).sum(0)
        _write(statistics, counters, start + shift, calls_at_start + calls.long().sum(0))

    def _gather(self, start: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
        """One start for all ranks, and all their changes in the order of the micro-batches."""
        if self.plan.world_size == 1:
            return start, changes
        own = torch.cat([start, changes.flatten()])
        parts = [torch.empty_like(own) for _ in range(self.plan.world_size)]
        dist.all_gather(parts, own)
        by_turn = torch.stack([part[len(start) :].view_as(changes) for part in parts], dim=1)
        # The starts differ only if the model has run outside these passes, as for a GAN's critic.
        return parts[0][: len(start)], by_turn.flatten(0, 1)[: self.plan.micro_batches]

    def _weights(self, calls: Tensor, calls_at_start: Tensor) -> Tensor:
        """How much of each micro-batch's change the later ones leave."""
        momenta = tuple(getattr(layer, "momentum", 0.1) for layer, _ in self.owners)
        momentum = _on_device(momenta, calls.device)
        later_calls = calls.sum(0) - calls.cumsum(0)
        in_plain_mean = (calls_at_start + calls) / (calls_at_start + calls.sum(0)).clamp(min=1)
        return torch.where(momentum.isnan(), in_plain_mean, (1 - momentum) ** later_calls)


def find_statistics(model: nn.Module) -> list[tuple[Any, str]]:
    """Each running mean and variance, as its layer and its name."""
    return [
        (layer, name)
        for layer in model.modules()
        for name, _ in layer.named_buffers(recurse=False)
        if name in ("running_mean", "running_var")
    ]


@contextlib.contextmanager
def explain_small_batches() -> Iterator[None]:
    """Only a forward pass shows whether a layer gets a single value for each channel."""
    try:
        yield
    except ValueError as error:
        if "Expected more than 1 value per channel" not in str(error):
            raise
        raise UsageError(
            "a BatchNorm layer got one value for each channel, and cannot take statistics of that. "
            "Raise --micro_batch_size to 2 or more, or add --batch_norm frozen."
        ) from error


def _flatten(statistics: list[Tensor]) -> Tensor:
    flat = torch.cat([tensor.flatten() for tensor in statistics])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def _read(counters: list[Tensor | None], device: torch.device, default: int) -> Tensor:
    stand_in = torch.full((), default, device=device)
    return torch.stack([stand_in if counter is None else counter for counter in counters])


def _write(
    statistics: list[Tensor], counters: list[Tensor | None], values: Tensor, calls: Tensor
) -> None:
    parts = values.split([tensor.numel() for tensor in statistics])
    torch._foreach_copy_(statistics, list(map(Tensor.view_as, parts, statistics)))
    pairs = [(c, n) for c, n in zip(counters, calls.unbind(), strict=True) if c is not None]
    if pairs:
        torch._foreach_copy_([counter for counter, _ in pairs], [number for _, number in pairs])


# These two are cached, because a copy to the GPU would wait for it.


@functools.lru_cache(maxsize=1)
def _on_device(momenta: tuple[float | None, ...], device: torch.device) -> Tensor:
    """NaN stands for None, with which BatchNorm keeps a plain mean."""
    return torch.tensor([torch.nan if each is None else each for each in momenta], device=device)


@functools.lru_cache(maxsize=1)
def _spread(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """For each number among the statistics, the place of its tensor."""
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(device)
