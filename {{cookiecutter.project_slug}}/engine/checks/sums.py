"""Find the values that are no sums over a batch, from batches with copies of the same few samples.

Copies leave BatchNorm, a balancing loss and any other average over the batch as they were, so those
pass. A fault is named only if the numbers fit it, and all that fits none is left undecided.
"""

import itertools
import math
import time
from collections.abc import Callable
from statistics import mode
from typing import Any, Literal

import torch
from torch import Tensor

from engine.checks.probe import Measure, as_tensor
from tasks.base import Rows

Fault = Literal["shape", "mean", "grows", "function", "weights", "padding", "undecided"]
Batch = tuple[int, ...]

NEGLIGIBLE = 1e-5  # however small the values are
TIES = 0.01  # the share of decisions, such as each pixel's argmax, that rounding may tip
LARGE = 0.05  # as a share of the value
FAR_OFF = 0.2
MOST_SAMPLES, MOST_SECONDS = 256, 2
SEEDS_TO_ACCEPT, SEEDS_TO_REJECT, MOST_SEEDS = 3, 16, 48
STANDARD_ERRORS_TO_REJECT = 6
INVERSES = [torch.square, torch.log, lambda psnr: 10 ** (-psnr / 10)]  # of what means are put into


class Value:
    """One of the values, or `count`, for any batch."""

    def __init__(self, measure: Measure, key: str) -> None:
        self.measure, self.key = measure, key

    def total(self, batch: Batch, seed: int = 0) -> Tensor:
        result = self.measure(batch, seed)
        value = result.count if self.key == "count" else result.values.get(self.key, 0)
        return as_tensor(value).cpu().double()

    def count(self, batch: Batch, seed: int = 0) -> float:
        return self.measure(batch, seed).count or math.nan  # with which no comparison holds

    def mean(self, batch: Batch) -> Tensor:
        return self.total(batch) / self.count(batch)


def find_faults(measure: Measure, samples: int | None) -> dict[str, Fault]:
    """For sound values and 8 samples it makes six small batches.

    More samples meet what shows in few, such as a rare label. None: as many as there is time for.
    """
    fours: list[Batch] = [(0, 1, 2, 3), (4, 5, 6, 7)]
    is_random, deadline = measure(fours[0], 0).is_random, time.monotonic() + MOST_SECONDS
    for a in () if is_random else range(8, MOST_SAMPLES if samples is None else samples, 4):
        if samples or time.monotonic() < deadline:
            fours += [(a, a + 1, a + 2, a + 3), (a, a + 1, a, a + 1)]
            for four in fours[-2:]:
                measure(four, 0)
    results = [measure(four, 0) for four in fours[: 1 if is_random else None]]
    keys = [key for each in results for key, v in each.values.items() if not isinstance(v, Rows)]
    faults = {key: _judge(Value(measure, key), fours) for key in dict.fromkeys(["count", *keys])}
    return {key: fault for key, fault in faults.items() if fault}


def _judge(value: Value, fours: list[Batch]) -> Fault | None:
    result = value.measure(fours[0], 0)
    if value.total(fours[0]).shape != value.total(fours[0][:2]).shape:
        return "shape"
    if result.is_random:
        return None if value.key == "count" else _judge_growth(value, MOST_SEEDS)
    # Finer than rounding, as an untrained model gives all samples nearly the same loss.
    rounding = result.rounding
    odd = [four for four in fours if not _adds_up(value, four, rounding / 30)]
    if not odd:
        return None
    if differ(value.total(odd[0]), value.total(odd[0], seed=1), rounding / 30):
        return _judge_growth(value, MOST_SEEDS)  # it draws from a generator of its own
    if value.key == "count":
        return "grows"
    pairs = [pair for four in odd[:2] for pair in itertools.combinations(four, 2)]
    if {_has_a_mean(value, pair, rounding) for pair in pairs[1:5]} - {None} == {True}:
        return "mean"
    if fault := _judge_growth(value, seeds=1):
        return fault
    if len(odd) > 1 and any(
        all(_undoes(value, four, undo) for four in odd[:2]) for undo in INVERSES
    ):
        return "function"
    verdicts = [each for a, b in pairs if (each := _judge_mixtures(value, a, b, rounding))]
    if len(verdicts) > 1 and verdicts.count(mode(verdicts)) >= 0.75 * len(verdicts):
        return mode(verdicts)
    return None if all(_adds_up(value, four, rounding) for four in odd) else "undecided"


def _adds_up(value: Value, four: Batch, rounding: float) -> bool:
    whole, first, second = (value.total(batch) for batch in (four, four[:2], four[2:]))
    if all(torch.equal(each, each.round()) for each in (whole, first, second)):
        rounding = max(rounding, TIES)
    return first.shape == second.shape and not differ(whole, first + second, rounding)


