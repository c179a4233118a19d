"""`--optimizer.layer_decay`: each layer learns more slowly than the one after it."""

import itertools
import logging
from typing import Any

from torch import Tensor, nn

from ..errors import UsageError
from ..sharding import find_blocks

log = logging.getLogger(__name__)


def layer_scales(model: nn.Module, decay: float) -> dict[Tensor, float]:
    """Each parameter's factor on the rate: 1 in the last layer, `decay` in the one before..."""
    layers = _timm_layers(model) if hasattr(model, "group_matcher") else _layers_in_order(model)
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


def _timm_layers(model: Any) -> list[list[str]]:
    from timm.models import group_parameters

    layers = group_parameters(model, model.group_matcher(coarse=False))
    return [layers[depth] for depth in sorted(layers)]


def _layers_in_order(model: nn.Module) -> list[list[str]]:
    """Each block is a layer, and so is what stands before, between or after the blocks."""
    blocks = find_blocks(model) or list(model.children())
    block_of = {parameter: block for block in blocks for parameter in block.parameters()}
    layers = itertools.groupby(model.named_parameters(), key=lambda item: block_of.get(item[1]))
    return [[name for name, _ in layer] for _, layer in layers]
