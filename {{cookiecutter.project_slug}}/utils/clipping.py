"""Gradient clipping."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from utils.distributed import reduce_tensor
from utils.errors import check_choice
from utils.sharding import count_replicas, is_shard, local_part

# AGC's threshold is a gradient's norm as a share of its weight's, so it is far smaller.
DEFAULT_THRESHOLDS = {"norm": 1.0, "value": 1.0, "agc": 0.02, "none": 0.0}


def dispatch_clip_grad(
    parameters: Tensor | Iterable[Tensor],
    value: float | None,
    mode: str = "norm",
    norm_type: float = 2.0,
) -> Tensor:
    """Clip gradients in place, and return the norm that they had. Call it after unscaling.

    A `value` of None stands for the mode's default, and the mode `none` only measures.
    """
    check_choice("clipping mode", mode, DEFAULT_THRESHOLDS)
    value = DEFAULT_THRESHOLDS[mode] if value is None else value
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    parameters = [p for p in parameters if p.grad is not None]
    if not parameters:
        return torch.tensor(0.0)
    sharded, replicas = is_shard(parameters[0]), count_replicas(parameters[0])
    if sharded:
        parameters = [_with_gradient(local_part(p), p.grad) for p in parameters]
    gradients = [p.grad for p in parameters if p.grad is not None and p.numel()]
    norm = nn.utils.get_total_norm(gradients, norm_type)
    if sharded:
        norm = _over_ranks(norm.to(parameters[0].device), norm_type, replicas)

    if mode == "norm":
        nn.utils.clip_grads_with_norm_(parameters, value, norm)
    elif mode == "value":
        nn.utils.clip_grad_value_(parameters, value)
    elif mode == "agc":
        from timm.utils import adaptive_clip_grad  # timm takes seconds to import

        if sharded:  # AGC's units are rows, which no shard cuts, and whole vectors, which it does
            vectors = [p for p in parameters if p.ndim == 1]
            _clip_sharded_vectors(vectors, value, norm_type, replicas)
            parameters = [p for p in parameters if p.ndim > 1]
        adaptive_clip_grad(parameters, value, norm_type=norm_type)
    return norm


def _with_gradient(shard: Tensor, gradient: Tensor | None) -> Tensor:
    shard.grad = None if gradient is None else local_part(gradient)
    return shard


def _over_ranks(norms: Tensor, norm_type: float, replicas: int) -> Tensor:
    """The norms of whole tensors, from those of the shards, which so many ranks each hold."""
    if norm_type == math.inf:
        return reduce_tensor(norms[None], "cat").amax(0)
    total = reduce_tensor(norms.double() ** norm_type, "sum") / replicas
    return (total ** (1 / norm_type)).to(norms.dtype)


def _clip_sharded_vectors(
    vectors: list[Tensor], value: float, norm_type: float, replicas: int
) -> None:
    """timm's rule, with one collective for all the vectors."""
    if not vectors:
        return
    gradients = [p.grad for p in vectors if p.grad is not None]
    own = [t.norm(norm_type) if t.numel() else t.new_zeros(()) for t in [*vectors, *gradients]]
    weight_norms, gradient_norms = _over_ranks(torch.stack(own), norm_type, replicas).chunk(2)
    factors = value * weight_norms.clamp(min=1e-3) / gradient_norms.clamp(min=1e-6)
    torch._foreach_mul_(gradients, factors.clamp(max=1).unbind())
