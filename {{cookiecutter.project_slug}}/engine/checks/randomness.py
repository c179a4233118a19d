"""The seed must decide all that a task does: the same call under the same seed gives the same."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from engine.checks.probe import Method, Probe, build_probe, for_comparing
from engine.checks.snapshots import (
    GENERATOR,
    Snapshot,
    changed_paths,
    is_scratch,
    name_some,
    roots_of,
    take_snapshot,
)
from engine.checks.sums import differ
from engine.loop.data import plan_epoch
from engine.loop.loading import is_opened_stream
from tasks.base import JointTask
from tasks.settings import TaskSettings
from utils.data import SampleStream
from utils.distributed import get_rank

log = logging.getLogger(__name__)

GENERATOR_ADVICE = (
    "Draw from the global generators, as torch.rand(), np.random.rand() and random.random() do: "
    "the loop seeds those for every batch. One of your own, or an unseeded generator such as "
    "np.random.default_rng(), gives another run after a stop or on more processes."
)
STATE_ADVICE = (
    "Each process would have its own. Change state only in after_update(), or in the joint_loss() "
    "of a JointTask, and save it through extra_state() or state_dict(). If no later step depends "
    "on it, begin its name with an underscore."
)
ORDER_LENGTH = 1000


def check_seeding(settings: TaskSettings, device: torch.device | str = "cpu") -> Iterator[str]:
    first = _describe_start(build_probe(settings, device))
    probe = build_probe(settings, device)
    second = _describe_start(probe)
    yield from list(check_repeats(probe)) or [
        f"{probe.name(method)} builds something else each time, under one seed. {GENERATOR_ADVICE}"
        for method in first
        if first[method] != second[method]
    ]


def _describe_start(probe: Probe) -> dict[str, Snapshot]:
    """What a new task has built, by the method that built it."""
    samples = {split: [probe.sample(split, n) for n in range(4)] for split in probe.datasets}
    weights = probe.model.state_dict()
    return {"build_dataset": take_snapshot(samples), "build_model": take_snapshot(weights)}


def describe_order(probe: Probe) -> Snapshot:
    """The first epoch's beginning, by the method that makes it."""
    task, dataset = probe.task, probe.datasets["train"]
    if is_opened_stream(dataset):
        return {}
    if (steps := plan_epoch(task, dataset, 0, 0)) is not None:
        return {"epoch_batches": repr(steps[:ORDER_LENGTH])}
    indices = SampleStream(partial(task.epoch_indices, dataset), 0)
    return {"epoch_indices": repr(indices.take(0, min(ORDER_LENGTH, indices.epoch_length)))}


def check_repeats(probe: Probe, strict: bool = True) -> Iterator[str]:
    """It stops at the first method that fails, as the others are given what that one made.

    Unless `strict`, what may leave the figures right is a warning, as an unseeded generator is.
    """
    task, numbers = probe.task, range(16 if strict else 4)
    calls: dict[str, Callable[[], Any]] = {}

    def load(split: str) -> Snapshot:
        return take_snapshot({"samples": [probe.load(split, number) for number in numbers]})

    def add(name: str, method: Method, split: str = "train") -> None:
        calls[probe.name(name)] = lambda: probe.call(method, split, range(2)).values

    for split, dataset in probe.datasets.items():
        calls[f"{type(dataset).__name__}.__getitem__(), for {split},"] = partial(load, split)
    add("collate", lambda batch: take_snapshot({"batch": batch}))
    if isinstance(task, JointTask):
        add("encode", partial(task.encode, probe.model))
    add("joint_loss" if isinstance(task, JointTask) else "loss", probe.loss)
    if strict:  # an order may be costly, and `evaluate` may well gather its results on the task
        add("evaluate", probe.evaluate, task.validation_splits()[0])
        for name in describe_order(probe):
            calls[probe.name(name)] = partial(describe_order, probe)

    with for_comparing(probe):
        for name, call in calls.items():
            if problem := _check_twice(probe, name, call, strict):
                yield problem
                return


def _check_twice(probe: Probe, name: str, call: Callable[[], Any], strict: bool) -> str | None:
    def snapshot() -> Snapshot:
        roots = roots_of(probe.task) | {"model": probe.model}
        roots |= {f"{split}_set": dataset for split, dataset in probe.datasets.items()}
        return take_snapshot(roots, skip=probe.model.state_dict(keep_vars=True).values())

    first = call()
    before = snapshot()
    second = call()
    after = snapshot()
    changed = changed_paths(before, after)
    lasting = [path for path in changed if not is_scratch(path)]
    differs = not _are_alike(first, second, probe.rounding)
    if own := [path for path in changed if after.get(path, "").startswith(GENERATOR)]:
        return f"{name} draws from a generator of its own, {name_some(own)}. {GENERATOR_ADVICE}"
    if differs and changed:
        return f"{name} changes {name_some(lasting or changed)}, and so its result. {STATE_ADVICE}"
    problem = None
    if differs:
        problem = f"{name} gives two results for one seed. {GENERATOR_ADVICE}"
    elif lasting and name.endswith("loss()"):  # a counter, or only a list of losses to plot
        problem = f"{name} changes {name_some(lasting)} with every call. {STATE_ADVICE}"
    if problem and not strict and get_rank() == 0:
        log.warning("%s", problem)
    return problem if strict else None


def _are_alike(first: Any, second: Any, rounding: float) -> bool:
    """Two dicts of digests, or of numbers, which a GPU may round differently each time."""
    return first.keys() == second.keys() and all(
        value == second[key] if isinstance(value, str) else not differ(value, second[key], rounding)
        for key, value in first.items()
    )
