"""`--task.mixture`: draw samples from several corpora, each with its share."""

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import Dataset

from tasks.language_model.datasets import Pairs, Sample, SlidingWindows, Windows
from tasks.language_model.shuffling import Shuffled
from utils.seeding import derive_seed

Part = Windows | Pairs


@dataclass
class Mixture(Dataset[Sample]):
    """The corpora's samples, one corpus after another. `draw_epoch` mixes them."""

    parts: dict[str, Part]
    weights: dict[str, float]

    @cached_property
    def starts(self) -> list[int]:
        return list(itertools.accumulate(map(len, self.parts.values()), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Sample:
        name, own_index = self.locate(index)
        return self.parts[name][own_index]

    def locate(self, index: int) -> tuple[str, int]:
        """The corpus, and the index within it."""
        number = bisect.bisect_right(self.starts, index) - 1
        return list(self.parts)[number], index - self.starts[number]

    def samples_in_an_epoch(self) -> dict[str, int]:
        """An epoch lasts until every corpus has been gone through. Smaller ones begin again."""
        scale = max(samples_in_a_pass(self.parts[n]) / w for n, w in self.weights.items())
        return {name: round(scale * self.weights[name]) for name in self.parts}

    def draw_epoch(self, generator: torch.Generator) -> Shuffled:
        return Interleaved(self, generator)

    def describe(self) -> str:
        total = sum(self.weights.values())
        return " + ".join(
            f"{self.weights[name] / total:.6g} of {part.describe()}"
            for name, part in self.parts.items()
        )


class HeldOutMixture(Mixture):
    """For scoring: as many samples as the weights allow with none twice, spread evenly."""

    @cached_property
    def starts(self) -> list[int]:
        scale = min(len(self.parts[name]) / weight for name, weight in self.weights.items())
        counts = (max(1, round(scale * self.weights[name])) for name in self.parts)
        return list(itertools.accumulate(counts, initial=0))

    def locate(self, index: int) -> tuple[str, int]:
        name, place = super().locate(index)
        number = list(self.parts).index(name)
        count = self.starts[number + 1] - self.starts[number]
        return name, place * len(self.parts[name]) // count


class Interleaved(Shuffled):
    """An epoch's order, worked out on demand, so that any process finds any place in it.

    The corpora take turns evenly, which gives each batch the shares. No sample comes again
    before its corpus has been gone through.
    """

    def __init__(self, mixture: Mixture, generator: torch.Generator) -> None:
        self.parts, self.starts = list(mixture.parts.values()), mixture.starts
        self.counts = list(mixture.samples_in_an_epoch().values())
        self.key = int(torch.randint(2**62, (), generator=generator))
        self.orders: dict[int, tuple[int, Shuffled]] = {}

    def __len__(self) -> int:
        return sum(self.counts)

    def __getitem__(self, place: Any) -> Any:
        place = range(len(self))[place]
        if isinstance(place, range):
            return [self[each] for each in place]
        # The first corpus takes its places at even distances, and the others share the rest alike.
        places = len(self)
        for number, count in enumerate(self.counts):
            drawn = place * count // places
            if (place + 1) * count // places > drawn:
                return self.starts[number] + self._index_of(number, drawn)
            place, places = place - drawn, places - count
        raise AssertionError("the last corpus takes every place that is left")

    def _index_of(self, number: int, drawn: int) -> int:
        part = self.parts[number]
        passes, place = divmod(drawn, samples_in_a_pass(part))
        if number not in self.orders or self.orders[number][0] != passes:
            generator = torch.Generator().manual_seed(derive_seed(self.key, number, passes))
            self.orders[number] = passes, _draw_pass(part, generator)
        return self.orders[number][1][place]


def samples_in_a_pass(part: Part) -> int:
    return part.windows_in_an_epoch if isinstance(part, SlidingWindows) else len(part)


def _draw_pass(part: Part, generator: torch.Generator) -> Shuffled:
    if isinstance(part, SlidingWindows):
        return part.draw_epoch(generator)
    return Shuffled(range(len(part)), generator)
