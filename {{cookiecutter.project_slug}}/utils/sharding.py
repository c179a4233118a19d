"""Treat wrapped, sharded and plain models and tensors alike, without importing FSDP2."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside any DDP, DataParallel and torch.compile wrappers."""
    if isinstance(model, (DistributedDataParallel, nn.DataParallel)):  # torch 2.7 traces no `|`
        return unwrap_model(model.module)
    if "_orig_mod" in model._modules:
        return unwrap_model(model.get_submodule("_orig_mod"))
    return model


def plain_key(key: str) -> str:
    """A state dict's key without the marks that torch.compile leaves, at any depth."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "set_requires_gradient_sync")


def gathers_in_bf16(model: nn.Module) -> bool:
    return vars(model).get("gathers_in_bf16", False)


def is_empty(model: nn.Module) -> bool:
    """Whether it has parameters on the meta device, which have a shape but no values."""
    return any(parameter.is_meta for parameter in model.parameters())


def reshard(model: Any) -> None:
    """After forward passes with no backward pass, which leave the outermost parameters whole."""
    if is_sharded(model):
        model.reshard()


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The items of the model's outermost ModuleLists and Sequentials, such as a GPT's layers.

    Lists inside a block stay whole: they may hold experts, which not every rank runs. What is in
    no block, or shares a parameter across blocks, is gathered for the whole pass.
    """

    def items(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
                yield child
            else:
                yield from items(child)

    def uses(module: nn.Module, parameters: set[nn.Parameter]) -> int:
        return sum(p in parameters for _, p in module.named_parameters(remove_duplicate=False))

    blocks = {block: set(block.parameters()) for block in items(model)}
    return [block for block, own in blocks.items() if own and uses(block, own) == uses(model, own)]


def is_shard(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """This rank's rows as a plain tensor on the same memory. It may be empty."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor


def whole_tensor(tensor: Any) -> Tensor:
    """The tensor that this is a shard of. Every rank must call it."""
    return tensor.full_tensor() if is_shard(tensor) else tensor


def gather_state(state: Any, rank: int) -> Any:
    """A state dict with whole tensors on that rank's CPU. Every rank must call it.

    They are gathered one at a time, so a device never holds more than one.
    """
    if is_shard(state):
        from .fsdp.rows import gather_rows

        return gather_rows(state, rank)
    if isinstance(state, Mapping):
        return {key: gather_state(value, rank) for key, value in state.items()}
    return state


def shard_like(whole: Any, like: Any) -> Any:
    """This rank's slice of a saved tensor, if `like` is a shard of one of that shape."""
    is_whole = isinstance(whole, Tensor) and not is_shard(whole)
    if not is_shard(like) or not is_whole or whole.shape != like.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        whole.contiguous(), like.device_mesh, like.placements, src_data_rank=None
    )


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a sharded checkpoint that is still on the disk."""

    shape: torch.Size
    dtype: torch.dtype
    read_into: Callable[[Tensor], Tensor]
    """Fills a tensor of this shape. For a shard, only the files with its rows are read."""

    def read(self) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype))
