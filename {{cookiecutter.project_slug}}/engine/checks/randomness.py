"""The seed must decide all that a task does: the same call under the same seed gives the same."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from engine.checks.probe import Probe, build_probe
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
from tasks.base import JointTask, Rows
from tasks.settings import TaskSettings
from utils.seeding import seed_cpu

GENERATOR_ADVICE = (
    "Draw from the global generators, as torch.rand(), np.random.rand() and random.random() do: "
    "the loop seeds those for every batch. One of your own, or an unseeded generator such as "
    "np.random.default_rng(), gives another run after a stop or on more processes."
)
ORDER_LENGTH = 1000


def blame_generators(name: str, changed: list[str], snapshot: Snapshot) -> str | None:
    """The problem, if there are random generators among these paths."""
    if own := [path for path in changed if snapshot.get(path, "").startswith(GENERATOR)]:
        return f"{name} draws from a generator of its own, {name_some(own)}. {GENERATOR_ADVICE}"
    return None


def check_seeding(settings: TaskSettings, device: torch.device | str = "cpu") -> Iterator[str]:
    first = _describe_start(build_probe(settings, device))
    probe = build_probe(settings, device)
    second = _describe_start(probe)
    yield from dict.fromkeys(check_samples(probe)) or [
        f"{probe.name(method)} builds something else each time, under one seed. {GENERATOR_ADVICE}"
        for method in first
        if first[method] != second[method]
    ]
    yield from check_order(probe)
    yield from check_passes(probe)


def _describe_start(probe: Probe) -> dict[str, Snapshot]:
    """What a new task has built, by the method that built it."""
    samples = {split: [probe.sample(split, n) for n in range(4)] for split in probe.datasets}
    weights = probe.model.state_dict()
    return {"build_dataset": take_snapshot(samples), "build_model": take_snapshot(weights)}


def check_samples(probe: Probe, samples: int = 16) -> Iterator[str]:
    def load(split: str) -> Snapshot:
        return take_snapshot({"samples": [probe.load(split, n) for n in range(samples)]})

    for split, dataset in probe.datasets.items():
        name = f"{type(dataset).__name__}.__getitem__(), from {probe.name('build_dataset')},"
        yield from _check_twice(probe, name, partial(load, split))


def check_order(probe: Probe) -> Iterator[str]:
    def order() -> Snapshot:
        seed_cpu("probe")
        generator = torch.Generator().manual_seed(0)
        indices = probe.task.epoch_indices(probe.datasets["train"], generator)
        return {"order": repr([int(i) for i in itertools.islice(indices, ORDER_LENGTH)])}

    if order() != order():
        yield (
            f"{probe.name('epoch_indices')} gives two orders for one seed. Draw from the "
            "`generator` that it is given, and from no other."
        )


def check_passes(probe: Probe) -> Iterator[str]:
    """It stops at the first method that fails, as the others are given what that one made."""
    task, model = probe.task, probe.model

    def run(method: Callable[[Any], Any], split: str = "train") -> Any:
        return probe.call(method, split, range(4)).value

    calls: dict[str, Callable[[], Any]] = {}
    calls["collate"] = partial(run, lambda batch: take_snapshot({"batch": batch}))
    if isinstance(task, JointTask):
        calls["encode"] = partial(run, partial(task.encode, model))
        calls["joint_loss"] = partial(run, partial(_loss_on_saved_state, probe))
    else:
        calls["loss"] = partial(run, probe.loss)
    calls["evaluate"] = partial(run, probe.evaluate, task.validation_splits()[0])

    for method, call in calls.items():
        with torch.no_grad():
            problems = list(_check_twice(probe, probe.name(method), call))
        if problems:
            yield from problems
            return


def _loss_on_saved_state(probe: Probe, batch: Any) -> Any:
    """joint_loss() may change what a checkpoint holds, so that is put back."""
    held = [probe.task, *probe.task.extra_state().values()]
    states = [copy.deepcopy(item.state_dict()) for item in held]
    values = probe.loss(batch)
    for item, state in zip(held, states, strict=True):
        item.load_state_dict(state)
    return values


def _check_twice(probe: Probe, name: str, call: Callable[[], Any]) -> Iterator[str]:
    def snapshot() -> Snapshot:
        roots = roots_of(probe.task) | {"model": probe.model}
        roots |= {f"{split}_set": dataset for split, dataset in probe.datasets.items()}
        return take_snapshot(roots, skip=probe.model.state_dict(keep_vars=True).values())

    first = call()
    before = snapshot()
    second = call()
    after = snapshot()
    changed = changed_paths(before, after)
    if problem := blame_generators(name, changed, after):
        yield problem
    elif not _are_alike(first, second, probe.rounding):
        suspects = [path for path in changed if not is_scratch(path)] or changed
        if suspects:
            yield (
                f"{name} changes {name_some(suspects)}, and then gives another result. Each "
                "process would have its own. Change state only in after_update(), or in the "
                "joint_loss() of a JointTask, and save it through extra_state() or state_dict()."
            )
        else:
            yield f"{name} gives two results for one seed. {GENERATOR_ADVICE}"


def _are_alike(first: Any, second: Any, rounding: float) -> bool:
    """Two dicts of digests, or of numbers, which a GPU may round differently each time."""
    if first.keys() != second.keys():
        return False
    for key in first:
        one, other = (v.tensor if isinstance(v, Rows) else v for v in (first[key], second[key]))
        if isinstance(one, str):
            if one != other:
                return False
        elif differ(torch.as_tensor(one), torch.as_tensor(other), rounding):
            return False
    return True
