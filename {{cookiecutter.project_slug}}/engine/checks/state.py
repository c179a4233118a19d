"""A checkpoint must hold all that changes in training, and all ranks must change it alike."""

import copy
import gc
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves

from engine.checks.probe import Probe, for_comparing, tensors_in
from engine.checks.snapshots import (
    Snapshot,
    changed_paths,
    is_scratch,
    name_some,
    roots_of,
    take_snapshot,
)
from engine.loop.passes import find_saved_buffers, preserve_buffers
from utils.distributed import find_drift
from utils.wrappers import is_shard, unwrap_model

WRAP_ADVICE = (
    "Pass a module that trains through wrap_model() in train.py, and call the wrapped one. Or "
    "make it a part of the model."
)


class UnsavedState:
    """Make it after the backward passes. What changes from then on is meant for later steps."""

    def __init__(self, state: Mapping[str, Any], datasets: list[Any]) -> None:
        self.task, self.model = state["task"], state["model"]
        others = [item for name, item in state.items() if name not in ("task", "model")]
        parts = nn.ModuleList(item for item in others if isinstance(item, nn.Module)).modules()
        self.saved = [*others, *parts, *datasets]
        self.before, self.task_before = self._snapshot(), copy.deepcopy(self.task.state_dict())

    def _snapshot(self) -> Snapshot:
        saved = [*self.saved, *self.model.state_dict(keep_vars=True).values()]
        return take_snapshot(roots_of(self.task) | {"model": self.model}, skip=saved)

    def check(self) -> Iterator[str]:
        """It names what has changed, and does not change back with the task's earlier state."""
        if lost := [p for p in changed_paths(self.before, self._snapshot()) if not is_scratch(p)]:
            now = copy.deepcopy(self.task.state_dict())
            self.task.load_state_dict(self.task_before)
            lost = [path for path in changed_paths(self.before, self._snapshot()) if path in lost]
            self.task.load_state_dict(now)
        if lost:
            yield (
                f"{type(self.task).__name__} changes {name_some(lost)} in training, but no "
                "checkpoint holds that, so a resumed run would differ. Return a module from the "
                "task's extra_state(), or a plain value from its state_dict(), with a "
                "load_state_dict() that takes it back. In the model, make it a buffer. If no later "
                "step depends on it, begin its name with an underscore."
            )


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Without running statistics, and spectral norm's estimates, which soon agree anyway."""
    return {
        key: getattr(module, name)
        for key, (module, name) in find_saved_buffers(unwrap_model(model)).items()
        if not isinstance(module, _NormBase)
        if not (is_scratch(key) or key.endswith(("weight_u", "weight_v")))
    }


def check_buffers(probe: Probe) -> Iterator[str]:
    """One that follows the batches goes its own way in each process."""

    def buffers_after(batch: Any) -> Snapshot:
        with preserve_buffers(probe.model), torch.enable_grad():
            probe.task.loss(probe.model, batch, 0)
            return take_snapshot(saved_buffers(probe.model))

    if not saved_buffers(probe.model):
        return
    with for_comparing(probe):
        one, other = (probe.call(buffers_after, "train", pair).values for pair in ([0, 1], [2, 3]))
    if changed := changed_paths(one, other):
        yield (
            f"the model's forward() in {probe.name('loss')} changes the buffer "
            f"{name_some(changed)} by its batch. Each process would have its own, and a checkpoint "
            "only one's. Subclass JointTask, keep it in a module of extra_state(), and change it "
            "in joint_loss(), which sees the whole step."
        )


def check_optimizers(state: Mapping[str, Any], stepped: Collection[Optimizer]) -> Iterator[str]:
    """A checkpoint must hold all that is moved by those that have `stepped` in training."""
    others = [each for each in stepped if each is not state["optimizer"]]
    if not others:
        return
    items = [item for name, item in state.items() if name not in ("losses", "train_stream")]
    modules = nn.ModuleList(item for item in items if isinstance(item, nn.Module))
    states = [item.state_dict() for item in items if not isinstance(item, nn.Module)]
    saved = {id(leaf) for leaf in [*tree_leaves(states), *modules.parameters(), *items]}
    schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    for optimizer in others:
        kind = type(optimizer).__name__
        moments = tensors_in(list(optimizer.state.values()))
        own_schedulers = [each for each in schedulers if each.optimizer is optimizer]
        left_out = {
            f"an optimizer ({kind})": any(id(each) not in saved for each in moments),
            f"a module that {kind} trains": any(id(p) not in saved for p in _trained_by(optimizer)),
            f"the scheduler of {kind}": any(each.last_epoch for each in own_schedulers)
            and not any(id(each) in saved for each in own_schedulers),
        }
        for what in (what for what, is_left_out in left_out.items() if is_left_out):
            yield (
                f"{what} changes in training, but no checkpoint holds it, so a resumed run would "
                "differ. Put it into `state` in train.py, or into the task's extra_state()."
            )


def check_wrapped(state: Mapping[str, Any], stepped: Collection[Optimizer]) -> Iterator[str]:
    """For a group of one process, where nothing can drift apart yet."""
    others = {name: item for name, item in state.items() if name != "model"}
    trained = {p for optimizer in stepped for p in _trained_by(optimizer) if not is_shard(p)}
    if trained := trained - set(state["model"].parameters()):
        wrappers = [each for each in gc.get_objects() if type(each) is DistributedDataParallel]
        trained -= {p for wrapper in wrappers for p in wrapper.parameters()}
    for name, item in others.items():
        if isinstance(item, nn.Module) and trained.intersection(item.parameters()):
            yield f"state[{name!r}] trains, and would drift apart on two processes. {WRAP_ADVICE}"


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def check_ranks(state: Mapping[str, Any]) -> Iterator[str]:
    """A checkpoint holds what one rank has. Every rank must call it."""
    values: dict[str, Any] = {}
    for name, item in state.items():
        if isinstance(item, nn.Module):
            own = saved_buffers(item) | dict(item.named_parameters() if name != "ema" else ())
            values |= {f"{name}.{key}": value for key, value in own.items() if not is_shard(value)}
        elif name == "task" or item in state["task"].extra_state().values():
            leaves, _ = tree_flatten_with_path(item.state_dict())
            values |= {name + keystr(path): leaf for path, leaf in leaves if not is_shard(leaf)}
    if drifted := find_drift(values):
        yield (
            f"{drifted} differs from process to process, and a checkpoint holds only one's. "
            f"{WRAP_ADVICE} Change all else alike on all processes: in after_update(), or in the "
            "joint_loss() of a JointTask."
        )
