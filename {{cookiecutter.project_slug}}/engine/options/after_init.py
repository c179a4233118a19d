"""Call a task's `after_init`, and gather what it made into one module, which checkpoints hold."""

import copy
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.loop.model import build_model
from tasks.base import Task
from utils.checkpoint import load_module
from utils.errors import UsageError
from utils.seeding import preserve_rng, seed_device
from utils.sharding import reshard, whole_tensor
from utils.wrappers import is_sharded

NUMBERS: Any = (int, float, np.number)


class MadeAtInit(nn.Module):
    """The task's modules, and the tensors and numbers that `after_init` has set on it.

    A module may be from `setup`, and only have been filled. Those in `elsewhere` are left out.
    """

    def __init__(self, task: Task, new: Mapping[str, Any], elsewhere: set[int]) -> None:
        super().__init__()
        for name, value in vars(task).items():
            is_few = name in new or (isinstance(value, list | dict) and len(value) < 100)
            leaves = tree_leaves(value) if is_few else [value]
            for place, leaf in enumerate(leaves):
                if isinstance(leaf, nn.Module) and id(leaf) not in elsewhere:
                    self.add_module(f"{name}_{place}", leaf)
                elif name in new and isinstance(leaf, Tensor | np.ndarray):
                    self.register_buffer(f"{name}_{place}", torch.as_tensor(leaf).detach())
            if name in new and (numbers := [each for each in leaves if isinstance(each, NUMBERS)]):
                self.register_buffer(f"{name}_numbers", torch.tensor(numbers, dtype=torch.float64))
                self.register_load_state_dict_post_hook(partial(_set_numbers, task, name))


def _set_numbers(task: Task, name: str, made: nn.Module, _: Any) -> None:
    saved = iter(made.get_buffer(f"{name}_numbers").tolist())
    setattr(task, name, tree_map_only(NUMBERS, lambda n: type(n)(next(saved)), getattr(task, name)))


def call_after_init(task: Task, model: nn.Module, seed: int, sharding: Any) -> nn.Module:
    """Every rank must call it. On a resume, the checkpoint then replaces what it has made."""
    device, before = next(model.parameters()).device, dict(vars(task))
    with preserve_rng():
        given = _copy_whole(task, model) if is_sharded(model) else model
        seed_device(device, seed, "after_init")
        task.after_init(given)
    cached = [name for name in vars(task) if type(getattr(type(task), name, 0)) is cached_property]
    new = {k: v for k, v in vars(task).items() if before.get(k, task) is not v and k not in cached}
    elsewhere = {id(item) for item in [*model.modules(), *task.extra_state().values()]}
    if given is not model:
        load_module(model, given.state_dict(), "the model that after_init() left")
        _move_to_shards(task, new, given, device, sharding)
    return MadeAtInit(task, new, elsewhere)


def _copy_whole(task: Task, model: nn.Module) -> nn.Module:
    """A sharded model cannot be copied, and its tensors fit no plain one."""
    whole = build_model(copy.copy(task), restoring=True)
    for part, original in zip(whole.modules(), model.modules(), strict=True):
        # What train.py may have changed since: the mode, and a dropout's rate.
        vars(part).update({k: v for k, v in vars(original).items() if k in ("training", "p")})
    own = dict(whole.named_parameters()) | dict(whole.named_buffers())
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        own[name].data = whole_tensor(tensor.detach()).to("cpu", copy=True)
        own[name].requires_grad_(tensor.requires_grad)
    return whole


def _move_to_shards(
    task: Task, new: Mapping[str, Any], given: nn.Module, device: torch.device, sharding: Any
) -> None:
    from utils.fsdp.wrapping import shard_model

    parts = set(given.modules())
    for name, value in new.items():
        for module in (leaf for leaf in tree_leaves(value) if isinstance(leaf, nn.Module)):
            if module in parts:
                raise UsageError(
                    f"after_init() keeps a part of the model in self.{name}, which under "
                    "--parallel fsdp is only a copy. Use copy.deepcopy(), or keep it in loss()."
                )
            if not is_sharded(module) and next(module.parameters(), None) is not None:
                shard_model(module, device, sharding)
                module.register_forward_hook(lambda called, *_: reshard(called))
            module.to(device)
        setattr(task, name, tree_map_only(Tensor, lambda tensor: tensor.to(device), value))
