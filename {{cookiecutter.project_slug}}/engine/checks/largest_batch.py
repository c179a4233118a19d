"""Find the largest micro-batch that fits into the GPU's memory, by trying."""

import gc
from collections.abc import Callable

import torch

LARGEST_TRIED = 4096
SHARE_OF_THE_MEMORY = 0.9  # the rest is for NCCL, and for the gaps that a long run leaves


def find_largest(start: int, try_size: Callable[[int], None]) -> int | None:
    """Of `start` and its doubles, or else of its halves. None if not even one sample fits."""
    size = start
    if _fits(try_size, size):
        while 2 * size <= LARGEST_TRIED and _fits(try_size, 2 * size):
            size *= 2
        return size
    while size := size // 2:
        if _fits(try_size, size):
            return size
    return None


def _fits(try_size: Callable[[int], None], size: int) -> bool:
    _limit_memory(SHARE_OF_THE_MEMORY)
    try:
        try_size(size)
    except torch.OutOfMemoryError:
        return False
    finally:
        _limit_memory(1.0)
    return True


def _limit_memory(share: float) -> None:
    gc.collect()  # the last try's model may live on in a cycle
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(share)
