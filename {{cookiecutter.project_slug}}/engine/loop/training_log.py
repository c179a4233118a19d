"""The training metrics of a logged step. They are read a step late, so that no GPU stands still."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from engine.folder.progress import Progress
from engine.folder.reporting import Reporter
from engine.loop.async_reads import send_to_host
from engine.loop.loading import Loaders
from engine.loop.nonfinite import Guard
from engine.loop.speed import Speedometer
from utils.checkpoint import check_finite


@dataclass
class TrainingLog:
    """Every rank makes the same calls."""

    state: Mapping[str, Any]
    progress: Progress
    guard: Guard
    speed: Speedometer
    loaders: Loaders
    reporter: Reporter

    def add_row(self, epoch: float, lr: float, grad_norm: Tensor, with_evaluation: bool) -> None:
        """For the update that has just been made. `with_evaluation` also requests that."""
        progress, losses = self.progress, self.state["losses"]
        step, unreadable = progress.step, set(self.loaders.skipped)
        grad_norm, read_speed = send_to_host(grad_norm), self.speed.finish_lap()

        def write() -> None:
            row = losses.average_stats | {"lr": float(lr), "grad_norm": grad_norm.item()}
            row |= read_speed() | progress.count_skipped(unreadable)
            losses.reset()
            if with_evaluation:  # a checkpoint may have to hold the row until then
                if self.loaders.world.is_logger:
                    row = self.reporter.with_notes(step, epoch, row)
                progress.request_evaluation(row)
            else:
                self.reporter.write(step, epoch, row, validation={})
            if not math.isfinite(row.get("loss", 0)):
                check_finite(self.state["model"], step)

        self.guard.when_settled(write)
        if with_evaluation:
            self.guard.settle()
