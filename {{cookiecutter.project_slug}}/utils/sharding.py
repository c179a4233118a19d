"""FSDP2: each rank keeps a slice of every parameter, of its gradient and of its optimizer state.

A block's parameters are gathered only while it runs. That is a collective, so all ranks must run
the same blocks, equally often and in the same order. The helpers below pass plain tensors through.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from utils.errors import UsageError


def shard_model(model: nn.Module, device: torch.device) -> None:
    """Shard in place. The model goes to the device block by block, so it need not fit there."""
    if torch.__version__ < "2.11":  # over gloo, 2.7 adds up the gradients that it should average
        raise UsageError(
            f"--parallel fsdp needs torch 2.11 or newer, and this is {torch.__version__}. "
            "Upgrade it, or use --parallel ddp."
        )
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UsageError(
                f"--parallel fsdp cannot shard the scalar parameter {name}. Give it the shape (1,)."
            )
        parameter.data = parameter.data.contiguous()  # FSDP2 refuses channels-last
    mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), device.type)
    for module in [*find_blocks(model), model]:
        module.register_forward_hook(_copy_views)
        fully_shard(module, mesh=mesh)
    for buffer in model.buffers():  # as DDP does
        dist.broadcast(buffer, src=0)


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


def _copy_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A change in place to a view, as by ReLU(inplace=True), would drop FSDP2's backward hook."""
    return tree_map_only(Tensor, lambda t: t if t._base is None else t.clone(), output)


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def reshard(model: nn.Module) -> None:
    """After forward passes with no backward pass, which leave the outermost parameters whole."""
    if isinstance(model, FSDPModule):
        model.reshard()


def is_shard(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's rows as a plain tensor on the same memory. It may be empty."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def whole_tensor(tensor: Tensor) -> Tensor:
    """The tensor that this is a shard of. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gather_state(state: Any, keep: bool) -> Any:
    """A state dict with whole tensors on the CPU, if `keep`. Every rank must call it.

    They are gathered one at a time, so a device never holds more than one.
    """
    if isinstance(state, DTensor):
        whole = state.full_tensor()
        return whole.cpu() if keep else None
    if isinstance(state, Mapping):
        return {key: gather_state(value, keep) for key, value in state.items()}
    return state


def shard_like(whole: Any, like: Any) -> Any:
    """This rank's slice of a saved tensor, if `like` is a shard of one of that shape."""
    if not isinstance(like, DTensor) or not isinstance(whole, Tensor) or whole.shape != like.shape:
        return whole
    return distribute_tensor(
        whole.contiguous(), like.device_mesh, like.placements, src_data_rank=None
    )
