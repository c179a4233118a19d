"""FSDP2: each rank keeps a slice of every parameter, of its gradient and of its optimizer state.

A block's parameters are gathered only while it runs. That is a collective, so all ranks must run
the same blocks, equally often and in the same order.
"""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_map_only

from ..distributed import get_world_size, join_group
from ..errors import UsageError
from ..launcher import tune_malloc
from ..sharding import find_blocks
from ..wrappers import is_empty

log = logging.getLogger(__name__)

# Inputs keep their type, as under plain autocast: positions or time steps must not be rounded.
GATHER_IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
# They update each number on its own, so a shard of a parameter is as good as the whole.
ELEMENTWISE_OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adamax", "Adadelta", "RMSprop", "Lion")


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
        size = self.shard_size or get_world_size()
        if size == get_world_size():
            everyone = dist.distributed_c10d._get_default_group()
            return DeviceMesh.from_group(everyone, self.device.type)
        ranks = torch.arange(get_world_size()).view(-1, size)
        groups = [join_group(ranks.T.tolist()), join_group(ranks.tolist())]
        return DeviceMesh.from_group(
            groups, self.device.type, ranks, mesh_dim_names=("replicate", "shard")
        )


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
    has_norms = any(isinstance(m, _NormBase) and m.track_running_stats for m in model.modules())
    if sharding.gather_in_bf16 and has_norms:
        log.info("Gathering the weights in fp32, which BatchNorm's running statistics need.")
    elif sharding.gather_in_bf16:
        policy = GATHER_IN_BF16
        # With such weights no call works without autocast, not even one outside the loop.
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
        vars(model)["gathers_in_bf16"] = True
    for module in [*find_blocks(model), model]:
        module.register_forward_hook(_copy_views)
        fully_shard(module, mesh=sharding.mesh, mp_policy=policy)
        # A CPU does not compute while it gathers, so to fetch the next block early only takes room.
        if device.type == "cpu" and isinstance(module, FSDPModule):
            module.set_modules_to_backward_prefetch([module])  # an empty list means the next one
    if hasattr(model, "generate"):  # transformers' calls the encoder, and not the whole model
        register_fsdp_forward_method(model, "generate")
    if device.type == "cpu":
        # Slower, but large tensors that come and go then leave no holes among those that stay.
        tune_malloc(keep_bytes=1 << 20, map_from_bytes=1 << 20)
    if is_empty(model):
        _allocate(model, device)
    for buffer in model.buffers():  # as DDP does
        dist.broadcast(buffer, src=0)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer).__name__
    if not getattr(optimizer, "works_on_shards", kind in ELEMENTWISE_OPTIMIZERS):
        raise UsageError(
            f"{kind} is not known to work on the shards of --parallel fsdp. Use --parallel ddp, "
            f"or one of Muon, {', '.join(ELEMENTWISE_OPTIMIZERS)}. A class of your own that does "
            "work on them says so with `works_on_shards = True`."
        )


def _allocate(model: nn.Module, device: torch.device) -> None:
    """`to_empty` alone would also wipe the buffers, and no checkpoint holds all of those."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if not buffers[name].is_meta:
            buffer.copy_(buffers[name])


def _copy_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A change in place to a view, as by ReLU(inplace=True), would drop FSDP2's backward hook."""
    return tree_map_only(Tensor, lambda t: t if t._base is None else t.clone(), output)
