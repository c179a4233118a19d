"""Count a model's parameters and operations."""

import logging
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .seeding import preserve_rng
from .wrappers import eval_mode, is_empty, unwrap_model

log = logging.getLogger(__name__)


def get_net_params(net: nn.Module, requires_grad: bool = True) -> int:
    """The number of trainable parameters or, with `requires_grad=False`, of all."""
    return sum(p.numel() for p in net.parameters() if p.requires_grad or not requires_grad)


def print_networks(
    models: nn.Module | Iterable[nn.Module], example: Any = None, max_depth: int = 1
) -> list[int | None]:
    """Log each model's parameters and multiply-accumulates (MACs), and return the MACs.

    `example` is the input: a tuple of arguments, a dict of keyword arguments, or one argument.
    Without it, or if a model cannot be traced, only the parameters are counted.
    """
    models = [unwrap_model(m) for m in ([models] if isinstance(models, nn.Module) else models)]
    macs = [_log_table(model, example, max_depth) for model in models]
    total = get_net_params(nn.ModuleList(models), requires_grad=False)
    log.info("Total: %.3f M parameters", total / 1e6)
    return macs


def _log_table(model: nn.Module, example: Any, max_depth: int) -> int | None:
    if example is None or is_empty(model):
        return None
    try:
        macs, table = trace_macs(model, example, max_depth)
    except Exception as error:  # tracing fails in many ways, and a table is not worth a run
        reason = str(error).partition("\n")[0]  # the rest may be a whole tensor
        log.warning("No table of MACs: %s cannot be traced (%s)", type(model).__name__, reason)
        return None
    # fvcore says flops, but counts a multiplication and its addition as one.
    log.info("%s\n%s MACs for the example", table.replace("#flops", "#MACs "), f"{macs:,}")
    return macs


def trace_macs(model: nn.Module, example: Any, max_depth: int) -> tuple[int, str]:
    """The MACs, and their table."""
    with (
        eval_mode(model),
        preserve_rng(),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
    ):
        from fvcore.nn import FlopCountAnalysis, flop_count_table

        analysis = FlopCountAnalysis(_Call(model, example), ())
        analysis.set_op_handle("aten::scaled_dot_product_attention", _attention_macs)
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        return int(analysis.total()), flop_count_table(analysis, max_depth, show_param_shapes=False)


class _Call(nn.Module):
    """Holds the example, because the tracer itself takes nothing but tensors."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.net = model
        self.example = example

    def forward(self) -> Any:
        if isinstance(self.example, Mapping):
            return self.net(**self.example)
        if isinstance(self.example, tuple):
            return self.net(*self.example)
        return self.net(self.example)


def _attention_macs(inputs: list[Any], outputs: list[Any]) -> int:
    """The two matrix products of fused attention, which fvcore leaves out."""
    query, key, value = (tensor.type().sizes() for tensor in inputs[:3])
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
