"""`--overfit N`: train and validate on the same few samples, which a sound model memorises."""

import itertools
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import Dataset

from engine.loop.loading import is_opened_stream
from tasks.base import Task
from utils.data import SampleStream
from utils.errors import UsageError
from utils.seeding import seed_cpu

log = logging.getLogger(__name__)


@dataclass
class FixedSamples(Dataset[Any]):
    """Each sample is loaded under a seed of its own, so its augmentation never changes."""

    dataset: Any
    indices: list[int]
    seed: int

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> Any:
        seed_cpu(self.seed, "overfit", place)
        return self.dataset[self.indices[place]]


class RepeatingStream(SampleStream):
    """Goes round the few samples. An epoch keeps its length, and so the run keeps its own."""

    def __init__(self, samples: int, epoch_length: int) -> None:
        self.samples, self.epoch_length = samples, epoch_length

    def take(self, start: int, count: int) -> list[int]:
        return [position % self.samples for position in range(start, start + count)]


def keep_first_samples(
    task: Task, dataset: Any, seed: int, samples: int
) -> tuple[FixedSamples, SampleStream]:
    """The first different samples that the run would have trained on."""
    if is_opened_stream(dataset):
        dataset = list(itertools.islice(dataset.read(), samples))
    stream = SampleStream(partial(task.epoch_indices, dataset), seed)
    indices: dict[int, None] = {}
    for position in range(stream.epoch_length):
        indices[stream.take(position, 1)[0]] = None
        if len(indices) == samples:
            break
    else:
        raise UsageError(f"--overfit {samples}, but an epoch has only {len(indices)} samples.")
    log.warning("With --overfit, the validation metrics are of the %d training samples.", samples)
    few = FixedSamples(dataset, list(indices), stream.seed)
    return few, RepeatingStream(samples, stream.epoch_length)
