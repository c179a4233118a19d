"""Find the values that do not add up: those of a batch differ from those of its two halves."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.checks.mean_losses import factors_on_means
from engine.checks.probe import Result
from tasks.base import Rows

NEGLIGIBLE = 1e-5  # however small the values are
TIES = 0.01  # the share of decisions, such as each pixel's argmax, that rounding may tip

# Random values are compared by their averages over several seeds.
MOST_SEEDS = 48
SEEDS_TO_ACCEPT, SHARE_TO_ACCEPT = 4, 0.05
SEEDS_TO_REJECT, STANDARD_ERRORS_TO_REJECT = 16, 6

MOST_SAMPLES = 256
SECONDS_FOR_MORE_SAMPLES = 5

Measure = Callable[[Sequence[int], int], Result]
"""Takes the numbers of a batch's samples and a seed, and gives a dict of values."""


@dataclass
class Comparison:
    """One value, for each seed: of the whole batch, and of its halves."""

    wholes: list[Tensor] = field(default_factory=list)
    firsts: list[Tensor] = field(default_factory=list)
    seconds: list[Tensor] = field(default_factory=list)

    @property
    def changes_shape(self) -> bool:
        return len({value.shape for value in self.wholes + self.firsts + self.seconds}) > 1

    @property
    def looks_like_a_mean(self) -> bool:
        whole, first, second = self._averages()
        return bool((2 * whole - first - second).norm() < 0.2 * (first + second).norm())

    def __str__(self) -> str:
        whole, first, second = (f"{float(value.sum()):.6g}" for value in self._averages())
        return f"a batch gives {whole}, and its halves give {first} and {second}"

    def adds_up(self, is_random: bool, rounding: float) -> bool | None:
        """None, if it takes more seeds to tell."""
        if self.changes_shape:
            return False
        whole, first, second = self._averages()
        size = float(first.norm() + second.norm())
        gap = float((whole - first - second).norm())
        if not math.isfinite(gap):
            return True  # nothing to compare; the trial run reports a loss that is not finite
        if all(torch.equal(value, value.round()) for value in (whole, first, second)):
            rounding = max(rounding, TIES)
        if not is_random:
            return gap <= rounding * size + NEGLIGIBLE

        seeds = len(self.wholes)
        if seeds < SEEDS_TO_ACCEPT:
            return None
        gaps = torch.stack(self.wholes) - torch.stack(self.firsts) - torch.stack(self.seconds)
        standard_error = float(gaps.std(0).norm()) / math.sqrt(seeds)
        if gap + 3 * standard_error <= SHARE_TO_ACCEPT * size + NEGLIGIBLE:
            return True
        is_beyond_chance = gap > STANDARD_ERRORS_TO_REJECT * standard_error
        return False if seeds >= SEEDS_TO_REJECT and is_beyond_chance else None

    def _averages(self) -> list[Tensor]:
        return [torch.stack(values).mean(0) for values in (self.wholes, self.firsts, self.seconds)]


def find_non_sums(
    measure: Measure,
    numbers: Sequence[int],
    most_seeds: int = MOST_SEEDS,
) -> dict[str, Comparison]:
    """Among the values, and `count`."""
    middle = len(numbers) // 2
    batches = [numbers, numbers[:middle], numbers[middle:]]
    comparisons: dict[str, Comparison] = defaultdict(Comparison)
    for attempt in range(most_seeds):
        results = [measure(batch, 3 * attempt + place) for place, batch in enumerate(batches)]
        whole, first, second = (_sums(result.value, result.count) for result in results)
        for key, value in whole.items():
            comparisons[key].wholes.append(value)
            comparisons[key].firsts.append(first.get(key, torch.zeros_like(value)))
            comparisons[key].seconds.append(second.get(key, torch.zeros_like(value)))
        is_random = any(result.is_random for result in results)
        rounding = results[0].rounding
        verdicts = {key: item.adds_up(is_random, rounding) for key, item in comparisons.items()}
        if None not in verdicts.values():
            break
    return {key: comparisons[key] for key, adds_up in verdicts.items() if adds_up is False}


@torch.enable_grad()
def find_means(measure: Measure) -> list[str]:
    """Those with a mean as a term, whose factor stays the same in a batch of twice the size.

    It goes by their graphs, so it also finds a small term that the noise would hide.
    """

    def factors(numbers: list[int], seed: int) -> dict[str, float]:
        values = measure(numbers, seed).value
        return {k: sum(factors_on_means(v)) for k, v in values.items() if isinstance(v, Tensor)}

    suspects = [key for key, factor in factors([0, 1], 0).items() if factor > 0]
    for seed in range(3) if suspects else ():  # a random count may be the same by chance
        once, twice = factors([0, 1], seed), factors([0, 1, 0, 1], seed)
        suspects = [key for key in suspects if once.get(key) == twice.get(key)]
    return suspects


def more_pairs() -> Iterator[list[int]]:
    """For what shows only in some samples, such as a hit or a rare label.

    Each batch is one pair twice over, so that it takes only one such sample.
    """
    deadline = time.monotonic() + SECONDS_FOR_MORE_SAMPLES
    for first in range(4, MOST_SAMPLES, 2):
        yield [first, first + 1] * 2
        if time.monotonic() > deadline:
            return


def differ(first: Tensor, second: Tensor, rounding: float) -> bool:
    if first.shape != second.shape:
        return True
    if not first.is_floating_point():
        return bool((first != second).sum() > TIES * first.numel())
    first, second = (value.detach().cpu().double().nan_to_num(0, 0, 0) for value in (first, second))
    return bool((first - second).norm() > rounding * first.norm() + NEGLIGIBLE)


def _sums(values: Mapping[str, Any], count: float) -> dict[str, Tensor]:
    sums = {key: value for key, value in values.items() if not isinstance(value, Rows)}
    sums["count"] = count
    return {key: torch.as_tensor(value).detach().cpu().double() for key, value in sums.items()}
