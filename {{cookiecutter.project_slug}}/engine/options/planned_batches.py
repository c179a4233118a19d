"""The steps that a task's `epoch_batches` plans. They differ in size, and end with their epoch."""

import bisect
import itertools
import math
from collections.abc import Callable
from typing import Any

from engine.loop.orders import Order
from utils.errors import UsageError


class PlannedOrder(Order):
    """`plan_epoch` takes an epoch's number. Only the latest plan is kept."""

    def __init__(self, plan_epoch: Callable[[int], Any], first_epoch: Any) -> None:
        self.plan_epoch, self.take = plan_epoch, self._take
        self.epochs: list[list[int]] = []  # where each of its steps begins, and the last one ends
        self._open(0, first_epoch)

    def _open(self, epoch: int, steps: Any) -> None:
        sizes = [[len(indices) for indices in step] for step in steps if _has_batches(step)]
        if not sizes or len(sizes) != len(steps):
            raise UsageError(
                "epoch_batches() must give a list of steps, each a list of micro-batches, each a "
                "list of indices, as in [[[0, 5], [2]], [[1, 3, 4]]]. None of them may be empty."
            )
        if epoch == len(self.epochs):
            start = self.epochs[-1][-1] if epoch else 0
            self.epochs.append(list(itertools.accumulate(map(sum, sizes), initial=start)))
        self.epoch, self.sizes = epoch, sizes
        self.indices = [index for step in steps for indices in step for index in indices]

    def _reopen(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._open(epoch, self.plan_epoch(epoch))

    def _bounds_of(self, epoch: int) -> list[int]:
        while (new := len(self.epochs)) <= epoch:
            self._open(new, self.plan_epoch(new))
        return self.epochs[epoch]

    def _locate(self, position: int) -> tuple[int, int]:
        """The epoch, and the step within it, that has this position."""
        while self.epochs[-1][-1] <= position:
            self._bounds_of(len(self.epochs))
        epoch = bisect.bisect(self.epochs, position, key=lambda bounds: bounds[0]) - 1
        return epoch, bisect.bisect(self.epochs[epoch], position) - 1

    def passes_at(self, position: int) -> list[range]:
        epoch, step = self._locate(position)
        if self.epochs[epoch][step] != position:
            raise UsageError(
                "epoch_batches() no longer plans the steps that this run has made. Undo the "
                "change, or start a new run from these weights with --init_from."
            )
        self._reopen(epoch)
        bounds = itertools.accumulate(self.sizes[step], initial=position)
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    def _take(self, start: int, count: int) -> list[int]:
        self._reopen(self._locate(start)[0])
        offset = start - self.epochs[self.epoch][0]
        return [int(index) for index in self.indices[offset : offset + count]]

    def epoch_at(self, position: int) -> float:
        epoch, step = self._locate(position)
        return epoch + step / (len(self.epochs[epoch]) - 1)

    def steps_until(self, epochs: float, position: int, batch_size: int) -> int:
        def steps_before(epoch: int) -> int:
            return sum(len(self._bounds_of(earlier)) - 1 for earlier in range(epoch))

        whole, (epoch, step) = int(epochs), self._locate(position)
        part = math.ceil(round((epochs - whole) * (len(self._bounds_of(whole)) - 1), 6))
        return max(0, steps_before(whole) + part - steps_before(epoch) - step)

    @property
    def steps_per_epoch(self) -> float:
        return len(self.epochs[0]) - 1


def _has_batches(step: Any) -> bool:
    try:
        return len(step) > 0 and all(len(indices) for indices in step)
    except TypeError:
        return False
