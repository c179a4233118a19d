"""Which samples make each step: all that the loop asks of an order, and the usual one."""

import math
from collections.abc import Callable
from typing import Any

from utils.data import BatchPlan, SampleStream


class Order:
    """Steps of `batch_size` indices, across the ends of epochs. A position counts samples."""

    def __init__(self, indices: SampleStream, plan: BatchPlan) -> None:
        self.plan, self.epoch_length = plan, indices.epoch_length
        self.take: Callable[[int, int], list[Any]] = indices.take
        """So many indices from a position on. A stream gives the samples themselves."""

    def passes_at(self, position: int) -> list[range]:
        """The positions in each forward pass, on any rank, of the step that begins here."""
        size = self.plan.micro_batch_size * self.plan.devices_per_process
        end = position + self.plan.batch_size
        return [range(start, min(start + size, end)) for start in range(position, end, size)]

    def epoch_at(self, position: int) -> float:
        return position / self.epoch_length

    def steps_until(self, epochs: float, position: int, batch_size: int) -> int:
        samples = round(epochs * self.epoch_length, 6)  # 1.1 * 100 is a hair above 110
        return max(0, math.ceil((samples - position) / batch_size))

    @property
    def steps_per_epoch(self) -> float:
        """0 if it is not known."""
        return self.epoch_length / self.plan.batch_size
