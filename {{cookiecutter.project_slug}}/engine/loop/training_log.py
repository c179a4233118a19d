"""The training metrics of a logged step. They are read a step late, so that no GPU stands still."""

import math
from dataclasses import dataclass

from torch import Tensor

from engine.folder.reporting import Reporter
from engine.loop.async_reads import send_to_host
from engine.loop.loading import Loaders
from engine.loop.nonfinite import Guard
from utils.checkpoint import check_finite
from utils.metrics import Speedometer


@dataclass
class TrainingLog:
    """Every rank makes the same calls."""

    guard: Guard
    speed: Speedometer
    loaders: Loaders
    reporter: Reporter

    def add_row(self, epoch: float, lr: float, grad_norm: Tensor, with_evaluation: bool) -> None:
        """For the update that has just been made. `with_evaluation` also requests that."""
        progress, losses = self.guard.progress, self.guard.state["losses"]
        step, unreadable = progress.step, set(self.loaders.skipped)
        grad_norm, read_speed = send_to_host(grad_norm), self.speed.finish_lap()

        def write() -> None:
            row = losses.average_stats | {"lr": float(lr), "grad_norm": grad_norm.item()}
            row |= read_speed() | progress.count_skipped(unreadable)
            losses.reset()
            if with_evaluation:
                progress.request_evaluation(row)
            else:
                self.reporter.write(step, epoch, row, val={})
            if not math.isfinite(row.get("loss", 0)):
                check_finite(self.guard.state["model"], step)

        self.guard.when_settled(write)
        if with_evaluation:
            self.guard.settle()
