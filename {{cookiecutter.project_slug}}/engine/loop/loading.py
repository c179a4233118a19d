"""Load batches under seeds that are made from their place in the data."""

import contextlib
import functools
import itertools
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from config import Config
from tasks.base import Task
from utils.data import (
    BatchPlan,
    Draw,
    SampleStream,
    SeededBatches,
    StreamSampler,
    count_workers,
    create_loader,
    iterate,
    split_evaluation,
)
from utils.distributed import World
from utils.errors import UnreadableSample, UsageError
from utils.metrics import get_timepc
from utils.reading.transfer import to_device
from utils.seeding import seed_cpu

log = logging.getLogger(__name__)

MOST_UNREADABLE_IN_A_ROW = 100

_iterators_with_workers: weakref.WeakSet[Any] = weakref.WeakSet()


class Batch(NamedTuple):
    position: int
    """Of its first sample, in the training stream or the validation data. It keys the seeds."""
    samples: int
    """0 for a filler: a batch of weight zero, that keeps a rank in step with the others."""
    data: Any
    """What `collate` made, still on the CPU."""
    skipped: tuple[tuple[int, str], ...] = ()
    """The index of each unreadable sample, and what is wrong with it."""

    def count_with(self, count: Callable[[Any], float | None]) -> float:
        """What the loss is averaged over: the task's `count`, or the samples if that is None."""
        if not self.samples:
            return 0.0
        counted = count(self.data)
        return self.samples if counted is None else float(counted)


@dataclass
class Step:
    """This rank's part of one update."""

    micro_batches: list[Batch]
    end_position: int
    """Where in the stream the next step begins."""
    wait_seconds: float
    """How long the loader took to hand these over."""
    seed: int
    device: torch.device


@dataclass
class _Batches(SeededBatches):
    """Also passes over unreadable samples.

    A data set may make a batch in one go, in `load_batch`, if it `stands_in_for` `collate`.
    """

    unreadable: Literal["replace", "drop", "stop"]
    device: torch.device

    def __getitem__(self, draw: Draw) -> Batch | UsageError:
        if type(self.dataset) is TensorDataset and self.collate is default_collate:
            # The same batch five times quicker, and nothing in it is random.
            data = list(self.dataset[torch.from_numpy(np.array(draw.indices))])
            return Batch(draw.position, 0 if draw.is_filler else len(draw.indices), data)
        seed_cpu(*self.keys, draw.position)
        skipped: dict[int, str] = {}
        try:
            if getattr(type(self.dataset), "stands_in_for", None) is self.collate:
                with contextlib.suppress(UnreadableSample):
                    return self._load_in_one_go(draw)
            samples = self._fetch(draw.indices, skipped)
            kept = samples
            if skipped and self.unreadable == "drop":
                pairs = zip(draw.indices, samples, strict=True)
                kept = [sample for index, sample in pairs if index not in skipped]
            data = self.collate(kept or samples)  # with none kept, the batch serves as a filler
        except UsageError as error:
            return error  # if raised in a worker, it would come back wrapped in a traceback
        if draw.is_filler:
            return Batch(draw.position, 0, data)
        named = tuple((index, skipped[index]) for index in draw.indices if index in skipped)
        return Batch(draw.position, len(kept), data, named)

    def _load_in_one_go(self, draw: Draw) -> Batch:
        data = self.dataset.load_batch(draw.indices)
        if self.device.type == "cpu":  # its parts may leave work to their method `to`
            data = to_device(data, self.device)
        return Batch(draw.position, 0 if draw.is_filler else len(draw.indices), data)

    def _fetch(self, indices: list[int], skipped: dict[int, str]) -> list[Any]:
        """All at once where the data set offers that, as torch's own loader does."""
        if hasattr(self.dataset, "__getitems__"):
            with contextlib.suppress(UnreadableSample):
                return self.dataset.__getitems__(indices)
        return [self._first_readable(index, skipped) for index in indices]

    def _first_readable(self, index: int, skipped: dict[int, str]) -> Any:
        """The sample at `index`, or the next readable one: the same in every run."""
        for _ in range(MOST_UNREADABLE_IN_A_ROW):
            try:
                return self.dataset[index]
            except UnreadableSample as error:
                if self.unreadable == "stop":
                    raise UsageError(f"cannot read {error}. Mend or remove it.") from error
                last_reason = str(error)
                skipped[index] = last_reason
                index = (index + 1) % len(self.dataset)
        raise UsageError(
            f"{MOST_UNREADABLE_IN_A_ROW} samples in a row are unreadable; {last_reason}."
        )


@dataclass
class _Splits(Dataset[Any]):
    batches: dict[str, _Batches]

    def __getitem__(self, order: tuple[str, Draw]) -> Batch | UsageError:
        split, draw = order
        return self.batches[split][draw]


