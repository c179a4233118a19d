"""For code that may meet a sharded model. On a plain one, it imports nothing of FSDP2."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .summary import trace_macs
from .wrappers import is_empty, is_shard, is_sharded


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The items of the model's outermost ModuleLists and Sequentials, such as a GPT's layers.

    Lists inside a block stay whole: they may hold experts, which not every rank runs. What is in
    no block, or shares a parameter across blocks, is gathered for the whole pass.
    """

    def items(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
                yield child
            else:
                yield from items(child)

    def uses(module: nn.Module, parameters: set[nn.Parameter]) -> int:
        return sum(p in parameters for _, p in module.named_parameters(remove_duplicate=False))

    blocks = {block: set(block.parameters()) for block in items(model)}
    return [block for block, own in blocks.items() if own and uses(block, own) == uses(model, own)]


def whole_tensor(tensor: Any) -> Tensor:
    """The tensor that this is a shard of. Every rank must call it."""
    return tensor.full_tensor() if is_shard(tensor) else tensor


def gathers_in_bf16(model: nn.Module) -> bool:
    return vars(model).get("gathers_in_bf16", False)


def reshard(model: Any) -> None:
    """After forward passes with no backward pass, which leave the outermost parameters whole."""
    if is_sharded(model):
        model.reshard()


def runnable(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """In this block, a model that was built empty for FSDP2 runs too, on stand-in weights."""
    if not is_empty(model):
        return contextlib.nullcontext()
    from .fsdp.empty_models import stand_in_weights

    return stand_in_weights(model)


def count_macs(model: nn.Module, example: Any) -> int | None:
    """Of one forward pass. None if the model cannot be traced."""
    try:
        with runnable(model):
            return trace_macs(model, example, max_depth=1)[0]
    except Exception:
        return None
