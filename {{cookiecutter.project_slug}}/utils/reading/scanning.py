"""Call a function for every index of a data set, on all CPUs and with a progress bar."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from ..errors import UsageError
from ..launcher import cpus_per_process, find_launcher
from ..runs.signals import shield_children

log = logging.getLogger(__name__)

T = TypeVar("T")
CHUNK = 16
MOST_WORKERS = 16


def scan(
    function: Callable[[int], T], length: int, purpose: str, unit: str = "samples"
) -> Iterator[T | UsageError]:
    """The results in order. An error is a result too, so one bad sample hides no other."""
    workers = min(cpus_per_process(find_launcher()), MOST_WORKERS, length // (4 * CHUNK))
    loader = DataLoader(
        _Calls(function),
        CHUNK,
        sampler=range(length),
        num_workers=workers,
        collate_fn=list,
        generator=torch.Generator(),
    )
    log.info("%s: %s %s", purpose, f"{length:,}", unit)
    with shield_children():
        chunks = iter(loader)
    with tqdm(total=length, desc=purpose, leave=False, disable=None) as bar:
        for chunk in chunks:
            yield from chunk
            bar.update(len(chunk))


@dataclass
class _Calls(Dataset[Any]):
    function: Callable[[int], Any]

    def __getitem__(self, index: int) -> Any:
        try:
            return self.function(index)
        except UsageError as error:
            return error
        except Exception as error:  # of a kind that might not survive the way back from a worker
            return UsageError(f"sample {index} raises {type(error).__name__}: {error}")
