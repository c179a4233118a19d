"""Data that can only be read in order: an IterableDataset, or a stream of Hugging Face `datasets`.

Each rank reads all of it in its main process, and hands its own samples to its workers to collate.
So there is one order, on any number of ranks and workers.
"""

import bisect
import contextlib
import io
import itertools
import logging
import operator
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from engine.checks.snapshots import take_snapshot
from engine.folder.progress import Progress
from engine.loop.orders import Order
from tasks.base import set_step
from utils.data import BatchPlan
from utils.distributed import gather_objects
from utils.errors import UsageError
from utils.files import short_hash
from utils.runs.signals import StopRequest
from utils.seeding import preserve_rng, seed_cpu

log = logging.getLogger(__name__)

HEAD = 32
"""So many samples tell whether two readings are the same."""
MOST_VALIDATION_SAMPLES = 1_000_000
SAMPLES_BETWEEN_MARKS, STEPS_BETWEEN_MARKS = 1024, 16
MOST_MARKS = 32  # enough for the steps that are loaded ahead, or taken back after a bad gradient
SECONDS_BETWEEN_REPORTS = 10
END = object()


class Stream:
    """Every rank must make it. `head` has its first samples, for the checks."""

    def __init__(self, dataset: Any, split: str) -> None:
        self.dataset, self.split = dataset, split
        self.length = operator.length_hint(dataset)  # 0 also if __len__ refuses, as a chain's may
        self.first_state = self.save()
        with preserve_rng():
            self.head = list(itertools.islice(self.read(), HEAD))
            if not self.head:
                raise UsageError(f"the {split} stream has no samples.")
            self.expect_on_all_ranks(digests := list(map(_digest, self.head)))
            if digests != list(map(_digest, itertools.islice(self.read(), HEAD))):
                raise UsageError(
                    f"the {split} stream gives other samples each time it is read, so no run could "
                    "be resumed. Let its __iter__ begin anew, and shuffle with the global "
                    "generators, or by a fixed seed and the number that set_epoch(epoch) is given."
                )
            if split != "train":
                self.length = self._count()

    def _count(self) -> int:
        limit = self.length or MOST_VALIDATION_SAMPLES + 1
        count = sum(1 for _ in itertools.islice(self.read(), limit))
        if count == limit and not self.length:
            raise UsageError(
                f"the {self.split} stream has not ended after {count - 1:,} samples. State a "
                "limit: give it a __len__, or use take(N) on a Hugging Face stream."
            )
        self.expect_on_all_ranks(count)
        return count

    def expect_on_all_ranks(self, value: object) -> None:
        if any(other != value for other in gather_objects(value)):
            raise UsageError(
                f"the {self.split} stream gives each process other samples. The loop shares them "
                "out itself, so take out its split by rank, such as split_dataset_by_node(), and "
                "give any shuffle a fixed seed."
            )

    def read(self) -> Iterator[Any]:
        """From its beginning, and the same whatever the run's seed is."""
        samples = self.begin(0, self.first_state)
        for position in itertools.count():
            seed_cpu(self.split, position)
            if (sample := next(samples, END)) is END:
                return
            yield sample

    def begin(self, epoch: int, state: bytes | None) -> Iterator[Any]:
        """Where `state` says, or else wherever the stream's own __iter__ does."""
        if state is not None and state is self.first_state:  # which may hold the first epoch
            self.dataset.load_state_dict(_unpack(state))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if state is not None and state is not self.first_state:
            self.dataset.load_state_dict(_unpack(state))
        yield from self.dataset

    def save(self) -> bytes | None:
        """None, unless it has a state of plain values and tensors."""
        with contextlib.suppress(Exception):
            torch.save(self.dataset.state_dict(), buffer := io.BytesIO())
            _unpack(buffer.getvalue())
            return buffer.getvalue()
        return None


