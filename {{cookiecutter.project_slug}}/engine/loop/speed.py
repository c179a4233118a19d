"""How fast a run is: its rates, and its share of the GPUs' peak arithmetic (MFU)."""

import copy
import functools
import logging
import resource
import sys
from collections.abc import Callable

import torch
from torch import nn

from config import Config
from engine.loop.async_reads import Moment
from tasks.base import Task
from utils.precision import resolve_precision
from utils.seeding import preserve_rng

log = logging.getLogger(__name__)

# The makers' figures for dense 16-bit products with 32-bit sums. The first name that fits counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100 SXM2": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def find_peak_tflops(device: torch.device, precision: str) -> float | None:
    """None where it is not known."""
    if device.type != "cuda" or precision == "fp32":
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    if words & {"MIG", "Laptop", "Ti", "D"}:  # a part of a GPU, or another one of a like name
        return None
    return next((peak for name, peak in PEAK_TFLOPS.items() if set(name.split()) <= words), None)


def peak_memory() -> int:
    """The most bytes that this process has had on its GPU or, without one, in RAM."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


class Speedometer:
    """Samples and `unit`s a second since `restart`, and the share spent waiting for data.

    `most_samples_per_s` is what the devices' peak arithmetic would allow, and gives `mfu`.
    """

    def __init__(self, unit: str = "samples", most_samples_per_s: float | None = None) -> None:
        self.unit, self.most_samples_per_s = unit, most_samples_per_s
        self.restart()

    def restart(self) -> None:
        self._start, self._samples, self._units, self._wait = Moment(), 0, 0.0, 0.0

    def add(self, samples: int, units: float, wait_seconds: float) -> None:
        self._samples += samples
        self._units += units
        self._wait += wait_seconds

    def finish_lap(self) -> Callable[[], dict[str, float]]:
        """Restart without waiting for the GPU, and give a function that reads the lap later."""
        lap = copy.copy(self)
        self.restart()
        return functools.partial(lap._read_at, self._start)

    def _read_at(self, end: Moment) -> dict[str, float]:
        if not self._samples:
            return {}
        seconds = end.seconds_since(self._start)
        rates = {f"{self.unit}_per_s": self._units, "samples_per_s": self._samples}
        row = {key: total / seconds for key, total in (rates | {"data_wait": self._wait}).items()}
        if self.most_samples_per_s:
            row["mfu"] = row["samples_per_s"] / self.most_samples_per_s
        return row | {"memory_gb": peak_memory() / 1e9}


def create_speedometer(
    cfg: Config, task: Task, model: nn.Module, device: torch.device, replicas: int
) -> Speedometer:
    """Make it while the model is still on the CPU."""
    peak = cfg.peak_tflops or find_peak_tflops(device, resolve_precision(cfg.precision, device))
    if not peak or cfg.unfreeze_at:  # unfreezing changes the arithmetic
        return Speedometer(task.unit)
    try:
        with preserve_rng():  # the first weights are yet to be drawn
            flops = task.flops_per_sample(model)
    except Exception as error:  # this figure is not worth a run
        log.warning("No mfu is logged, as flops_per_sample() has failed: %r", error)
        flops = None
    return Speedometer(task.unit, replicas * peak * 1e12 / flops if flops else None)
