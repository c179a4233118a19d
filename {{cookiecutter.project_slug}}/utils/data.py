"""Batch arithmetic, the samples that each rank gets, and their loader."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .distributed import World
from .errors import UsageError
from .runs.signals import shield_children
from .seeding import derive_seed, preserve_rng, seed_cpu

MOST_DEFAULT_WORKERS = 32  # each holds two batches in shared memory


@dataclass(frozen=True)
class BatchPlan:
    """How a step of `batch_size` samples is cut into micro-batches, and shared among the ranks."""

    batch_size: int
    micro_batch_size: int
    world_size: int = 1
    devices_per_process: int = 1
    """More than 1 under DataParallel, where one forward pass holds a micro-batch for each."""

    def __post_init__(self) -> None:
        if self.batch_size % self.micro_batch_size or self.micro_batches < self.replicas:
            raise UsageError(
                f"batch_size {self.batch_size} must be a multiple of micro_batch_size "
                f"{self.micro_batch_size}, with one for each of {self.replicas} device(s)."
            )

    @property
    def replicas(self) -> int:
        return self.world_size * self.devices_per_process

    @property
    def micro_batches(self) -> int:
        return self.batch_size // self.micro_batch_size

    @property
    def accumulation_steps(self) -> int:
        """The forward passes of the busiest rank."""
        return math.ceil(self.micro_batches / self.replicas)

    def passes(self, rank: int) -> list[range]:
        """The offsets within a step that each of this rank's forward passes takes."""
        size = self.micro_batch_size * self.devices_per_process
        starts = range(0, self.batch_size, size)[rank :: self.world_size]
        return [range(start, min(start + size, self.batch_size)) for start in starts]


class SampleStream:
    """The training data as one endless list of indices: epoch after epoch, each in its own order.

    `order` makes an epoch from a generator keyed by (seed, epoch). Nothing is dropped or padded,
    so a position in the stream is all there is to save.
    """

    def __init__(self, order: Callable[[torch.Generator], Tensor | Iterable[int]], seed: int):
        self.order = order
        self.seed = seed
        self._epoch = 0
        self._indices = self._order_of(0)
        self.epoch_length = len(self._indices)
        if not self.epoch_length:
            raise UsageError("the training data has no samples.")

    def take(self, start: int, count: int) -> list[int]:
        indices: list[int] = []
        while len(indices) < count:
            epoch, offset = divmod(start + len(indices), self.epoch_length)
            if epoch != self._epoch:
                self._epoch = epoch
                self._indices = self._order_of(epoch)
            if len(self._indices) != self.epoch_length:
                raise UsageError("epoch_indices must give the same number of indices every epoch.")
            part = self._indices[offset : offset + count - len(indices)]
            indices += part.tolist() if isinstance(part, Tensor) else map(int, part)
        return indices

    def steps_until(self, epochs: float, position: int, batch_size: int) -> int:
        """The steps from `position` that it takes to finish `epochs`."""
        samples = round(epochs * self.epoch_length, 6)  # 1.1 * 100 is a hair above 110
        return max(0, math.ceil((samples - position) / batch_size))

    def _order_of(self, epoch: int) -> Tensor | Sequence[int]:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "epoch", epoch))
        with preserve_rng():
            seed_cpu(self.seed, "global epoch", epoch)  # in case `order` forgets its generator
            order = self.order(generator)
            if isinstance(order, Sequence) and not isinstance(order, MutableSequence):
                return order  # which may work out each index on demand
            is_array = hasattr(order, "shape")
            return torch.as_tensor(order if is_array else list(order))


class Draw(NamedTuple):
    """The sample indices of one batch, and the position of the first, which keys its seeds."""

    position: int
    indices: list[int]
    is_filler: bool = False


def draw_batches(stream: SampleStream, plan: BatchPlan, rank: int, start: int) -> Iterator[Draw]:
    """One rank's micro-batches, from the position `start` on, without end."""
    passes = plan.passes(rank)
    for step_start in itertools.count(start, plan.batch_size):
        for offsets in passes:
            position = step_start + offsets.start
            yield Draw(position, stream.take(position, len(offsets)))


def split_evaluation(
    length: int, batch_size: int, rank: int = 0, world_size: int = 1
) -> list[Draw]:
    """One rank's share of the batches that a single process would make. It may be empty."""
    starts = range(0, length, batch_size)[rank::world_size]
    return [Draw(start, list(range(start, min(start + batch_size, length)))) for start in starts]


@dataclass
class SeededBatches(Dataset[Any]):
    """Loads a whole batch under its own seed, so it is the same in any worker of any rank."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    keys: tuple[int | str, ...]

    def __getitem__(self, draw: Draw) -> Any:
        seed_cpu(*self.keys, draw.position)
        return draw, self.collate([self.dataset[index] for index in draw.indices])


def count_workers(wanted: int | Literal["auto"], world: World) -> int:
    if wanted != "auto":
        return wanted
    # On a CPU they would take cores from the model. A Mac starts each anew, at 0.4 GB apiece.
    if world.device.type != "cuda":
        return 0
    return min(MOST_DEFAULT_WORKERS, world.cpus - 1)


def create_loader(
    batches: Dataset[Any], draws: Iterable[Any], workers: int, device: torch.device
) -> DataLoader[Any]:
    """For a data set that makes a whole batch of each draw. Go through it with `iterate`."""
    if isinstance(draws, list):
        workers = min(workers, len(draws))
    return DataLoader(
        batches,
        batch_size=None,
        sampler=draws,
        collate_fn=_unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting it would draw from the global one
    )


def _unchanged(batch: Any) -> Any:
    return batch


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """As `iter`, but a stop signal does not reach the workers."""
    if not (loader.num_workers or loader.pin_memory):  # torch's iterator would only add time
        return (loader.dataset[draw] for draw in loader.sampler)
    with shield_children():
        return iter(loader)