class StreamOrder(Order):
    """The training stream, begun anew whenever it ends.

    Now and then it leaves a mark: the stream's state, and digests of the samples that came next. A
    checkpoint holds one. If that state does not lead to those samples, a resume replays the stream.
    """

    def __init__(self, stream: Stream, plan: BatchPlan, seed: int) -> None:
        self.stream, self.plan, self.seed, self.take = stream, plan, seed, self._take
        self.epoch_length = stream.length
        self.interval = max(SAMPLES_BETWEEN_MARKS, STEPS_BETWEEN_MARKS * plan.batch_size)
        self.marks: deque[dict[str, Any]] = deque(maxlen=MOST_MARKS)
        self.epoch_starts = [0]

    def follow(self, progress: Progress, stop: StopRequest) -> None:
        self.progress, self.stop = progress, stop
        self.first_step, self.first_position = progress.step, progress.position
        self._begin(0, 0, self.stream.first_state)

    def _begin(self, position: int, epoch: int, state: bytes | None) -> None:
        self.position, self.epoch, self.step = position, epoch, -1
        self.samples = self.stream.begin(epoch, state)

    def _read(self) -> Any:
        step = self.first_step + (self.position - self.first_position) // self.plan.batch_size
        if step != self.step:
            set_step(self.stream.dataset, max(0, step))
        self.step = step
        seed_cpu(self.seed, "stream", self.position)
        sample = next(self.samples, END)
        for state in (None, self.stream.first_state) if sample is END else ():
            # The second is for a stream that stays at its end, unless it is put back.
            self.samples = self.stream.begin(self.epoch + 1, state)
            seed_cpu(self.seed, "stream", self.position)
            if (sample := next(self.samples, END)) is not END:
                self.epoch += 1
                self.epoch_starts[self.epoch : self.epoch + 1] = [self.position]
                break
        if sample is END:
            raise UsageError("the train stream has ended, and is empty when it is read again.")
        self.position += 1
        return sample

    def _take(self, start: int, count: int) -> list[Any]:
        """It passes over those of the other ranks."""
        samples = []
        while self.position < start + count:
            self._leave_mark()
            sample = self._read()
            if len(digests := self.marks[-1]["digests"]) < HEAD:
                digests.append(_digest(sample))
            if self.position > start:
                samples.append(sample)
        return samples

    def _leave_mark(self) -> None:
        if not self.marks or self.position >= self.marks[-1]["position"] + self.interval:
            state = self.stream.save() if self.position else self.stream.first_state
            place = {"position": self.position, "epoch": self.epoch}
            self.marks.append({**place, "state": state, "digests": []})

    def epoch_at(self, position: int) -> float:
        """Without a length, the number of times that the stream has begun anew."""
        if self.epoch_length:
            return super().epoch_at(position)
        return float(max(0, len(self._starts_before(position)) - 1))

    def _starts_before(self, position: int) -> list[int]:
        if self.position < position:  # the step's last samples were another rank's
            with preserve_rng():
                self._take(position, 0)
        return self.epoch_starts[: bisect.bisect_left(self.epoch_starts, position)]

    def steps_until(self, epochs: float, position: int, batch_size: int) -> int:
        if epochs and not self.epoch_length:
            raise UsageError("the train stream has no __len__, so give the length in --steps.")
        return super().steps_until(epochs, position, batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        position = self.progress.position
        epoch_starts = self._starts_before(position) or [0]
        self._leave_mark()
        passed = [mark for mark in self.marks if mark["position"] + HEAD <= position]
        mark = passed[-1] if passed else self.marks[0]
        digests = mark["digests"][: position - mark["position"]]
        self.stream.expect_on_all_ranks(digests)
        return {**mark, "digests": digests, "epoch_starts": epoch_starts}

    def load_state_dict(self, mark: dict[str, Any]) -> None:
        self.marks.append(mark)
        self.epoch_starts, epoch = mark.pop("epoch_starts"), mark["epoch"]
        first_state = self.stream.first_state
        ways = [(mark["position"], epoch, mark["state"])] if mark["state"] else []
        ways += [(self.epoch_starts[epoch], epoch, first_state), (0, 0, first_state)]
        for way in dict.fromkeys(ways):
            self._begin(*way)
            self._replay(mark["position"], time.monotonic())
            if self.stop or all(_digest(self._read()) == digest for digest in mark["digests"]):
                self._replay(self.first_position, time.monotonic() + SECONDS_BETWEEN_REPORTS)
                self.position = self.first_position
                return
        raise UsageError(
            f"the train stream no longer gives the samples that it gave at {mark['position']:,}. "
            "Go back to the original data, or start a new run from these weights with --init_from."
        )

    def _replay(self, end: int, next_report: float) -> None:
        """A stop signal ends it, and then the run ends before it trains."""
        while self.position < end and not self.stop:
            if time.monotonic() >= next_report:
                log.info("Replaying the stream: sample %s of %s", f"{self.position:,}", f"{end:,}")
                next_report += SECONDS_BETWEEN_REPORTS
            self._read()


def _unpack(state: bytes) -> Any:
    return torch.load(io.BytesIO(state), weights_only=True)


def _digest(sample: Any) -> str:
    """Without private attributes, where a decoder keeps its address."""
    return short_hash([each for each in take_snapshot({"": sample}).items() if "._" not in each[0]])
