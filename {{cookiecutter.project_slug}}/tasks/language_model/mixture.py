"""`--task.mixture`: draw samples from several corpora, each with its share."""

import bisect
import itertools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from tasks.language_model.datasets import Pairs, Sample, Windows
from tasks.language_model.shuffling import Shuffled
from utils.seeding import derive_seed

log = logging.getLogger(__name__)

LARGEST_ERROR_OF_A_SHARE = 0.05

Part = Windows | Pairs


@dataclass
class Mixture(Dataset[Sample]):
    """The corpora's samples, one corpus after another. `draw_epoch` mixes them."""

    parts: dict[str, Part]
    weights: dict[str, float]

    def __post_init__(self) -> None:
        self.counts = self.count_samples()
        self.starts = list(itertools.accumulate(self.counts.values(), initial=0))
        self.shares = {name: w / sum(self.weights.values()) for name, w in self.weights.items()}
        self.description = " + ".join(
            f"{self.shares[name]:.6g} of {part.description}" for name, part in self.parts.items()
        )

    def count_samples(self) -> dict[str, int]:
        return {name: len(part) for name, part in self.parts.items()}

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
        scale = max(self.parts[n].epoch_length / w for n, w in self.weights.items())
        return {name: round(scale * self.weights[name]) for name in self.parts}

    def draw_epoch(self, generator: torch.Generator) -> Shuffled:
        return Interleaved(self, generator)


class HeldOutMixture(Mixture):
    """For scoring: as many samples as the weights allow with none twice, spread evenly."""

    def count_samples(self) -> dict[str, int]:
        scale = min(len(self.parts[name]) / weight for name, weight in self.weights.items())
        return {name: max(1, round(scale * weight)) for name, weight in self.weights.items()}

    def locate(self, index: int) -> tuple[str, int]:
        name, place = super().locate(index)
        return name, place * len(self.parts[name]) // self.counts[name]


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

    def item_at(self, place: int) -> int:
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
        passes, place = divmod(drawn, part.epoch_length)
        if number not in self.orders or self.orders[number][0] != passes:
            generator = torch.Generator().manual_seed(derive_seed(self.key, number, passes))
            self.orders[number] = passes, part.draw_epoch(generator)
        return self.orders[number][1][place]


def mix_corpora(corpora: dict[str, dict[str, Part]], weights: dict[str, float]) -> dict[str, Any]:
    """`train` and `val` go by the weights. `val_NAME` is all that one corpus holds out."""

    def parts(split: str) -> dict[str, Part]:
        return {name: splits[split] for name, splits in corpora.items()}

    train, val = Mixture(parts("train"), weights), HeldOutMixture(parts("val"), weights)
    for name, count in train.samples_in_an_epoch().items():
        passes = count / train.parts[name].epoch_length
        log.info("An epoch has %s samples of %s: %.3g pass(es).", f"{count:,}", name, passes)
        share, wanted = val.counts[name] / len(val), val.shares[name]
        if abs(share - wanted) > LARGEST_ERROR_OF_A_SHARE:
            log.info(
                "Too little is held out to follow the weights: %s has a share of %.2f in val/loss, "
                "not %.2f. Hold out more, or choose the best by --best_metric val_NAME/loss.",
                *(name, share, wanted),
            )
    splits = {"train": train, "val": val} | {f"val_{name}": val.parts[name] for name in corpora}
    if all("test" in own for own in corpora.values()):
        splits["test"] = HeldOutMixture(parts("test"), weights)
    return splits
