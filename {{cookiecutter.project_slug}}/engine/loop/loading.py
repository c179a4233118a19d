"""Load batches under seeds that are made from their place in the data."""

import contextlib
import functools
import itertools
import logging
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from config import Config
from engine.loop.orders import Order
from tasks.base import Task, find_curricula
from utils.data import Draw, count_workers, create_loader, iterate, split_evaluation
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
    passes: int = 1
    """The step's forward passes on all ranks together, without fillers."""


class Job(NamedTuple):
    """One batch for a worker to make."""

    split: str
    draw: Draw
    step: int = 0
    """In training, the number of updates before its own."""
    samples: Any = None
    """Those of a stream, which has no indices."""


class _Batches(Dataset[Any]):
    """Makes each Job's batch under its own seed, so it is the same in any worker of any rank.

    A data set may make a batch in one go, in `load_batch`, if it `stands_in_for` `collate`.
    """

    def __init__(self, loaders: "Loaders", datasets: Mapping[str, Any]) -> None:
        self.loaders = loaders
        # For a stream, a worker only collates, perhaps by what set_step has set.
        self.datasets = {k: v for k, v in datasets.items() if not is_opened_stream(v)}
        train: Any = datasets.get("train")
        self.curricula = find_curricula(train.dataset if is_opened_stream(train) else train)

    def __getitem__(self, job: Job) -> Batch | UsageError:
        try:
            batch = self.make(job)
        except UsageError as error:
            return error  # if raised in a worker, it would come back wrapped in a traceback
        return Batch(batch.position, 0, batch.data) if job.draw.is_filler else batch

    def make(self, job: Job) -> Batch:
        position, indices, is_training = job.draw.position, job.draw.indices, job.split == "train"
        dataset: Any = self.datasets.get(job.split)
        collate, device = self.loaders.collate, self.loaders.world.device
        if type(dataset) is TensorDataset and collate is default_collate:
            # The same batch five times quicker, and nothing in it is random.
            return Batch(position, len(indices), list(dataset[torch.from_numpy(np.array(indices))]))
        seed_cpu(self.loaders.seed, "load" if is_training else "load for evaluation", position)
        for part in self.curricula:
            part.set_step(job.step)
        if getattr(type(dataset), "stands_in_for", None) is collate:
            with contextlib.suppress(UnreadableSample):
                data = dataset.load_batch(indices)
                if device.type == "cpu":  # its parts may leave work to their method `to`
                    data = to_device(data, device)
                return Batch(position, len(indices), data)

        skipped: dict[int, str] = {}
        samples = pickle.loads(job.samples) if isinstance(job.samples, bytes) else job.samples
        kept = samples = samples or self._fetch(dataset, indices, skipped)
        if skipped and not is_training:  # a replacement would be scored twice
            kept = [each for i, each in zip(indices, samples, strict=True) if i not in skipped]
        named = tuple((index, skipped[index]) for index in indices if index in skipped)
        # With none kept, the batch serves as a filler.
        return Batch(position, len(kept), collate(kept or samples), named)

    def _fetch(self, dataset: Any, indices: list[int], skipped: dict[int, str]) -> list[Any]:
        """All at once where the data set offers that, as torch's own loader does."""
        if hasattr(dataset, "__getitems__"):
            with contextlib.suppress(UnreadableSample):
                return dataset.__getitems__(indices)
        return [self._first_readable(dataset, index, skipped) for index in indices]

    def _first_readable(self, dataset: Any, index: int, skipped: dict[int, str]) -> Any:
        """The sample at `index`, or the next readable one: the same in every run."""
        for _ in range(MOST_UNREADABLE_IN_A_ROW):
            try:
                return dataset[index]
            except UnreadableSample as error:
                if not self.loaders.skip_unreadable:
                    raise UsageError(f"cannot read {error}. Mend or remove it.") from error
                reason = skipped[index] = str(error)
                index = (index + 1) % len(dataset)
        raise UsageError(f"{MOST_UNREADABLE_IN_A_ROW} samples in a row are unreadable; {reason}.")


@dataclass
class _Jobs:
    """A sampler that can be given other work."""

    jobs: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.jobs)


