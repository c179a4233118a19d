"""Move a batch to the device, without making the GPU wait."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

_copy_stream = functools.cache(torch.cuda.Stream)  # one for each device


def to_device(data: Any, device: torch.device) -> Any:
    """Move all tensors in a batch, which may be any nest of tuples, lists and dicts."""
    if isinstance(data, torch.Tensor):
        if device.type == "cuda" and data.is_cpu:
            return _copy_to_gpu(data, device)
        return data.to(device)
    if hasattr(data, "to"):  # such as a PackedSequence, or a tokenizer's output
        return data.to(device)
    if isinstance(data, Mapping):
        return {key: to_device(value, device) for key, value in data.items()}
    if isinstance(data, list | tuple):
        moved = [to_device(value, device) for value in data]
        is_named_tuple = hasattr(data, "_fields")
        return type(data)(*moved) if is_named_tuple else type(data)(moved)
    return data


def _copy_to_gpu(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On a stream of its own, so that the copy overlaps with what the GPU still has to do."""
    copying = _copy_stream(device)
    computing = torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        tensor = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)  # or the next copy could be given its memory too early
    return tensor
