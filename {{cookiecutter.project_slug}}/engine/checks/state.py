"""A checkpoint must hold all that changes. A step that is made again after a resume shows it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from engine.checks.probe import Probe
from engine.checks.randomness import describe_own_generator
from engine.checks.snapshots import (
    GENERATOR,
    Snapshot,
    changed_paths,
    is_scratch,
    name_some,
    roots_of,
    take_snapshot,
)
from engine.loop.loading import preserve_buffers
from tasks.base import Task
from utils.parallel import unwrap_model

STATE_ADVICE = (
    "Return a module from the task's extra_state(), or a plain value from its state_dict(), with "
    "a load_state_dict() that takes it back. In the model, make it a buffer, which only "
    "after_update() changes. If no later step depends on it, begin its name with an underscore."
)


@dataclass
class Recording:
    """What the task and its model held in one start of the loop."""

    before_updates: list[Snapshot] = field(default_factory=list)
    at_the_end: Snapshot = field(default_factory=dict)


@contextlib.contextmanager
def record(cls: type[Task]) -> Iterator[Recording]:
    """It listens at the task's methods, and so works with any train.py."""
    recording = Recording()
    built: dict[str, Any] = {}
    latest: Snapshot = {}
    build_model, count, after_update = cls.build_model, cls.count, cls.after_update

    def snapshot() -> Snapshot:
        model = built["model"]
        roots = roots_of(built["task"]) | {"model": model}
        return take_snapshot(roots, skip=model.state_dict(keep_vars=True).values())

    def on_build_model(task: Task) -> nn.Module:
        built.update(task=task, model=build_model(task))  # the loop's call is the last
        return built["model"]

    def on_count(task: Task, batch: Any) -> float | None:
        nonlocal latest
        if built:  # the loop counts a step's batches just ahead of its update
            latest = snapshot()
        return count(task, batch)

    def on_after_update(task: Task, model: nn.Module, step: int) -> None:
        recording.before_updates.append(latest)
        after_update(task, model, step)

    with mock.patch.multiple(
        cls, build_model=on_build_model, count=on_count, after_update=on_after_update
    ):
        yield recording
    if built:
        recording.at_the_end = snapshot()


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Without BatchNorm's, which the loop makes equal on all ranks."""
    saved = unwrap_model(model).state_dict(keep_vars=True)
    return {
        key: buffer
        for name, module in unwrap_model(model).named_modules()
        for key, buffer in module.named_buffers(name, recurse=False)
        if key in saved and not isinstance(module, _BatchNorm)
    }


@torch.no_grad()
def check_buffers(probe: Probe) -> Iterator[str]:
    """One that follows the batches goes its own way in each process."""

    def buffers_after(batch: Any) -> Snapshot:
        with preserve_buffers(probe.model):
            probe.task.loss(probe.model, batch, 0)
            return take_snapshot(saved_buffers(probe.model))

    if not saved_buffers(probe.model):
        return
    one, other = (probe.call(buffers_after, "train", numbers).value for numbers in ([0, 1], [2, 3]))
    if changed := changed_paths(one, other):
        yield (
            f"the model's forward() in {probe.name('loss')} changes the buffer "
            f"{name_some(changed)} by its batch. Each process would have its own, and a checkpoint "
            "only one's. Subclass JointTask, keep it in a module of extra_state(), and change it "
            "in joint_loss(), which sees the whole step."
        )


def check_resume(
    name: str, unbroken: Recording, resumed: Recording, results_differ: bool
) -> Iterator[str]:
    """`unbroken` made two updates, and `resumed` made the second one again."""
    lost = []
    if len(unbroken.before_updates) == 2 and resumed.before_updates:
        at_start, after_one = unbroken.before_updates
        lost = changed_paths(after_one, resumed.before_updates[0])
        changes = changed_paths(at_start, after_one)
        lost = [path for path in lost if path in changes] or (lost if results_differ else [])

    # What the next step writes anew is not missed, unless that step's results say so.
    ends = unbroken.at_the_end, resumed.at_the_end
    in_both = [path for path in lost if all(path in end for end in ends)]
    missed = [path for path in in_both if ends[0][path] != ends[1][path] and not is_scratch(path)]
    if results_differ:
        missed = missed or lost

    generators = [path for path in missed if ends[0].get(path, "").startswith(GENERATOR)]
    if generators:
        yield describe_own_generator(name, generators)
    elif missed:
        yield (
            f"{name} changes {name_some(missed)} in training, say in after_update(), but no "
            f"checkpoint holds that, so a resumed run would differ. {STATE_ADVICE}"
        )
    elif results_differ:
        yield (
            "a step gave another result when it was made again after a resume. Look for an "
            "unseeded generator, and for state that is in no state_dict(): that of the task, of "
            "what its build_optimizer() or build_scheduler() gives, or of train.py."
        )
