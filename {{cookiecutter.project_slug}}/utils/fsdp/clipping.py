"""The part of gradient clipping that spans the ranks' shards."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed import reduce_tensor


def prepare_shards(
    parameters: list[Any], value: float, mode: str, norm_type: float
) -> tuple[list[Tensor], Tensor]:
    """Plain tensors that this rank can clip on its own, and the norm of the whole gradient."""
    replicas = dist.get_world_size() // parameters[0].device_mesh.shape[-1]
    shards = [parameter.detach().to_local() for parameter in parameters]
    for shard, parameter in zip(shards, parameters, strict=True):
        shard.grad = parameter.grad.detach().to_local()
    own_norm = nn.utils.get_total_norm([shard.grad for shard in shards if shard.numel()], norm_type)
    norm = _over_ranks(own_norm.to(shards[0].device), norm_type, replicas)

    # AGC's units are rows, which no shard cuts, and whole vectors, which it does.
    if mode == "agc" and (vectors := [shard for shard in shards if shard.ndim == 1]):
        gradients = [vector.grad for vector in vectors]
        own = [t.norm(norm_type) if t.numel() else t.new_zeros(()) for t in [*vectors, *gradients]]
        weight_norms, gradient_norms = _over_ranks(torch.stack(own), norm_type, replicas).chunk(2)
        factors = value * weight_norms.clamp(min=1e-3) / gradient_norms.clamp(min=1e-6)
        torch._foreach_mul_(gradients, factors.clamp(max=1).unbind())
        shards = [shard for shard in shards if shard.ndim > 1]
    return shards, norm


def _over_ranks(norms: Tensor, norm_type: float, replicas: int) -> Tensor:
    """The norms of whole tensors, from those of the shards, which so many ranks each hold."""
    if norm_type == math.inf:
        return reduce_tensor(norms[None], "cat").amax(0)
    total = reduce_tensor(norms.double() ** norm_type, "sum")
    return ((total / replicas) ** (1 / norm_type)).to(norms.dtype)
