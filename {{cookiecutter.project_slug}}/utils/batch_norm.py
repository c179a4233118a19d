"""BatchNorm's running statistics as one process would get them, on any number of processes.

Each micro-batch starts from the statistics that the step began with, and its change is noted. A
running average is linear, so all changes can then be replayed in the stream's order.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .data import BatchPlan
from .distributed import distribute_bn

STATISTICS = ("running_mean", "running_var")

Passes = Callable[..., Iterator[Any]]
"""Yields this rank's micro-batches of one step, for a forward pass each."""


class OrderedBatchNorm:
    """Stands in for `passes`, and sets the statistics after the step's last micro-batch."""

    def __init__(
        self, passes: Passes, model: nn.Module, plan: BatchPlan, count: Any = None
    ) -> None:
        self.passes, self.plan, self.count = passes, plan, count
        self.layers = find_batch_norms(model)
        self.sizes = tuple(layer.running_mean.numel() * len(STATISTICS) for layer in self.layers)
        self.momenta = [Momentum(layer) for layer in self.layers]

    def __call__(self, *arguments: Any) -> Iterator[Any]:
        start, calls_at_start = self._read()
        widths = [len(start), len(self.layers), len(self.layers)]
        total = self.count(*arguments) if self.count else self.plan.micro_batches
        own = start.new_zeros(math.ceil(total / self.plan.replicas), sum(widths))
        self._reset_momenta()
        for turn, item in enumerate(self.passes(*arguments)):
            yield item
            values, counters = self._read()
            calls = counters - calls_at_start
            own[turn] = torch.cat([values - start, calls, self._share_kept(calls)])
            self._write(start, calls_at_start)
            self._reset_momenta()

        start, changes = self._gather(start, own)
        shifts, calls, kept = changes[:total].split(widths, dim=1)
        counters = calls_at_start + calls.long().sum(0)
        # Each change is weighed by the share of it that the later micro-batches keep.
        weights = torch.cat([kept[1:], torch.ones_like(kept[:1])]).flip(0).cumprod(0).flip(0)
        in_plain_mean = (calls_at_start + calls) / counters.clamp(min=1)
        is_plain_mean = _on_device(tuple(m.usual is None for m in self.momenta), start.device)
        weights = torch.where(is_plain_mean, in_plain_mean, weights)
        sizes = _on_device(self.sizes, start.device)
        weights = weights.repeat_interleave(sizes, dim=1, output_size=len(start))
        self._write(start + (shifts * weights).sum(0), counters)

    def _gather(self, start: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
        """One start for all ranks, and all their changes in the order of the micro-batches."""
        if self.plan.world_size == 1:
            return start, changes
        own = torch.cat([start, changes.flatten()])
        parts = [torch.empty_like(own) for _ in range(self.plan.world_size)]
        dist.all_gather(parts, own)
        by_turn = torch.stack([part[len(start) :].view_as(changes) for part in parts], dim=1)
        # The starts differ only if the model has run outside these passes, as for a GAN's critic.
        return parts[0][: len(start)], by_turn.flatten(0, 1)

    def _reset_momenta(self) -> None:
        for layer, momentum in zip(self.layers, self.momenta, strict=True):
            momentum.reset(layer.momentum)

    def _share_kept(self, calls: Tensor) -> Tensor:
        """How much of its old statistics each layer has kept through one micro-batch."""
        facts = tuple((m.usual or 0.0, m.other_calls, m.kept_by_others) for m in self.momenta)
        usual, other_calls, kept_by_others = _on_device(facts, calls.device).unbind(1)
        return (1 - usual) ** (calls - other_calls).clamp(min=0) * kept_by_others

    def _statistics(self) -> list[Tensor]:
        return [getattr(layer, name) for layer in self.layers for name in STATISTICS]

    def _read(self) -> tuple[Tensor, Tensor]:
        """All statistics in one row, and each layer's count of its updates."""
        values = torch.cat(self._statistics())
        counters = torch.stack([layer.num_batches_tracked for layer in self.layers])
        return values.to(torch.promote_types(values.dtype, torch.float32)), counters

    def _write(self, values: Tensor, counters: Tensor) -> None:
        statistics = self._statistics()
        torch._foreach_copy_(statistics, values.split([len(each) for each in statistics]))
        torch._foreach_copy_([each.num_batches_tracked for each in self.layers], counters.unbind())


class Momentum:
    """A hook that notes a layer's calls with another momentum, as SAM's second pass has."""

    def __init__(self, layer: _BatchNorm) -> None:
        self.reset(None)
        layer.register_forward_pre_hook(self)

    def reset(self, usual: float | None) -> None:
        self.usual = usual
        self.other_calls = 0
        self.kept_by_others = 1.0

    def __call__(self, layer: _BatchNorm, inputs: Any) -> None:
        if layer.training and layer.track_running_stats and layer.momentum != self.usual:
            self.other_calls += 1
            self.kept_by_others *= 1 - (layer.momentum or 0)


def keep_statistics_in_step(
    passes: Passes, model: nn.Module, plan: BatchPlan, count: Callable[..., int] | None = None
) -> Passes:
    """Other layers, such as InstanceNorm, do not count their updates. Theirs are averaged.

    If steps differ in size, `count` tells all ranks' micro-batches from the arguments of `passes`.
    """
    batch_norms = find_batch_norms(model)
    ordered = OrderedBatchNorm(passes, model, plan, count) if batch_norms else passes
    others = nn.ModuleList(layer for layer in find_norms(model) if layer not in batch_norms)

    def passes_then_average(*arguments: Any) -> Iterator[Any]:
        yield from ordered(*arguments)
        distribute_bn(others, "reduce")

    return passes_then_average if others else ordered


def find_norms(model: nn.Module) -> list[Any]:
    """The layers that have running statistics."""
    return [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]


def find_batch_norms(model: nn.Module) -> list[Any]:
    norms = [layer for layer in find_norms(model) if isinstance(layer, _BatchNorm)]
    return [layer for layer in norms if getattr(layer, "num_batches_tracked", None) is not None]


@functools.lru_cache(maxsize=8)  # because a copy to the GPU would wait for it
def _on_device(values: tuple[Any, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)
