"""Weight initialisation."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from .errors import check_choice
from .wrappers import shard_like

LAYERS = (nn.Linear, _ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
METHODS = "normal xavier_normal xavier_uniform kaiming_normal kaiming_uniform orthogonal"


@torch.no_grad()
def init_modules(
    modules: nn.Module | Iterable[nn.Module], w_init: str = "xavier_normal", std: float = 0.02
) -> None:
    """Draw new weights, and zero the biases, for all LAYERS inside `modules`.

    Norm layers and embeddings stay as they are. `std` is for `normal` alone.
    """
    check_choice("weight initialisation", w_init, METHODS.split())
    draw = getattr(nn.init, f"{w_init}_")
    options = {"std": std} if w_init == "normal" else {}
    for layer in nn.ModuleList([modules] if isinstance(modules, nn.Module) else modules).modules():
        if not isinstance(layer, LAYERS):
            continue
        for name, parameter in layer.named_parameters(recurse=False):
            if "bias" in name:
                parameter.zero_()
            elif parameter.ndim > 1:
                # Drawn apart from the parameter, whose device and memory layout then do not matter.
                drawn = draw(torch.empty(parameter.shape), **options)
                parameter.copy_(shard_like(drawn, parameter))
