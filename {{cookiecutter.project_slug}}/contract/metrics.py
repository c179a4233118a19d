"""What `evaluate` returns must not depend on how the samples fall into batches."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch

from contract.probe import SAMPLES, Probe, Result
from contract.sums import MOST_SEEDS, differ, find_non_sums
from utils.modules import eval_mode
from utils.totals import ROWS_ADVICE, Rows


def check_evaluation(
    probe: Probe, batch_size: int = 4, samples: int = SAMPLES, most_seeds: int = MOST_SEEDS
) -> Iterator[str]:
    """It tries several batches, as a value such as a count of hits may be 0 in one."""
    problems: dict[str, str] = {}
    with torch.no_grad(), eval_mode(probe.model):
        for split in probe.task.validation_splits():
            for start in range(0, samples, batch_size):
                numbers = range(start, start + batch_size)
                problems = _check_batch(probe, split, numbers, most_seeds) | problems
                most_seeds = 1  # if it is random, one batch has taken long enough
    yield from problems.values()


def _check_batch(probe: Probe, split: str, numbers: range, most_seeds: int) -> dict[str, str]:
    @cache
    def measure(batch: Sequence[int], seed: int) -> Result:
        return probe.call(partial(probe.task.evaluate, probe.model), split, batch, seed)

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
                f"{key!r} of {name} does not add up across batches: {item}. It must return sums, "
                "never means. For a metric that is no sum, return Rows(tensor) with a row for "
                "each sample, and compute it in summarize()."
            )

    middle = len(numbers) // 2
    whole = measure(numbers, 0)
    halves = [measure(numbers[:middle], 1), measure(numbers[middle:], 2)]
    for key, value in whole.value.items():
        if isinstance(value, Rows) and not whole.is_random:
            rows = value.checked(key, len(numbers))
            first, second = (torch.as_tensor(half.value[key].tensor) for half in halves)
            pairs = [(rows[:middle], first), (rows[middle:], second)]
            if any(differ(*pair, probe.rounding) for pair in pairs):
                problems[key] = (
                    f"the Rows {key!r} of {name} depend on the other samples in their batch. "
                    "Return what belongs to each sample alone, such as its embedding, padded to "
                    "one fixed length. Rank and compare them in summarize()."
                )
    return problems
