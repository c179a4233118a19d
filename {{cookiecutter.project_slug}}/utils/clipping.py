"""Gradient clipping."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .errors import check_choice
from .settings import CLIP_THRESHOLDS
from .wrappers import is_shard


def dispatch_clip_grad(
    parameters: Tensor | Iterable[Tensor],
    value: float | None,
    mode: str = "norm",
    norm_type: float = 2.0,
) -> Tensor:
    """Clip gradients in place, and return the norm that they had. Call it after unscaling.

    A `value` of None stands for the mode's default, and the mode `none` only measures.
    """
    check_choice("clipping mode", mode, CLIP_THRESHOLDS)
    value = CLIP_THRESHOLDS[mode] if value is None else value
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    parameters = [p for p in parameters if p.grad is not None]
    if not parameters:
        return torch.tensor(0.0)
    if is_shard(parameters[0]):
        from .fsdp.clipping import prepare_shards

        parameters, norm = prepare_shards(parameters, value, mode, norm_type)
    else:
        norm = nn.utils.get_total_norm([p.grad for p in parameters], norm_type)  # type: ignore[misc]

    if mode == "norm":
        nn.utils.clip_grads_with_norm_(parameters, value, norm)
    elif mode == "value":
        nn.utils.clip_grad_value_(parameters, value)
    elif mode == "agc":
        from timm.utils import adaptive_clip_grad  # timm takes seconds to import

        adaptive_clip_grad(parameters, value, norm_type=norm_type)
    return norm
