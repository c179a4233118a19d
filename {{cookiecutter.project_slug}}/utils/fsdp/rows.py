"""Which rows of a tensor each rank holds."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_any

from ..errors import UsageError
from ..wrappers import is_shard


def nth_share(length: int, shares: int, index: int) -> slice:
    """As FSDP2 cuts: all shares have the same size, but the last ones may be short or empty."""
    size = math.ceil(length / shares)
    return slice(min(length, index * size), min(length, (index + 1) * size))


def local_rows(tensor: Tensor) -> slice:
    """Which rows of the whole tensor `local_part` gives."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    if not _is_cut_by_rows(tensor):
        raise UsageError(f"only shards of whole rows are supported, not {tensor.placements}.")
    return rows_on(tensor.device_mesh, len(tensor))


def rows_on(mesh: DeviceMesh, length: int) -> slice:
    """This rank's, of any tensor with so many rows."""
    return nth_share(length, mesh.shape[-1], mesh.get_local_rank(mesh.ndim - 1))


def count_replicas(tensor: Tensor) -> int:
    """How many ranks hold the same rows as this one."""
    shards = tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1
    return dist.get_world_size() // shards if dist.is_initialized() else 1


def gather_state(state: Any, rank: int) -> Any:
    """State dicts with whole tensors on that rank's CPU. Every rank must call it.

    They are gathered one at a time, so a device never holds more than one.
    """
    if isinstance(state, DTensor):
        return _gather_rows(state, rank)
    if isinstance(state, Mapping) and tree_any(is_shard, state):
        return {key: gather_state(value, rank) for key, value in state.items()}
    return state


def _gather_rows(shard: DTensor, rank: int) -> Tensor | None:
    """The whole tensor on that rank's CPU, sooner than `full_tensor` would give it to all."""
    if not _is_cut_by_rows(shard):
        whole = shard.full_tensor()
        return whole.to("cpu", copy=True) if dist.get_rank() == rank else None
    group = shard.device_mesh.get_group(shard.device_mesh.ndim - 1)
    if rank not in dist.get_process_group_ranks(group):
        return None
    own = shard.to_local().detach().contiguous()
    rows_each = math.ceil(len(shard) / group.size())
    if len(own) < rows_each:  # all ranks must send equally many
        own = torch.cat([own, own.new_zeros(rows_each - len(own), *own.shape[1:])])
    if dist.get_rank() != rank:
        dist.gather(own, None, rank, group)
        return None
    parts = own.new_empty(group.size(), *own.shape)
    dist.gather(own, list(parts), rank, group)
    padded = parts.flatten(0, 1)
    return padded[: len(shard)].to("cpu", copy=len(padded) > len(shard))


def _is_cut_by_rows(shard: DTensor) -> bool:
    *across_groups, within_group = shard.placements
    return within_group == Shard(0) and all(each.is_replicate() for each in across_groups)
