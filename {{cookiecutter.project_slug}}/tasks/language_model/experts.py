"""Let the experts of a mixture of experts follow autocast, as every other linear layer does."""

import functools
from typing import Any

import torch
from torch import Tensor

# torch's product of each token with its expert's matrix, and what transformers compiles instead.
GROUPED_PRODUCTS = [("aten", "_grouped_mm"), ("transformers", "grouped_mm_fallback")]
WIDTH_MULTIPLE = 8  # the 16-bit kernels take no other


def autocast_experts() -> None:
    """Those products ignore it, and in 32 bits a GPU runs them one expert after another."""
    for namespace, name in GROUPED_PRODUCTS:
        if product := getattr(getattr(torch.ops, namespace), name, None):
            _add_autocast(f"{namespace}::{name}", product)


@functools.cache
def _add_autocast(name: str, product: Any) -> None:
    @torch.library.impl(name, "AutocastCUDA")
    def in_16_bits(tokens: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if all(width % WIDTH_MULTIPLE == 0 for width in weight.shape[-2:]):
            dtype = torch.get_autocast_dtype("cuda")
            tokens, weight = tokens.to(dtype), weight.to(dtype)
        with torch.autocast("cuda", enabled=False):
            return product(tokens, weight, *args, **kwargs)
