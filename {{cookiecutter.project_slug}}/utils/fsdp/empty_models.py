"""Models without weights: their parameters are on the meta device, and their buffers are real."""

import contextlib
import itertools
import math
import mmap
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..sharding import find_blocks

_stand_ins = WeakIdKeyDictionary()


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules that are built in this block get parameters on the meta device.

    `torch.device("meta")` would also lose what no checkpoint holds, such as rotary frequencies.
    """
    replacements = WeakIdKeyDictionary()  # so that a parameter of two modules stays one

    def replace(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or parameter in _stand_ins:  # peft registers some in each pass
            return None
        if parameter not in replacements:
            empty = torch.empty_like(parameter, device="meta")
            replacements[parameter] = nn.Parameter(empty, parameter.requires_grad)
            vars(replacements[parameter]).update(vars(parameter))
        return replacements[parameter]

    with register_module_parameter_registration_hook(replace):
        yield


@contextlib.contextmanager
def stand_in_weights(model: nn.Module) -> Iterator[None]:
    """Let an empty model run on the CPU, to try how it behaves.

    All its matrices are views of the same random numbers, so they take the memory of the largest.
    """
    empty = [parameter for parameter in model.parameters() if parameter.is_meta]
    noise = {}
    for dtype in {parameter.dtype for parameter in empty}:
        size = max(parameter.numel() for parameter in empty if parameter.dtype == dtype)
        noise[dtype] = torch.empty(size, dtype=dtype)
        noise[dtype].normal_(std=0.02, generator=torch.Generator().manual_seed(0))

    stand_ins = {}
    for parameter in empty:
        values = noise[parameter.dtype][: parameter.numel()].view(parameter.shape)
        values = values if parameter.ndim > 1 else torch.ones_like(values)
        stand_ins[parameter] = nn.Parameter(values, parameter.requires_grad)
    _stand_ins.update(dict.fromkeys(stand_ins.values()))
    replace_parameters(model, stand_ins)
    try:
        with _skipping_repeats(find_blocks(model)):
            yield
    finally:
        replace_parameters(model, {new: old for old, new in stand_ins.items()})


@contextlib.contextmanager
def _skipping_repeats(blocks: list[nn.Module]) -> Iterator[None]:
    """A block that is like the one before it repeats its output. Eighty would take minutes."""
    outputs: list[Any] = []

    def repeat(*arguments: Any, **options: Any) -> Any:
        return outputs[-1]

    with contextlib.ExitStack() as stack:
        for block in blocks:
            hook = block.register_forward_hook(lambda _, inputs, output: outputs.append(output))
            stack.enter_context(hook)
        for before, block in itertools.pairwise(blocks):
            if repr(block) == repr(before):
                stack.enter_context(mock.patch.object(block, "forward", repeat))
        yield


def keep_weights_on_disk(model: nn.Module, folder: Path) -> None:
    """Give an empty model room in a nameless file there, so that it need not fit into memory."""
    sizes = {p: mmap.PAGESIZE * math.ceil(p.nbytes / mmap.PAGESIZE) for p in model.parameters()}
    with tempfile.TemporaryFile(dir=folder) as file:
        for size in sizes.values():  # a full disk raises here, where it would kill us later
            file.write(bytes(size))
        file.flush()
        pages = mmap.mmap(file.fileno(), 0)
    mapped, offset = {}, 0
    for empty, size in sizes.items():
        values = torch.frombuffer(pages, dtype=empty.dtype, count=empty.numel(), offset=offset)
        mapped[empty] = nn.Parameter(values.view(empty.shape), empty.requires_grad)
        offset += size
    replace_parameters(model, mapped)


def replace_parameters(model: nn.Module, new: Mapping[nn.Parameter, nn.Parameter]) -> None:
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter in new:
                module._parameters[name] = new[parameter]
