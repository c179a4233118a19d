"""Write checkpoints while training goes on."""

import copy
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..distributed import get_world_size, join_group
from ..wrappers import is_shard

SMALLEST_MAPPED_BYTES = 1 << 16
THREAD_NAME = "checkpoint writer"


class BackgroundWriter:
    """Runs one write at a time on a thread, from a copy that training cannot change.

    Leaving the `with` block waits for it. Its failure is raised by the next call of any method.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._buffers: list[Tensor] = []
        # A loader worker must not inherit a half-written file.
        os.register_at_fork(before=self._join)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *rest: object) -> None:
        self._join()
        self._buffers.clear()  # the hook for forks keeps this object alive
        vars(self).pop("group", None)
        if kind is None:
            self.check()

    def reserve(self, state: Any) -> None:
        """Claim the memory for a copy of its tensors on the thread, ahead of the first save."""
        tensors = _distinct_tensors(state)
        self.start(lambda: self._buffers.extend(_buffer_for(t).zero_() for t, *_ in tensors))

    @cached_property
    def group(self) -> dist.ProcessGroup | None:
        """For the threads of all ranks, whose exchanges must not mix with those of training."""
        everyone = list(range(get_world_size()))
        return join_group([everyone], "gloo") if dist.is_initialized() else None

    def copy(self, state: Any) -> Any:
        """Once the last write is done, a deep copy with all tensors on the CPU. Shards stay shared.

        It goes into the last copy's memory, because touching new pages takes longer than copying.
        """
        self._join()
        self.check()
        spare = defaultdict(list)
        while self._buffers:
            spare[_form(self._buffers[-1])].append(self._buffers.pop())
        copies = {id(leaf): leaf for leaf in tree_leaves(state) if is_shard(leaf)}
        for twins in _distinct_tensors(state):
            tensor, fitting = twins[0].detach(), spare[_form(twins[0])]
            self._buffers.append(fitting.pop() if fitting else _buffer_for(tensor))
            self._buffers[-1].copy_(tensor)
            copies |= dict.fromkeys(map(id, twins), self._buffers[-1])
        return copy.deepcopy(state, copies)

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except Exception as error:
                self._error = error

        self._join()
        self.check()
        self._thread = threading.Thread(target=run, name=THREAD_NAME)
        self._thread.start()

    def check(self) -> None:
        """Cheap enough for every step."""
        if self._error:
            raise self._error

    def _join(self) -> None:
        if self._thread:
            self._thread.join()


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _distinct_tensors(state: Any) -> list[list[Tensor]]:
    """Grouped by their memory, so that tied weights stay tied."""
    found = defaultdict(list)
    for leaf in tree_leaves(state):
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
        if is_dense and not leaf.is_meta and not is_shard(leaf):
            found[leaf.device, leaf.data_ptr(), _form(leaf)].append(leaf)
    return list(found.values())


def _buffer_for(tensor: Tensor) -> Tensor:
    """Not pinned, as torch rounds each pinned block up to a power of two."""
    if tensor.nbytes < SMALLEST_MAPPED_BYTES:
        return torch.empty_like(tensor, device="cpu")
    # Shared pages: once a loader worker is forked, the next write would duplicate private ones.
    pages = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype)
    return pages.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
