"""The loss must be a sum over samples, of which none depends on another."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from contract.probe import Probe
from contract.sums import NEGLIGIBLE, ROUNDING, differ, find_non_sums
from tasks.base import JointTask
from utils.grad_cache import check_encoded
from utils.means import MEAN_ADVICE, is_a_mean

log = logging.getLogger(__name__)

# Four batches, of two first halves and two second halves.
CROSSED_BATCHES = [[0, 1, 2, 3], [0, 1, 4, 5], [6, 7, 2, 3], [6, 7, 4, 5]]
SEEDS_FOR_COUPLING = 4
COPIES = 8

COUPLING_ADVICE = (
    "The run would depend on the micro-batch size, and through that on the number of processes. "
    "For a contrastive loss or a statistic of the batch, subclass JointTask, whose joint_loss() "
    "sees the whole step. If it comes from padding, mask that."
)


def check_loss(probe: Probe) -> Iterator[str]:
    if isinstance(probe.task, JointTask):
        yield from _check_encode(probe, probe.task)
        yield from _check_joint_loss(probe, probe.task)
    else:
        yield from _check_plain_loss(probe)


def _check_plain_loss(probe: Probe) -> Iterator[str]:
    name = probe.name("loss")
    result = probe.call(probe.loss, "train", range(4))
    if result.is_random and is_a_mean(result.value["loss"], 4):  # noise could hide it below
        yield f"{name} returns a mean, or has one as a term. {MEAN_ADVICE}"
        return
    del result
    with torch.no_grad():
        non_sums = find_non_sums(partial(probe.call, probe.loss, "train"), range(4))
        seed = _find_seed_that_couples(probe)
        is_mixup = seed is not None and _mixes_at_random(probe, seed)

    if "count" in non_sums:
        yield (
            f"{probe.name('count')} does not add up: {non_sums.pop('count')}. Count what the loss "
            "sums over, without padding."
        )
    if is_mixup:
        _warn_of_mixup(name)
        non_sums = {key: item for key, item in non_sums.items() if item.looks_like_a_mean}

    loss = non_sums.pop("loss", None)
    if loss and loss.looks_like_a_mean:
        yield f"{name} returns a mean: {loss}. {MEAN_ADVICE}"
    elif seed is not None and not is_mixup:
        yield f"{name} couples its samples: one's loss depends on the others. {COUPLING_ADVICE}"
    elif loss:
        yield (
            f"{name} is no sum over its samples: {loss}. Multiply a term that comes once for each "
            f"batch, such as a penalty on weights, by the batch's count. Or else it couples its "
            f"samples. {COUPLING_ADVICE}"
        )
    else:
        for key, item in non_sums.items():
            yield (
                f"the term {key!r} of {name} is no sum: {item}. It is divided by the count when "
                "it is logged, so sum it over the batch, or multiply it by the batch's count."
            )


def _find_seed_that_couples(probe: Probe) -> int | None:
    """In a sum, what a change of the batch's second half does is the same for any first half."""
    for seed in range(SEEDS_FOR_COUPLING):
        results = [probe.call(probe.loss, "train", batch, seed) for batch in CROSSED_BATCHES]
        a, b, c, d = (float(result.value["loss"]) for result in results)
        drew_alike = all(result.generators == results[0].generators for result in results)
        if drew_alike and abs((a - b) - (c - d)) > ROUNDING * (abs(a) + abs(d)) + NEGLIGIBLE:
            return seed
        if not results[0].is_random:
            break
    return None


def _mixes_at_random(probe: Probe, seed: int) -> bool:
    """Whether the model's outputs for the first half change with the second half."""
    outputs: list[Any] = []
    first_rows = []
    with probe.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
        for batch in CROSSED_BATCHES[:2]:
            outputs.clear()
            result = probe.call(probe.loss, "train", batch, seed)
            tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
            first_rows.append([tensor[:2] for tensor in tensors if tensor.ndim])
    pairs = zip(*first_rows, strict=False)
    return result.is_random and any(a.shape == b.shape and differ(a, b) for a, b in pairs)


def _warn_of_mixup(name: str) -> None:
    log.warning(
        "%s mixes the samples of a micro-batch at random, as mixup does. The run is the same on "
        "any number of processes only with the same --micro_batch_size.",
        name,
    )


@torch.no_grad()
def _check_encode(probe: Probe, task: JointTask) -> Iterator[str]:
    name, encode = probe.name("encode"), partial(task.encode, probe.model)
    one, other = (probe.call(encode, "train", batch) for batch in CROSSED_BATCHES[:2])
    for result in (one, other):
        check_encoded(result.value, samples=4)
    for key, rows in one.value.items():
        other_rows = other.value[key]
        if rows.shape != other_rows.shape:
            yield f"{name} gives rows of several shapes for {key!r}. Pad them to one fixed length."
        elif one.generators == other.generators and differ(rows[:2], other_rows[:2]):
            if one.is_random:
                _warn_of_mixup(name)
                return
            yield (
                f"{name} couples its samples: a row of {key!r} depends on the rest of its "
                "micro-batch. Move that part into joint_loss(), which sees the whole step."
            )


def _check_joint_loss(probe: Probe, task: JointTask) -> Iterator[str]:
    """It need not add up, but a sum grows with the samples, where a mean stays as it is."""

    def loss_of_copies(copies: int, batch: Any) -> Tensor:
        with torch.no_grad():
            encoded = task.encode(probe.model, batch)
        repeated = {key: torch.cat([rows] * copies) for key, rows in encoded.items()}
        for rows in repeated.values():
            rows.requires_grad_(rows.is_floating_point())
        return task.joint_loss(repeated, 0)[0]

    few, many = (
        probe.call(partial(loss_of_copies, copies), "train", range(4)).value
        for copies in (2, 2 * COPIES)
    )
    hardly_grows = few.abs() > NEGLIGIBLE and many.abs() < few.abs() * COPIES / 3
    if is_a_mean(few, 8) or hardly_grows:
        yield (
            f"{probe.name('joint_loss')} returns a mean. {MEAN_ADVICE} Multiply a statistic of "
            "the whole step by its number of samples."
        )
