"""For a mixture of experts: its balancing loss, and autocast as for any other linear layer."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# torch's product of each token with its expert's matrix, and what transformers compiles instead.
GROUPED_PRODUCTS = [("aten", "_grouped_mm"), ("transformers", "grouped_mm_fallback")]
WIDTH_MULTIPLE = 8  # the 16-bit kernels take no other


def balancing_weight(configuration: Any) -> float:
    """0 unless the configuration asks for the loss, as transformers has it."""
    text = configuration.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return 0
    return getattr(text, "router_aux_loss_coef", None) or getattr(text, "aux_loss_coef", None) or 0


def balancing_loss(configuration: Any, router_logits: list[Tensor], is_target: Tensor) -> Tensor:
    """Switch Transformer's, over a micro-batch without its padding, times the targets' number."""
    is_real = is_target.flip(1).cumsum(1).flip(1).flatten() > 0  # padding follows the last target
    probabilities = torch.stack([each.flatten(0, -2) for each in router_logits]).float().softmax(-1)
    chosen = probabilities.topk(configuration.get_text_config().num_experts_per_tok).indices
    loads = torch.zeros_like(probabilities).scatter(-1, chosen, 1)
    shares = (is_real / is_real.sum().clamp(min=1))[:, None]
    load, probability = ((each.mean(0) * shares).sum(0) for each in (loads, probabilities))
    imbalance = (load * probability).sum()
    return balancing_weight(configuration) * len(load) * imbalance * is_target.sum()


def autocast_experts() -> None:
    """Those products ignore it, and in 32 bits a GPU runs them one expert after another."""
    for namespace, name in GROUPED_PRODUCTS:
        if product := getattr(getattr(torch.ops, namespace), name, None):
            _add_autocast(f"{namespace}::{name}", product, "cuda")
            _add_autocast(f"{namespace}::{name}", product, "cpu")


@functools.cache
def _add_autocast(name: str, product: Any, device: str) -> None:
    @torch.library.impl(name, f"Autocast{device.upper()}")
    def in_16_bits(tokens: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """From (token, input) and (expert, input, output) to (token, output)."""
        dtype, outputs = torch.get_autocast_dtype(device), weight.shape[-1]
        tokens, weight = tokens.to(dtype), weight.to(dtype)
        more_inputs, more_outputs = (-width % WIDTH_MULTIPLE for width in weight.shape[-2:])
        with torch.autocast(device, enabled=False):
            if not (more_inputs or more_outputs) or (tokens.ndim, weight.ndim) != (2, 3):
                return product(tokens, weight, *args, **kwargs)
            tokens = F.pad(tokens, (0, more_inputs))
            weight = F.pad(weight, (0, more_outputs, 0, more_inputs))
            return product(tokens, weight, *args, **kwargs)[:, :outputs].contiguous()
