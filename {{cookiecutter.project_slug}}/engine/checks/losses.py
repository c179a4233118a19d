"""The loss must be a sum over samples, of which none depends on another."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from engine.checks.draws import call_and_note_draws
from engine.checks.mean_losses import MEAN_ADVICE, is_a_mean
from engine.checks.probe import Probe
from engine.checks.sums import NEGLIGIBLE, differ, find_means, find_non_sums, more_pairs
from engine.options.grad_cache import check_encoded
from tasks.base import JointTask

log = logging.getLogger(__name__)

# Four batches, of two first halves and two second halves.
CROSSED_BATCHES = [[0, 1, 2, 3], [0, 1, 4, 5], [6, 7, 2, 3], [6, 7, 4, 5]]
SEEDS_FOR_COUPLING = 4
COPIES = 8

COUPLING_ADVICE = (
    "The run would depend on the micro-batch size, and through that on the number of processes. "
    "For a contrastive loss or a statistic of the batch, subclass JointTask, whose joint_loss() "
    "sees the whole step. If it comes from padding, mask that. If it comes from a weighted or "
    "masked mean, use reduction='sum'."
)


def check_loss(probe: Probe) -> Iterator[str]:
    if isinstance(probe.task, JointTask):
        yield from _check_encode(probe, probe.task)
        yield from _check_joint_loss(probe, probe.task)
    else:
        yield from _check_plain_loss(probe)


def _check_plain_loss(probe: Probe) -> Iterator[str]:
    name = probe.name("loss")
    measure = partial(probe.call, probe.loss, "train")
    with torch.no_grad():
        is_random = measure(range(4)).is_random
    if is_random and "loss" in find_means(measure):
        yield f"{name} returns a mean, or has one as a term. {MEAN_ADVICE}"
        return
    with torch.no_grad():
        non_sums = find_non_sums(measure, range(4))
        for numbers in more_pairs():
            if non_sums or is_random:
                break
            non_sums = find_non_sums(measure, numbers, most_seeds=1)
        seeds = range(SEEDS_FOR_COUPLING if is_random else 1)
        is_mixup = is_random and any(_mixes_inputs(probe, probe.loss, seed) for seed in seeds)
        is_coupled = not is_mixup and any(_couples(probe, seed) for seed in seeds)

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
    elif is_coupled:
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


def _couples(probe: Probe, seed: int) -> bool:
    """In a sum, what a change of the batch's second half does is the same for any first half."""
    results = [call_and_note_draws(probe, probe.loss, batch, seed) for batch in CROSSED_BATCHES]
    a, b, c, d = (float(result.value["loss"]) for result in results)
    drew_alike = all(result.generators == results[0].generators for result in results)
    return drew_alike and abs((a - b) - (c - d)) > probe.rounding * (abs(a) + abs(d)) + NEGLIGIBLE


def _mixes_inputs(probe: Probe, method: Callable[[Any], Any], seed: int) -> bool:
    """Whether the model's inputs for the batch's first half change with its second half."""
    inputs: list[Any] = []
    first_halves, generators = [], []
    with probe.model.register_forward_pre_hook(lambda _, *a: inputs.append(a), with_kwargs=True):
        for batch in CROSSED_BATCHES[:2]:
            inputs.clear()
            generators.append(call_and_note_draws(probe, method, batch, seed).generators)
            tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
            first_halves.append([tensor[:2] for tensor in tensors if tensor.shape[:1] == (4,)])
    pairs = [(a, b) for a, b in zip(*first_halves, strict=False) if a.shape == b.shape]
    return generators[0] == generators[1] and any(differ(*pair, probe.rounding) for pair in pairs)


def _warn_of_mixup(name: str) -> None:
    log.warning(
        "%s mixes the samples of a micro-batch at random, as mixup does. The run is the same on "
        "any number of processes only with the same --micro_batch_size.",
        name,
    )


@torch.no_grad()
def _check_encode(probe: Probe, task: JointTask) -> Iterator[str]:
    name, encode = probe.name("encode"), partial(task.encode, probe.model)
    one, other = (call_and_note_draws(probe, encode, batch) for batch in CROSSED_BATCHES[:2])
    for result in (one, other):
        check_encoded(result.value, samples=4)
    for key, rows in one.value.items():
        other_rows = other.value[key]
        if rows.shape != other_rows.shape:
            yield f"{name} gives rows of several shapes for {key!r}. Pad them to one fixed length."
        elif one.generators == other.generators and differ(rows[:2], other_rows[:2], one.rounding):
            if one.is_random and _mixes_inputs(probe, encode, seed=0):
                _warn_of_mixup(name)
                return
            yield (
                f"{name} couples its samples: a row of {key!r} depends on the rest of its "
                "micro-batch. Move that part into joint_loss(), which sees the whole step."
            )


def _check_joint_loss(probe: Probe, task: JointTask) -> Iterator[str]:
    """It need not add up, but a sum grows with the samples, where a mean stays as it is."""

    def loss_of_copies(copies: int, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            encoded = task.encode(probe.model, batch)
        repeated = {key: torch.cat([rows] * copies) for key, rows in encoded.items()}
        for rows in repeated.values():
            rows.requires_grad_(rows.is_floating_point())
        return task.joint_loss(repeated, 0)

    (few, few_terms), (many, many_terms) = (
        probe.call(partial(loss_of_copies, copies), "train", range(4)).value
        for copies in (2, 2 * COPIES)
    )
    hardly_grows = few.abs() > NEGLIGIBLE and many.abs() < few.abs() * COPIES / 3
    if is_a_mean(few, 8) or hardly_grows:
        yield (
            f"{probe.name('joint_loss')} returns a mean. {MEAN_ADVICE} Multiply a statistic of "
            "the whole step by that count."
        )
    for key in few_terms.keys() & many_terms.keys():
        before, after = (abs(torch.as_tensor(t[key]).item()) for t in (few_terms, many_terms))
        # Only a warning, and none for a count: copies tie, so a sum of hits does not grow either.
        if NEGLIGIBLE < after <= 1.05 * before and after != round(after):
            log.warning(
                "The term %r of %s does not grow with the samples. It is divided by the count when "
                "it is logged, so if it is a mean, multiply it by that.",
                key,
                probe.name("joint_loss"),
            )
