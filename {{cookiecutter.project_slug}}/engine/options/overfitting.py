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
    epoch_length: int
    """That of all the data, so that the run keeps its length."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> Any:
        seed_cpu(self.seed, "overfit", place)
        return self.dataset[self.indices[place]]

    def take(self, start: int, count: int) -> list[int]:
        """As a SampleStream does, but round and round."""
        return [position % len(self) for position in range(start, start + count)]


def keep_first_samples(task: Task, dataset: Any, seed: int, samples: int) -> FixedSamples:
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
    return FixedSamples(dataset, list(indices), seed, stream.epoch_length)