@dataclass
class SplitLoader:
    """The batches of one validation split, from a loader that serves all of them."""

    loader: Any
    draws: list[tuple[str, Draw]]

    def __len__(self) -> int:
        return len(self.draws)

    def __iter__(self) -> Iterator[Batch]:
        self.loader.sampler[:] = self.draws
        return read_batches(self.loader)


@dataclass
class Loaders:
    """Makes this rank's loaders. With `num_workers` auto, the device and the CPUs decide."""

    collate: Callable[[list[Any]], Any]
    world: World
    seed: int
    num_workers: int | Literal["auto"] = "auto"
    fill: bool = False
    """Give all ranks equally many batches, as FSDP2 needs, by adding fillers."""
    skip_unreadable: bool = True
    skipped: set[int] = field(default_factory=set)
    """The unreadable training samples that this rank has met."""

    @property
    def workers(self) -> int:
        return count_workers(self.num_workers, self.world)

    def cure_for_waiting(self) -> str:
        spare, more = self.world.cpus - 1, max(2, 2 * self.workers)
        if more <= spare and self.world.device.type == "cuda":
            return f"There are CPUs to spare, so try --num_workers {spare}."
        return (
            f"If the disk is slow, try --num_workers {more}. If decoding is, workers need CPUs, of "
            f"which this process has {self.world.cpus}: ask for more, as by sbatch --cpus-per-task."
        )

    def training(
        self, dataset: Dataset[Any], stream: SampleStream, plan: BatchPlan, position: int
    ) -> Iterator[Step]:
        """One step after another from `position` on, without end."""
        sampler = StreamSampler(stream, plan, self.world.rank, position)
        source = self._batches(dataset, "load", "replace")
        batches = read_batches(create_loader(source, sampler, self.workers, self.world.device))
        passes = len(plan.passes(self.world.rank))
        while True:
            started = get_timepc()
            micro_batches = list(itertools.islice(batches, passes))
            self.skipped.update(index for batch in micro_batches for index, _ in batch.skipped)
            if self.fill and passes < plan.accumulation_steps:
                filler = micro_batches[-1]._replace(samples=0)
                micro_batches.append(filler)
            position += plan.batch_size
            wait_seconds = get_timepc() - started
            yield Step(micro_batches, position, wait_seconds, self.seed, self.world.device)

    def evaluation(
        self, datasets: Mapping[str, Any], batch_size: int, one_batch: bool = False
    ) -> dict[str, SplitLoader]:
        """This rank's share of each split. All have the same workers, so read one at a time."""
        batches, draws = {}, {}
        for split, dataset in datasets.items():
            batches[split] = self._batches(dataset, "load for evaluation", "drop")
            own = self._own_draws(len(dataset), batch_size)
            draws[split] = [(split, draw) for draw in (own[:1] if one_batch else own)]
        longest = max(draws.values(), key=len)  # more workers than its batches would be idle
        loader = create_loader(_Splits(batches), longest.copy(), self.workers, self.world.device)
        return {split: SplitLoader(loader, draws[split]) for split in datasets}

    def _own_draws(self, samples: int, batch_size: int) -> list[Draw]:
        draws = split_evaluation(samples, batch_size, self.world.rank, self.world.world_size)
        all_batches = math.ceil(samples / batch_size)
        most_on_a_rank = math.ceil(all_batches / self.world.world_size)
        if self.fill and len(draws) < most_on_a_rank:
            draws.append(Draw(0, [0], is_filler=True))
        return draws

    def load(self, dataset: Dataset[Any], draw: Draw) -> Batch:
        """One training batch, in this process."""
        keys = (self.seed, "load")
        batch = _Batches(dataset, self.collate, keys, "replace", self.world.device)[draw]
        if isinstance(batch, UsageError):
            raise batch
        return batch

    def _batches(
        self, dataset: Dataset[Any], key: str, policy: Literal["replace", "drop"]
    ) -> _Batches:
        unreadable: Literal["replace", "drop", "stop"] = policy if self.skip_unreadable else "stop"
        return _Batches(dataset, self.collate, (self.seed, key), unreadable, self.world.device)


def read_batches(loader: DataLoader[Any]) -> Iterator[Batch]:
    """The loader's batches. It raises a worker's error, and names each unreadable sample once."""
    batches = iterate(loader)
    if loader.num_workers:
        _iterators_with_workers.add(batches)
    for batch in batches:
        if isinstance(batch, UsageError):
            raise batch
        for _, reason in batch.skipped:
            _warn_once(reason)
        yield batch


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning("Skipping the unreadable %s", reason)


def stop_workers() -> None:
    """For a process that lives on after its run: a traceback can keep the loaders alive."""
    for iterator in _iterators_with_workers:
        iterator._shutdown_workers()
    _warn_once.cache_clear()


def create_loaders(cfg: Config, task: Task, world: World, sharded: bool) -> Loaders:
    skip = cfg.unreadable == "skip"
    return Loaders(task.collate, world, cfg.seed, cfg.num_workers, sharded, skip)