def _undoes(value: Value, four: Batch, undo: Callable[[Tensor], Tensor]) -> bool:
    """Whether the value adds up once `undo` is applied to its mean."""

    def gap(function: Callable[[Tensor], Tensor]) -> float:
        means = [function(value.mean(batch)) for batch in (four, four[:2], four[2:])]
        share = value.count(four[2:]) / value.count(four)
        off = _size(means[0] - means[1].lerp(means[2], share))
        return off / (_size(means[2] - means[1]) or math.nan)

    return gap(undo) < 0.01 * gap(torch.clone)


def _has_a_mean(value: Value, pair: Batch, rounding: float) -> bool | None:
    """Then k copies of the pair give k * sums + means. None if they give k * sums."""
    once, twice = value.total(pair), value.total(pair * 2)
    if not (means := _size(2 * once - twice)) > rounding * _size(once) + NEGLIGIBLE:
        return None
    if _size(value.total(pair * 4) - 3 * twice + 2 * once) > LARGE * means:
        return False
    # A small one could also be the smoothing of a ratio, as in a Dice loss. That mixes samples.
    apart = (value.total(pair[:1] * 2) + value.total(pair[1:] * 2)) / 2
    return means > LARGE * _size(once) or _size(once - apart) < 0.01 * means


def _judge_growth(value: Value, seeds: int) -> Fault | None:
    """Whether 16 samples give another value for each than 4 do, on average over the seeds."""
    verdicts: set[Fault] = set()
    for pair in [(0, 1), (2, 3)]:
        few, many = [], []
        for seed in range(seeds):
            few.append(value.total(pair * 2, seed) / value.count(pair * 2, seed))
            many.append(value.total(pair * 8, seed) / value.count(pair * 8, seed))
            small, large = _size(torch.stack(few).mean(0)), _size(torch.stack(many).mean(0))
            gaps = torch.stack(few) - torch.stack(many)
            gap, allowed = _size(gaps.mean(0)), FAR_OFF * max(small, large) + NEGLIGIBLE
            error = _size(gaps.std(0)) / math.sqrt(seed + 1) if seed else 0
            if not gap + error > allowed and seed + 1 >= min(seeds, SEEDS_TO_ACCEPT):
                return None
            is_sure = gap > max(allowed, STANDARD_ERRORS_TO_REJECT * error)
            if is_sure and seed + 1 >= min(seeds, SEEDS_TO_REJECT):
                verdicts.add("mean" if large < small else "grows")
                break
        else:
            return None
    return verdicts.pop() if len(verdicts) == 1 else None


def _judge_mixtures(value: Value, a: int, b: int, rounding: float) -> Fault | None:
    """How the mean moves from one sample's to the other's, as the second takes over the batch.

    In a sum it moves with the count. Other weights bend that line in one way, and a statistic of
    the batch in another, much as a parabola. Padding shifts all mixed batches alike.
    """
    start, middle, end = (value.mean(batch) for batch in [(a, a), (a, b), (b, b)])
    share = value.count((b, b)) / (value.count((a, a)) + value.count((b, b)))
    way, noise = end - start, rounding / 30 * _size(middle)
    bend = middle - start - share * way
    if not _size(bend) > noise:
        return None

    def tripled(part: float, times: float) -> float:
        return times * part / (times * part + 1 - part)

    weight = float(((middle - start) * way).sum() / way.square().sum())
    mixed = {1 / 3: value.mean((a, a, a, b)), 3: value.mean((a, b, b, b))}
    off_weights = off_parabola = 0.0
    for times, found in mixed.items():
        part = tripled(share, times)
        parabola = start + part * way + bend * part * (1 - part) / (share * (1 - share))
        off_parabola += _size(found - parabola)
        off_weights += _size(found - start - tripled(min(1, max(0, weight)), times) * way)
    if off_weights < 0.1 * off_parabola:
        return "weights"
    totals = value.total((a, a, a, b)) + value.total((a, b, b, b)), 4 * value.total((a, b))
    is_straight = _size(totals[0] - totals[1]) < 0.01 * _size(bend) * value.count((a, b))
    if is_straight:
        return "padding" if _size(bend) > LARGE * _size(middle) else None
    return "undecided" if off_weights > noise else None


def _size(values: Tensor) -> float:
    return float(values.norm())


def differ(one: Any, other: Any, rounding: float) -> bool:
    first, second = as_tensor(one).cpu(), as_tensor(other).cpu()
    if first.shape != second.shape:
        return True
    if not first.is_floating_point():
        return bool((first != second).sum() > TIES * first.numel())
    gap = _size((first.double() - second.double()).nan_to_num(0, 0, 0))
    return gap > rounding * (_size(first.double().nan_to_num(0, 0, 0)) + 0.1)
