"""Running averages over batches and ranks, and the clock."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .distributed import gather_objects, get_rank, get_world_size

Number = Tensor | float


def widen(value: Number) -> Number:
    """`value` in the widest float of its device, so that long sums neither round nor overflow."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().float() if value.is_mps else value.detach().double()


class WeightedAvgStats:
    """Weighted averages by key. Tensors add up on their device, and are only read on demand."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Number, Number]] = {}

    def update(self, values: Mapping[str, tuple[Number, Number]]) -> None:
        """Add `{key: (average, weight)}`. An average over nothing is left out, even if NaN."""
        for key, (value, weight) in values.items():
            total = widen(value) * widen(weight)
            if isinstance(total, Tensor):
                total = torch.where(torch.as_tensor(weight) == 0, 0, total)
            elif weight == 0:
                total = 0.0
            self.add_sums({key: total}, weight)

    def add_sums(self, sums: Mapping[str, Number], weight: Number) -> None:
        """Add values that are already sums, each over `weight` things."""
        for key, value in sums.items():
            total, total_weight = self._totals.get(key, (0.0, 0))
            self._totals[key] = (widen(value) + total, widen(weight) + total_weight)

    def reset(self) -> None:
        self._totals.clear()

    @property
    def tuple_stats(self) -> dict[str, tuple[float, float]]:
        """This rank's `{key: (average, weight)}`, without the keys that have no weight."""
        return {key: (total / weight, weight) for key, (total, weight) in self._read() if weight}

    @property
    def stats(self) -> dict[str, float]:
        """This rank's averages."""
        return {key: average for key, (average, _) in self.tuple_stats.items()}

    @property
    def average_stats(self) -> dict[str, float]:
        """The averages over all ranks. Every rank must ask."""
        merged = WeightedAvgStats()
        merged._merge(self.state_dict()["ranks"])
        return merged.stats

    def state_dict(self) -> dict[str, Any]:
        """Every rank's totals. Every rank must ask."""
        return {"ranks": gather_objects(self._read())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._merge(state["ranks"][get_rank() :: get_world_size()])

    def _read(self) -> list[tuple[str, tuple[float, float]]]:
        return [(key, (float(total), float(n))) for key, (total, n) in self._totals.items()]

    def _merge(self, ranks: list[Any]) -> None:
        for totals in ranks:
            for key, (total, weight) in totals:
                self.add_sums({key: total}, weight)


def get_timepc(cuda_synchronize: bool = False) -> float:
    """Seconds on a steady clock; with `cuda_synchronize`, once the GPU has caught up."""
    if cuda_synchronize and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
