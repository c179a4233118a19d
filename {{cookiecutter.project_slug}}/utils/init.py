"""Weight initialisation."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from .errors import check_choice
from .wrappers import shard_like

LAYERS = (nn.Linear, _ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


@torch.no_grad()
def init_modules(
    modules: nn.Module | Iterable[nn.Module], w_init: str = "xavier_normal", std: float = 0.02
) -> None:
    """Draw new weights, and zero the biases, for all LAYERS inside `modules`.

    Norm layers and embeddings stay as they are. `std` is for `normal` alone.
    """
    methods: dict[str, Callable[[Tensor], Tensor]] = {
        "normal": partial(nn.init.normal_, std=std),
        "xavier_normal": nn.init.xavier_normal_,
        "xavier_uniform": nn.init.xavier_uniform_,
        "kaiming_normal": nn.init.kaiming_normal_,
        "kaiming_uniform": nn.init.kaiming_uniform_,
        "orthogonal": nn.init.orthogonal_,
    }
    check_choice("weight initialisation", w_init, methods)
    roots = [modules] if isinstance(modules, nn.Module) else list(modules)
    for layer in nn.ModuleList(roots).modules():
        if not isinstance(layer, LAYERS):
            continue
        for name, parameter in layer.named_parameters(recurse=False):
            if "bias" in name:
                parameter.zero_()
            elif parameter.ndim > 1:
                # Drawn apart from the parameter, whose device and memory layout then do not matter.
                drawn = methods[w_init](torch.empty(parameter.shape))
                parameter.copy_(shard_like(drawn, parameter))
