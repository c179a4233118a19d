"""How fast a run is: its rates, and its share of the GPUs' peak arithmetic (MFU)."""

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
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Speedometer:
    """Samples and the task's units a second, and the share of the time spent waiting for data."""

    def __init__(self, cfg: Config, task: Task, model: nn.Module, device: torch.device, count: int):
        """For `count` such devices. Make it while the model is still on the CPU."""
        self.unit, self.most_samples_per_s = task.unit, 0.0
        peak = cfg.peak_tflops or find_peak_tflops(device, resolve_precision(cfg.precision, device))
        if not peak or cfg.unfreeze_at:  # unfreezing changes the arithmetic
            return
        try:
            with preserve_rng():  # the first weights are yet to be drawn
                if flops := task.flops_per_sample(model):
                    self.most_samples_per_s = count * peak * 1e12 / flops
        except Exception as error:  # this figure is not worth a run
            log.warning("No mfu is logged, as flops_per_sample() has failed: %r", error)

    def restart(self) -> None:
        self._start = Moment()
        self._totals: dict[str, float] = {}

    def add(self, samples: int, units: float, wait_seconds: float) -> None:
        amounts = {f"{self.unit}_per_s": units, "samples_per_s": samples, "data_wait": wait_seconds}
        self._totals = {key: self._totals.get(key, 0) + value for key, value in amounts.items()}

    def finish_lap(self) -> Callable[[], dict[str, float]]:
        """Restart without waiting for the GPU, and give a function that reads the lap later."""
        start, totals = self._start, self._totals
        self.restart()
        return functools.partial(self._read, totals, start, self._start)

    def _read(self, totals: dict[str, float], start: Moment, end: Moment) -> dict[str, float]:
        seconds = end.seconds_since(start)
        row = {key: total / seconds for key, total in totals.items()}
        if self.most_samples_per_s:
            row["mfu"] = row["samples_per_s"] / self.most_samples_per_s
        return row | {"memory_gb": peak_memory() / 1e9}
