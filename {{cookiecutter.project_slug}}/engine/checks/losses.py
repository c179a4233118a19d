"""The loss, its terms and what `evaluate` gives must be sums over the batch, or say `Mean`."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch

from engine.checks.probe import Probe, for_comparing
from engine.checks.sums import LARGE, NEGLIGIBLE, Measure, differ, find_faults
from engine.loop.evaluation import all_in_eval_mode
from engine.loop.totals import ROWS_ADVICE, is_list_of_rows
from tasks.base import JointTask, Mean, Rows

log = logging.getLogger(__name__)

MEAN_ADVICE = (
    "Return Mean(value), from tasks.base, or a sum, as with reduction='sum'. In a sum, multiply "
    "a term that comes once for each batch, such as a penalty on weights, by the batch's count."
)
FAULTS = {
    "mean": f"is a mean, or has one as a term, but would be taken for a sum. {MEAN_ADVICE}",
    "grows": "grows faster than its batch. If it is a sum, take Mean() off it.",
    "weights": (
        "is a mean over something other than count(), such as tokens, pixels or class weights. Let "
        "count(batch) return what the mean divides by, or use reduction='sum'. All values are "
        "divided by that one count, so divide any other metric in summarize()."
    ),
    "function": "is no mean, but a function of one, such as an RMSE or a perplexity.",
    "padding": "depends on the longest sample of its batch. Mask the padding.",
    "shape": f"does not add up across batches, as its shape changes with the batch. {ROWS_ADVICE}",
}
FOR_LOSSES = "If its samples depend on each other, as in a contrastive loss, subclass JointTask."
FOR_METRICS = "Compute a metric that is no sum in summarize(), from sums or from Rows(tensor)."


def check_loss(probe: Probe, samples: int | None = None) -> list[str]:
    with for_comparing(probe):
        if not isinstance(probe.task, JointTask):
            measure = _measure_without_noise(probe, probe.loss, "train")
            return list(_describe(probe, "loss", find_faults(measure, samples), FOR_LOSSES))
        return [*_check_encode(probe, probe.task), *_check_joint_loss(probe, probe.task)]


def check_evaluation(probe: Probe, samples: int | None = None) -> list[str]:
    problems: list[str] = []
    with for_comparing(probe):
        for split in probe.task.validation_splits():
            measure = cache(partial(probe.call, probe.evaluate, split))
            problems += _describe(probe, "evaluate", find_faults(measure, samples), FOR_METRICS)
            problems += [
                f"the Rows {key!r} of {probe.name('evaluate')} depend on the other samples in "
                "their batch. Return what belongs to each sample alone, such as its embedding, in "
                "a list or padded to one fixed length. Rank and compare them in summarize()."
                for key in _find_coupled_rows(measure)
            ]
    return list(dict.fromkeys(problems))


def _measure_without_noise(probe: Probe, method: Callable[[Any], Any], split: str) -> Measure:
    """In eval mode if that ends the noise, as it does for transformers' attention dropout."""

    def in_eval_mode(batch: Any) -> Any:
        with all_in_eval_mode(probe.task, probe.model):
            return method(batch)

    measure, calm = (cache(partial(probe.call, each, split)) for each in (method, in_eval_mode))
    if not measure((0, 1), 0).is_random:
        return measure
    with contextlib.suppress(Exception):  # a model may give its loss only in training
        if not calm((0, 1), 0).is_random:
            return calm
    return measure


def _describe(probe: Probe, method: str, faults: Mapping[str, str], advice: str) -> Iterator[str]:
    if "count" in faults:
        yield (
            f"{probe.name('count')} does not add up: a batch counts other than its halves do. "
            "Count what the loss sums over, without padding."
        )
        return
    for key, fault in faults.items():
        name = probe.name(method) if key == method else f"{key!r} of {probe.name(method)}"
        if fault == "undecided":
            more = advice * ("balanc" not in key)  # which is meant to be for each micro-batch
            log.info("Note: %s depends on which samples share a micro-batch. %s", name, more)
        else:
            more = f" {advice}" if advice and fault in ("mean", "grows", "function") else ""
            yield f"{name} {FAULTS[fault]}{more}"


def _find_coupled_rows(measure: Measure) -> list[str]:
    """Those that are far from the same in a batch and in its halves, in both of two batches."""

    def is_coupled(key: str, four: tuple[int, ...]) -> bool:
        calls = [(four, 0), (four, 1), (four[:2], 0), (four[2:], 0)]
        whole, again, *halves = (torch.as_tensor(measure(*c).value[key].tensor) for c in calls)
        is_off = differ(whole[:2], halves[0], LARGE) or differ(whole[2:], halves[1], LARGE)
        return is_off and not differ(whole, again, NEGLIGIBLE)  # as an unseeded generator would

    result = measure((0, 1, 2, 3), 0)
    rows = {key: value for key, value in result.value.items() if isinstance(value, Rows)}
    keys = [] if result.is_random else [key for key in rows if not is_list_of_rows(rows[key])]
    return [key for key in keys if is_coupled(key, (0, 1, 2, 3)) and is_coupled(key, (4, 5, 6, 7))]


def _check_encode(probe: Probe, task: JointTask) -> Iterator[str]:
    def encode(batch: Any) -> dict[str, Rows]:
        with all_in_eval_mode(task, probe.model):
            return {key: Rows(rows) for key, rows in task.encode(probe.model, batch).items()}

    for key in _find_coupled_rows(cache(partial(probe.call, encode, "train"))):
        yield (
            f"{probe.name('encode')} couples its samples: a row of {key!r} depends on the rest of "
            "its micro-batch. Pad to one fixed length, or move that part into joint_loss()."
        )


def _check_joint_loss(probe: Probe, task: JointTask) -> Iterator[str]:
    """It need not add up, but a sum grows with the samples, where a mean stays as it is."""

    def compare(batch: Any) -> set[str]:
        encoded, values = task.encode(probe.model, batch), []
        for copies in (8, 64):
            with probe.keeping_state():
                repeated = {key: torch.cat([rows] * copies) for key, rows in encoded.items()}
                loss, terms = task.joint_loss(repeated, probe.step)
            named = {**terms, "joint_loss": loss}.items()
            values.append({k: float(value) for k, value in named if not isinstance(value, Mean)})
        few, many = values
        # Copies tie, so a count of hits does not grow either.
        keys = [key for key in few if abs(few[key]) > NEGLIGIBLE and not few[key].is_integer()]
        return {key for key in keys if 0 < many[key] / few[key] < 8 / 3}

    means = probe.call(compare, "train", range(4)).value
    for seed in range(1, 8):  # which noise will not pass
        means = means and means & probe.call(compare, "train", range(4), seed).value
    yield from _describe(probe, "joint_loss", dict.fromkeys(sorted(means), "mean"), "")
