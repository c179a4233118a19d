"""Values and times of a GPU that are read later, so that it need not be waited for now."""

import time
from typing import Any

import torch
from torch import Tensor


class Moment:
    """When the GPU will have done all that it has been given so far. Without one, now."""

    def __init__(self) -> None:
        self._time = time.perf_counter()
        self._event: Any = None
        if torch.cuda.is_initialized():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        """What the GPU has been given since keeps it busy meanwhile."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        self.wait()
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return earlier._event.elapsed_time(self._event) / 1000


def send_to_host(value: Any) -> Any:
    """A tensor's copy on the CPU. Read it only after waiting for a `Moment` that was made later."""
    if not isinstance(value, Tensor):
        return value
    return value.to("cpu", non_blocking=not value.is_mps)
