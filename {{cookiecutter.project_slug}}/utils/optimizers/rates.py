"""Factors on the learning rate: for the batch size, for named parts, and from layer to layer."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import UsageError, check_choice
from ..modules import get_params
from ..sharding import find_blocks

log = logging.getLogger(__name__)


def scale_to_batch_size(lr: float, rule: str, batch_size: int | None, base: int) -> float:
    check_choice("learning-rate scaling", rule, ["none", "linear", "sqrt"])
    if rule == "none":
        return lr
    if batch_size is None:
        raise UsageError(f"lr_scaling {rule!r} needs a batch_size.")
    growth = batch_size / base
    return lr * (growth if rule == "linear" else math.sqrt(growth))


def rate_factors(
    model: nn.Module, lr_scales: Mapping[str, float], layer_decay: float | None
) -> dict[Tensor, float]:
    scales: dict[Tensor, float] = dict.fromkeys(model.parameters(), 1.0)
    for part in sorted(lr_scales, key=len):  # a part inside another has the last word
        scales |= dict.fromkeys(get_params(model, part), lr_scales[part])
    if layer_decay is not None:
        for parameter, scale in layer_scales(model, layer_decay).items():
            scales[parameter] *= scale
    return scales


def layer_scales(model: nn.Module, decay: float) -> dict[Tensor, float]:
    """Each parameter's factor on the rate: 1 in the last layer, `decay` in the one before..."""
    layers = _find_layers(model)
    if len(layers) < 2:
        raise UsageError(
            "--optimizer.layer_decay finds only one layer in this model. Set the rates of its "
            "parts with --optimizer.lr_scales."
        )
    scales: dict[Tensor, float] = {}
    lines = []
    for depth, names in enumerate(layers, start=1):
        scale = decay ** (len(layers) - depth)
        scales |= {model.get_parameter(name): scale for name in names}
        lines.append(f"  {scale:<10.4g} from {names[0]}")
    log.info("Layer decay gives these factors on the rate:\n%s", "\n".join(lines))
    return scales


def _find_layers(model: Any) -> list[list[str]]:
    """timm's, or else each block, and what stands before, between or after the blocks."""
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        by_depth = group_parameters(model, model.group_matcher(coarse=False))
        return [by_depth[depth] for depth in sorted(by_depth)]
    blocks = find_blocks(model) or list(model.children())
    block_of = {parameter: block for block in blocks for parameter in block.parameters()}
    layers = itertools.groupby(model.named_parameters(), key=lambda item: block_of.get(item[1]))
    return [[name for name, _ in layer] for _, layer in layers]
