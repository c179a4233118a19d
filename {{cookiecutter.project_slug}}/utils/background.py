"""Write checkpoints while training goes on."""

import copy
import os
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


class BackgroundWriter:
    """Runs one write at a time on a thread, from a copy that training cannot change.

    Leaving the `with` block waits for it. Its failure is raised by the next call of any method.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._buffers: list[Tensor] = []
        os.register_at_fork(
            before=self._join
        )  # a loader worker must not inherit a half-written file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *rest: object) -> None:
        self._join()
        if kind is None:
            self.check()

    def copy(self, state: Any) -> Any:
        """Once the last write is done, a deep copy with all tensors on the CPU.

        It goes into the last copy's memory, because touching new pages takes longer than copying.
        """
        self._join()
        self.check()
        tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
        spare, self._buffers = iter(self._buffers), []
        copies: dict[object, Tensor] = {}
        by_identity: dict[int, Any] = {}
        for tensor in (tensor for tensor in tensors if tensor.layout == torch.strided):
            key = (tensor.device, tensor.data_ptr(), _form(tensor))  # tied weights stay tied
            if key not in copies:
                buffer = next(spare, None)
                if buffer is None or _form(buffer) != _form(tensor):
                    buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                copies[key] = buffer.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
                self._buffers.append(buffer)
            by_identity[id(tensor)] = copies[key]
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copy.deepcopy(state, by_identity)

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except Exception as error:
                self._error = error

        self._join()
        self.check()
        self._thread = threading.Thread(target=run, name="checkpoint writer")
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
