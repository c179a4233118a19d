"""The loss, its terms and what `evaluate` gives must be sums over the batch, or say `Mean`."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from engine.checks.probe import Measure, Probe, as_tensor, for_comparing
from engine.checks.sums import LARGE, NEGLIGIBLE, differ, find_faults
from engine.loop.evaluation import all_in_eval_mode
from engine.loop.totals import ROWS_ADVICE
from tasks.base import JointTask, Mean, Rows

log = logging.getLogger(__name__)

FAULTS = {
    "mean": (
        "is a mean, or has one as a term, but would be taken for a sum. Return Mean(value), from "
        "tasks.base, or a sum, as with reduction='sum'. In a sum, multiply a term that comes once "
        "for each batch, such as a penalty on weights, by the batch's count."
    ),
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
FOR_LOSSES = "If it is a contrastive loss, or another that needs the whole batch, use JointTask."
FOR_METRICS = "Compute a metric that is no sum in summarize(), from sums or from Rows(tensor)."


def check_loss(probe: Probe, samples: int | None = None) -> Iterator[str]:
    with for_comparing(probe):
        if isinstance(probe.task, JointTask):
            yield from _check_encode(probe, probe.task)
            yield from _check_joint_loss(probe, probe.task)
        else:
            faults = find_faults(_measure_loss(probe), samples)
            yield from _describe(probe, "loss", faults, FOR_LOSSES)


def check_evaluation(probe: Probe, samples: int | None = None) -> Iterator[str]:
    with for_comparing(probe):
        for split in probe.task.validation_splits():
            measure = probe.measure(probe.evaluate, split)
            yield from _describe(probe, "evaluate", find_faults(measure, samples), FOR_METRICS)
            for key in _find_coupled_rows(measure):
                yield (
                    f"the Rows {key!r} of {probe.name('evaluate')} depend on the other samples in "
                    "their batch. Return what belongs to each sample alone, such as its embedding, "
                    "in a list or padded to one fixed length. Rank and compare them in summarize()."
                )


def _measure_loss(probe: Probe) -> Measure:
    """In eval mode if that ends the noise, as it does for transformers' attention dropout."""

    def in_eval_mode(batch: Any) -> dict[str, Any]:
        with all_in_eval_mode(probe.task, probe.model):
            return probe.loss(batch)

    measure, calm = probe.measure(probe.loss), probe.measure(in_eval_mode)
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
            log.info("Note: %s depends on which samples share a micro-batch. %s", name, advice)
        else:
            more = f" {advice}" if advice and fault in ("mean", "grows", "function") else ""
            yield f"{name} {FAULTS[fault]}{more}"


def _find_coupled_rows(measure: Measure) -> list[str]:
    """Those that are far from the same in a batch and in its halves, in both of two batches."""

    def is_coupled(key: str, four: tuple[int, ...]) -> bool:
        calls = [(four, 0), (four, 1), (four[:2], 0), (four[2:], 0)]
        whole, again, *halves = (as_tensor(measure(*call).values[key]) for call in calls)
        is_off = differ(whole[:2], halves[0], LARGE) or differ(whole[2:], halves[1], LARGE)
        return is_off and not differ(whole, again, NEGLIGIBLE)  # as an unseeded generator would

    result = measure((0, 1, 2, 3), 0)
    if result.is_random:
        return []
    keys = [key for key, value in result.values.items() if isinstance(value, Rows)]
    return [key for key in keys if is_coupled(key, (0, 1, 2, 3)) and is_coupled(key, (4, 5, 6, 7))]


def _check_encode(probe: Probe, task: JointTask) -> Iterator[str]:
    def encode(batch: Any) -> dict[str, Rows]:
        with all_in_eval_mode(task, probe.model):
            return {key: Rows(rows) for key, rows in task.encode(probe.model, batch).items()}

    for key in _find_coupled_rows(probe.measure(encode)):
        yield (
            f"{probe.name('encode')} couples its samples: a row of {key!r} depends on the rest of "
            "its micro-batch. Pad to one fixed length, or move that part into joint_loss()."
        )


def _check_joint_loss(probe: Probe, task: JointTask) -> Iterator[str]:
    """It need not add up, but a sum grows with the samples, where a mean stays as it is."""

    def find_means(batch: Any) -> dict[str, str]:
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
        return {key: "mean" for key in keys if 0 < many[key] / few[key] < 8 / 3}

    measure, four = probe.measure(find_means), (0, 1, 2, 3)
    for key, fault in measure(four, 0).values.items():
        if all(key in measure(four, seed).values for seed in range(8)):  # which noise will not pass
            yield from _describe(probe, "joint_loss", {key: fault}, "")