@dataclass
class SplitLoader:
    """The batches of one validation split, from a loader that serves all of them."""

    loader: Any
    split: str
    draws: list[Draw]
    dataset: Any

    def __len__(self) -> int:
        return len(self.draws)

    def __iter__(self) -> Iterator[Batch]:
        jobs = (Job(self.split, draw) for draw in self.draws)
        self.loader.sampler.jobs = self._read_stream() if is_opened_stream(self.dataset) else jobs
        return read_batches(self.loader)

    def _read_stream(self) -> Iterator[Job]:
        stream, position = self.dataset.read(), 0
        for draw in self.draws:
            if draw.is_filler:
                stream, position = self.dataset.read(), 0
            start, position = draw.position - position, draw.position + len(draw.indices)
            samples = list(itertools.islice(stream, start, start + len(draw.indices)))
            if len(samples) < len(draw.indices):
                raise UsageError(f"the {self.split} stream is shorter than when the run started.")
            yield Job(self.split, draw, samples=_pack(samples, self.loader.num_workers))


def _pack(samples: list[Any], workers: int) -> Any:
    """For the way to a worker, on which each tensor would take a file descriptor."""
    if not workers:
        return samples
    return pickle.dumps(tree_map_only(torch.Tensor, torch.clone, samples))  # a view has all rows


def is_opened_stream(dataset: Any) -> bool:
    """Without importing engine/options/streams.py."""
    return hasattr(type(dataset), "expect_on_all_ranks")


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

    def training(self, dataset: Any, order: Order, position: int, step: int = 0) -> Iterator[Step]:
        """One step after another from `position` on, without end."""
        ahead: deque[list[range]] = deque()  # the steps that the workers have begun
        rank, ranks, device = self.world.rank, self.world.world_size, self.world.device
        jobs = self._training_jobs(dataset, order, position, step, ahead)
        source = _Batches(self, {"train": dataset})
        batches = read_batches(create_loader(source, jobs, self.workers, device))
        while True:
            started = get_timepc()
            own, passes = [next(batches)], ahead.popleft()
            own += itertools.islice(batches, len(passes[rank + ranks :: ranks]))
            self.skipped.update(index for batch in own for index, _ in batch.skipped)
            if self.fill and len(own) * ranks < len(passes):
                own.append(own[-1]._replace(samples=0))
            yield Step(own, passes[-1].stop, get_timepc() - started, self.seed, device, len(passes))

    def _training_jobs(
        self, dataset: Any, order: Order, position: int, first_step: int, ahead: deque[list[range]]
    ) -> Iterator[Job]:
        for step in itertools.count(first_step):
            ahead.append(passes := order.passes_at(position))
            own = passes[self.world.rank :: self.world.world_size]
            for positions in own or passes[:1]:  # a rank with nothing to do needs a filler
                taken = order.take(positions.start, len(positions))
                if is_opened_stream(dataset):
                    draw = Draw(positions.start, list(positions))
                    yield Job("train", draw, step, _pack(taken, self.workers))
                else:
                    yield Job("train", Draw(positions.start, taken, is_filler=not own), step)
            position = passes[-1].stop

    def evaluation(
        self, datasets: Mapping[str, Any], batch_size: int, one_batch: bool = False
    ) -> dict[str, SplitLoader]:
        """This rank's share of each split. All have the same workers, so read one at a time."""
        shares, ranks = {}, self.world.world_size
        for split, dataset in datasets.items():
            length = dataset.length if is_opened_stream(dataset) else len(dataset)
            own = split_evaluation(length, batch_size, self.world.rank, ranks)
            if self.fill and len(own) * ranks * batch_size < length:  # another rank has one more
                own.append(Draw(0, [0], is_filler=True))
            shares[split] = own[:1] if one_batch else own
        workers = min(self.workers, max(map(len, shares.values())))
        loader = create_loader(_Batches(self, datasets), _Jobs(), workers, self.world.device)
        return {name: SplitLoader(loader, name, shares[name], datasets[name]) for name in datasets}

    def load(self, dataset: Dataset[Any], draw: Draw, step: int = 0) -> Batch:
        """One training batch, in this process."""
        return _Batches(self, {"train": dataset}).make(Job("train", draw, step))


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
