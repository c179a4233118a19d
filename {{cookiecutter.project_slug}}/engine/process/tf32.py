"""Switch TF32 off for a while, whether a task has used torch's older switches or its newer ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.backends import cudnn


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Its rounding depends on the batch's size, and would pass for a fault."""
    with preserve_tf32():
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        for backend in _with_fp32_precision():
            backend.fp32_precision = "ieee"
        yield


@contextlib.contextmanager
def preserve_tf32() -> Iterator[None]:
    """The older switches overwrite the newer, so they are put back first."""
    with contextlib.ExitStack() as afterwards:
        for backend in _with_fp32_precision():
            afterwards.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # Reading an older one raises an error where the newer disagree with it.
        with contextlib.suppress(RuntimeError):
            afterwards.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        with contextlib.suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
            afterwards.callback(torch.set_float32_matmul_precision, precision)
        yield


def _with_fp32_precision() -> list[Any]:
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        return []
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
