"""Which rows of a tensor each rank holds."""

import math

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ..errors import UsageError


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
    return dist.get_world_size() // shards if dist.is_initialized() else 1
