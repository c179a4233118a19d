"""What `evaluate` returns must not depend on how the samples fall into batches."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch

from engine.checks.probe import Probe, Result
from engine.checks.sums import MOST_SEEDS, differ, find_means, find_non_sums, more_pairs
from engine.loop.totals import ROWS_ADVICE, check_rows
from tasks.base import Rows

SUMS_ADVICE = (
    "It must return sums, never means. For a metric that is no sum, return Rows(tensor) with a row "
    "for each sample, and compute it in summarize()."
)


def check_evaluation(probe: Probe) -> Iterator[str]:
    problems: dict[str, str] = {}
    for split in probe.task.validation_splits():
        measure = partial(probe.call, probe.evaluate, split)
        with torch.no_grad():
            is_random = measure(range(4)).is_random
        for key in find_means(measure) if is_random else ():
            problems[key] = f"{key!r} of {probe.name('evaluate')} has a mean in it. {SUMS_ADVICE}"
        problems = check_batch(probe, split, range(4), MOST_SEEDS) | problems
        for numbers in () if is_random else more_pairs():
            problems = check_batch(probe, split, numbers) | problems
    yield from problems.values()


@torch.no_grad()
def check_batch(
    probe: Probe, split: str, numbers: Sequence[int], most_seeds: int = 1
) -> dict[str, str]:
    """The problems, by the key that has them."""
    numbers = tuple(numbers)

    @cache
    def measure(batch: Sequence[int], seed: int) -> Result:
        return probe.call(probe.evaluate, split, batch, seed)

    name, problems = probe.name("evaluate"), {}
    for key, item in find_non_sums(measure, numbers, most_seeds).items():
        if key == "count":
            problems[key] = (
                f"{probe.name('count')} does not add up: {item}. Count what the loss sums over, "
                "without padding."
            )
        elif item.changes_shape:
            problems[key] = (
                f"{key!r} of {name} does not add up across batches, as its shape changes with the "
                f"batch. {ROWS_ADVICE} Or else give it one fixed shape."
            )
        else:
            problems[key] = (
                f"{key!r} of {name} does not add up across batches: {item}. {SUMS_ADVICE}"
            )

    middle = len(numbers) // 2
    whole = measure(numbers, 0)
    halves = [measure(numbers[:middle], 1), measure(numbers[middle:], 2)]
    for key, value in whole.value.items():
        if isinstance(value, Rows) and not whole.is_random:
            rows = check_rows(value, key, len(numbers))
            first, second = (torch.as_tensor(half.value[key].tensor) for half in halves)
            pairs = [(rows[:middle], first), (rows[middle:], second)]
            if any(differ(*pair, probe.rounding) for pair in pairs):
                problems[key] = (
                    f"the Rows {key!r} of {name} depend on the other samples in their batch. "
                    "Return what belongs to each sample alone, such as its embedding, padded to "
                    "one fixed length. Rank and compare them in summarize()."
                )
    return problems
