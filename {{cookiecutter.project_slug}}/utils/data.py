"""Batch arithmetic, the samples that each rank gets, and their way to the device."""

import functools
import logging
import math
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableSequence,
    Sequence,
)
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .errors import UsageError
from .seeding import derive_seed, preserve_rng, seed_cpu

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchPlan:
    """How a step of `batch_size` samples is cut into micro-batches, and shared among the ranks."""

    batch_size: int
    micro_batch_size: int
    world_size: int = 1
    devices_per_process: int = 1
    """More than 1 under DataParallel, where one forward pass holds a micro-batch for each."""

    @property
    def replicas(self) -> int:
        return self.world_size * self.devices_per_process

    @property
    def micro_batches(self) -> int:
        return self.batch_size // self.micro_batch_size

    @property
    def is_even(self) -> bool:
        return self.micro_batches % self.replicas == 0

    @property
    def accumulation_steps(self) -> int:
        """The forward passes of the busiest rank."""
        return math.ceil(self.micro_batches / self.replicas)

    def passes(self, rank: int) -> list[range]:
        """The offsets within a step that each of this rank's forward passes takes."""
        size = self.micro_batch_size * self.devices_per_process
        all_starts = range(0, self.batch_size, size)
        own_starts = all_starts[rank :: self.world_size]
        return [range(start, min(start + size, self.batch_size)) for start in own_starts]

    def __str__(self) -> str:
        passes = f"{self.accumulation_steps}"
        if not self.is_even:
            passes = f"{self.accumulation_steps - 1} or {passes}"
        unit = "processes" if self.devices_per_process == 1 else "GPUs"
        return (
            f"micro-batch {self.micro_batch_size} x accumulation {passes} "
            f"x {unit} {self.replicas} = {self.batch_size}"
        )


def plan_batches(
    batch_size: int,
    micro_batch_size: int,
    world_size: int = 1,
    *,
    accumulation_steps: int | None = None,
    devices_per_process: int = 1,
    given: Collection[str] = ("batch_size", "micro_batch_size"),
    even: bool = False,
) -> BatchPlan:
    """Fit the sizes to the hardware. Those named in `given` are the user's, and never change.

    `even` demands the same number of micro-batches on every rank, as SyncBatchNorm does.
    """
    replicas = world_size * devices_per_process
    if accumulation_steps is not None:
        passes = accumulation_steps * replicas
        if "batch_size" not in given:
            batch_size = micro_batch_size * passes
        elif "micro_batch_size" not in given and batch_size % passes == 0:
            micro_batch_size = batch_size // passes
        elif batch_size != micro_batch_size * passes:
            nearest = _multiples_near(batch_size, passes)
            if "micro_batch_size" in given:
                nearest = str(micro_batch_size * passes)
            raise UsageError(
                f"batch_size {batch_size} cannot be made of {accumulation_steps} accumulation "
                f"steps on {replicas} device(s). Use --batch_size {nearest}, or leave "
                "--accumulation_steps out."
            )

    # A size fits if it divides the batch into at least one micro-batch for each device.
    micro_batch_counts = range(replicas, batch_size + 1, replicas if even else 1)
    fitting = [batch_size // count for count in micro_batch_counts if batch_size % count == 0]
    if micro_batch_size not in fitting:
        if "micro_batch_size" in given or not fitting:
            raise _sizes_do_not_fit(batch_size, micro_batch_size, replicas, fitting, even)
        smaller = max(size for size in fitting if size < micro_batch_size)
        level = logging.INFO if smaller > 1 else logging.WARNING  # 1 is slow, and bad for BatchNorm
        message = "micro_batch_size shrinks from %d to %d, to fit batch_size %d on %d device(s)."
        log.log(level, message, micro_batch_size, smaller, batch_size, replicas)
        micro_batch_size = smaller
    return BatchPlan(batch_size, micro_batch_size, world_size, devices_per_process)


def _sizes_do_not_fit(
    batch: int, micro: int, replicas: int, fitting: list[int], even: bool
) -> UsageError:
    if batch % micro:
        cause = f"batch_size {batch} is not a multiple of micro_batch_size {micro}"
    elif batch // micro < replicas:
        cause = f"batch_size {batch} holds {batch // micro} micro-batch(es) of {micro}"
        cause += f", too few for {replicas} devices"
    else:
        cause = f"SyncBatchNorm needs the same number of micro-batches on all {replicas} devices"
    unit = micro * replicas if even else micro
    remedy = f"--batch_size {_multiples_near(max(batch, micro * replicas), unit)}"
    if fitting:
        nearest_two = sorted(fitting, key=lambda size: abs(size - micro))[:2]
        sizes = " or ".join(str(size) for size in sorted(nearest_two))
        remedy = f"--micro_batch_size {sizes}, or {remedy}"
    return UsageError(f"{cause}. Use {remedy}.")


def _multiples_near(number: int, unit: int) -> str:
    below = max(1, number // unit) * unit
    above = math.ceil(number / unit) * unit
    return str(below) if below == above else f"{below} or {above}"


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


@dataclass
class StreamSampler:
    """One rank's micro-batches, from the position `start` on, without end."""

    stream: SampleStream
    plan: BatchPlan
    rank: int = 0
    start: int = 0

    def __iter__(self) -> Iterator[Draw]:
        passes = self.plan.passes(self.rank)
        step_start = self.start
        while True:
            for offsets in passes:
                position = step_start + offsets.start
                yield Draw(position, self.stream.take(position, len(offsets)))
            step_start += self.plan.batch_size


def split_evaluation(
    length: int, batch_size: int, rank: int = 0, world_size: int = 1
) -> list[Draw]:
    """One rank's share of the batches that a single process would make. It may be empty."""
    draws = []
    for start in range(0, length, batch_size)[rank::world_size]:
        end = min(start + batch_size, length)
        draws.append(Draw(start, list(range(start, end))))
    return draws


def to_device(data: Any, device: torch.device) -> Any:
    """Move all tensors in a batch, which may be any nest of tuples, lists and dicts."""
    if isinstance(data, torch.Tensor):
        if device.type == "cuda" and data.is_cpu:
            return _copy_to_gpu(data, device)
        return data.to(device)
    if hasattr(data, "to"):  # such as a PackedSequence, or a tokenizer's output
        return data.to(device)
    if isinstance(data, Mapping):
        return {key: to_device(value, device) for key, value in data.items()}
    if isinstance(data, list | tuple):
        moved = [to_device(value, device) for value in data]
        is_named_tuple = hasattr(data, "_fields")
        return type(data)(*moved) if is_named_tuple else type(data)(moved)
    return data


def _copy_to_gpu(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On a stream of its own, so that the copy overlaps with what the GPU still has to do."""
    copying = _copy_stream(device)
    computing = torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        tensor = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)  # or the next copy could be given its memory too early
    return tensor


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
