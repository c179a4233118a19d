"""FSDP2: each rank keeps a slice of every parameter, of its gradient and of its optimizer state.

A block's parameters are gathered only while it runs. That is a collective, so all ranks must run
the same blocks, equally often and in the same order. The helpers below pass plain tensors through.
"""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_map_only

from utils.distributed import get_world_size, join_group
from utils.errors import UsageError
from utils.launcher import hand_back_freed_memory

log = logging.getLogger(__name__)

# Inputs keep their type, as under plain autocast: positions or time steps must not be rounded.
GATHER_IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


@dataclass
class Sharding:
    """How to shard. Models that share one also share its process groups."""

    device: torch.device
    shard_size: int | None = None
    """Shard within groups of so many ranks, and replicate across the groups. None: one group."""
    gather_in_bf16: bool = False
    """For training under bf16 autocast. The shards and their gradients stay in fp32."""

    @cached_property
    def mesh(self) -> DeviceMesh:
        size = count_shards(self.shard_size, get_world_size())
        if size == get_world_size():
            everyone = dist.distributed_c10d._get_default_group()
            return DeviceMesh.from_group(everyone, self.device.type)
        ranks = torch.arange(get_world_size()).view(-1, size)
        groups = [join_group(ranks.T.tolist()), join_group(ranks.tolist())]
        return DeviceMesh.from_group(
            groups, self.device.type, ranks, mesh_dim_names=("replicate", "shard")
        )


def count_shards(shard_size: int | None, processes: int) -> int:
    """Into how many each tensor is cut. Fewer processes than `shard_size` form one group."""
    size = min(shard_size or processes, processes)
    if processes % size:
        raise UsageError(
            f"{processes} processes cannot form groups of --shard_size {size}. Give one that "
            "divides their number, or null to shard over all of them."
        )
    return size


def shard_model(model: nn.Module, device: torch.device, sharding: Sharding | None = None) -> None:
    """Shard in place. The model goes to the device block by block, so it need not fit there.

    Parameters on the meta device get memory for their shards, which is then yours to fill.
    """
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
    sharding = sharding or Sharding(device)
    policy = MixedPrecisionPolicy()
    if sharding.gather_in_bf16 and _can_gather_in_bf16(model):
        policy = GATHER_IN_BF16
        # With such weights no call works without autocast, not even one outside the loop.
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
        vars(model)["gathers_in_bf16"] = True
    for module in [*find_blocks(model), model]:
        module.register_forward_hook(_copy_views)
        fully_shard(module, mesh=sharding.mesh, mp_policy=policy)
    if device.type == "cpu":
        _spare_host_memory(model)
    if is_empty(model):
        _allocate(model, device)
    for buffer in model.buffers():  # as DDP does
        dist.broadcast(buffer, src=0)


def _can_gather_in_bf16(model: nn.Module) -> bool:
    if any(isinstance(m, _NormBase) and m.track_running_stats for m in model.modules()):
        log.info("Gathering the weights in fp32, which BatchNorm's running statistics need.")
        return False
    return True


def _spare_host_memory(model: nn.Module) -> None:
    """A CPU does not compute while it gathers, so to fetch the next block early only takes room."""
    hand_back_freed_memory()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_modules_to_backward_prefetch([module])  # an empty list means the next one


def gathers_in_bf16(model: nn.Module) -> bool:
    return vars(model).get("gathers_in_bf16", False)


def is_empty(model: nn.Module) -> bool:
    """Whether it has parameters on the meta device, which have a shape but no values."""
    return any(parameter.is_meta for parameter in model.parameters())


def _allocate(model: nn.Module, device: torch.device) -> None:
    """`to_empty` alone would also wipe the buffers, and no checkpoint holds all of those."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if not buffers[name].is_meta:
            buffer.copy_(buffers[name])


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


@contextlib.contextmanager
def record_gathers(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The sharded modules that are called in this block, in their order."""
    called: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for module in filter(is_sharded, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.append(m)))
        yield called


def is_shard(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's rows as a plain tensor on the same memory. It may be empty."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def nth_share(length: int, shares: int, index: int) -> slice:
    """As FSDP2 cuts: all shares have the same size, but the last ones may be short or empty."""
    size = math.ceil(length / shares)
    return slice(min(length, index * size), min(length, (index + 1) * size))


def local_rows(tensor: Tensor) -> slice:
    """Which rows of the whole tensor `local_part` gives."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    *across_groups, within_group = tensor.placements
    if within_group != Shard(0) or not all(each.is_replicate() for each in across_groups):
        raise UsageError(f"only shards of whole rows are supported, not {tensor.placements}.")
    return rows_on(tensor.device_mesh, len(tensor))


def rows_on(mesh: DeviceMesh, length: int) -> slice:
    """This rank's, of any tensor with so many rows."""
    return nth_share(length, mesh.shape[-1], mesh.get_local_rank(mesh.ndim - 1))


def count_replicas(tensor: Tensor) -> int:
    """How many ranks hold the same rows as this one."""
    shards = tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1
    return get_world_size() // shards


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
    is_whole = isinstance(whole, Tensor) and not is_shard(whole)
    if not isinstance(like, DTensor) or not is_whole or whole.shape != like.shape:
        return whole
    return distribute_tensor(
        whole.contiguous(), like.device_mesh, like.placements, src_data_rank=None
    )
