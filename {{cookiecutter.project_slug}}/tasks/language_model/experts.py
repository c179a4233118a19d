"""Let the experts of a mixture of experts follow autocast, as every other linear layer does."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# torch's product of each token with its expert's matrix, and what transformers compiles instead.
GROUPED_PRODUCTS = [("aten", "_grouped_mm"), ("transformers", "grouped_mm_fallback")]
WIDTH_MULTIPLE = 8  # the 16-bit kernels take no other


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
