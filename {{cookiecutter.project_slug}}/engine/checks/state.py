"""A checkpoint must hold all that changes in training, and all ranks must change it alike."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from engine.checks.probe import Probe
from engine.checks.randomness import blame_generators
from engine.checks.snapshots import Snapshot, changed_paths, name_some, take_snapshot
from engine.loop.passes import preserve_buffers
from utils.wrappers import unwrap_model


def describe_unsaved_state(name: str, changed: list[str], snapshot: Snapshot) -> str:
    return blame_generators(name, changed, snapshot) or (
        f"{name} changes {name_some(changed)} in training, but no checkpoint holds that, so a "
        "resumed run would differ. Return a module from the task's extra_state(), or a plain value "
        "from its state_dict(), with a load_state_dict() that takes it back. In the model, make it "
        "a buffer, which only after_update() changes. If no later step depends on it, begin its "
        "name with an underscore."
    )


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
