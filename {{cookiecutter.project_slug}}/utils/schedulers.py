"""Learning-rate schedules. In all but `plateau`, the step and the arguments decide the rate."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .errors import UsageError, check_choice


class WarmupScheduler(LRScheduler):
    """Rises to the peak in `warmup` updates, then falls to `ratio` times the peak at `total`.

    Call `step()` after each update. A new schedule is a subclass with its own `decay`.
    """

    def __init__(
        self, optimizer: Optimizer, warmup: int, total: int, ratio: float, last_epoch: int = -1
    ) -> None:
        if warmup < 0 or total < 1 or not 0 <= ratio <= 1:
            raise UsageError(
                "a schedule needs warmup >= 0, total >= 1 and a ratio from 0 to 1, "
                f"not {warmup}, {total} and {ratio}."
            )
        self.warmup, self.total, self.ratio = warmup, total, ratio
        for group in optimizer.param_groups:  # torch insists on it when last_epoch is given
            group.setdefault("initial_lr", group["lr"])
        super().__init__(optimizer, last_epoch)

    def decay(self, progress: float) -> float:
        """From 1 at the end of the warm-up (progress 0) to 0 at `total` (progress 1)."""
        raise NotImplementedError

    def factor(self, step: int) -> float:
        """The share of the peak for the update that follows `step` finished ones."""
        if step >= self.total:
            return self.ratio
        if step < self.warmup:
            return (step + 1) / self.warmup
        progress = (step - self.warmup) / (self.total - self.warmup)
        return 1 - (1 - self.ratio) * (1 - self.decay(progress))

    def get_lr(self) -> list[float | Tensor]:
        return [peak * self.factor(self.last_epoch) for peak in self.base_lrs]

    def after_evaluation(self, value: float, evaluations_since_best: int) -> None:
        """Told of each evaluation, with the value of the metric that `best` follows."""

    def state_dict(self) -> dict[str, Any]:
        """The step alone, so that a new peak or a longer `total` takes effect on resume."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._set_rates()

    def _set_rates(self) -> None:
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


class WarmupLinearScheduler(WarmupScheduler):
    def decay(self, progress: float) -> float:
        return 1 - progress


class CosineScheduler(WarmupScheduler):
    """Half a cosine wave or, with `quarter`, its first quarter, which stays high for longer."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup: int,
        total: int,
        ratio: float = 0.1,
        quarter: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.quarter = quarter
        super().__init__(optimizer, warmup, total, ratio, last_epoch)

    def decay(self, progress: float) -> float:
        if self.quarter:
            return math.cos(math.pi / 2 * progress)
        return (1 + math.cos(math.pi * progress)) / 2


class WSDScheduler(WarmupScheduler):
    """Warm-up, stable, decay: the peak, then a straight fall over the last `decay_share`."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup: int,
        total: int,
        ratio: float = 0.0,
        decay_share: float = 0.2,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < decay_share <= 1:
            raise UsageError(f"decay_share must be above 0 and at most 1, not {decay_share}.")
        self.decay_share = decay_share
        super().__init__(optimizer, warmup, total, ratio, last_epoch)

    def decay(self, progress: float) -> float:
        return min(1.0, (1 - progress) / self.decay_share)


class ConstantScheduler(WarmupLinearScheduler):
    """The warm-up, then the peak for good."""

    def __init__(self, optimizer: Optimizer, warmup: int, total: int, last_epoch: int = -1) -> None:
        super().__init__(optimizer, warmup, total, 1.0, last_epoch)


class PlateauScheduler(ConstantScheduler):
    """The warm-up, then the peak, which falls after each `patience` evaluations with no new best.

    Each fall multiplies the rate by `drop`, down to `ratio` times the peak.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup: int,
        total: int,
        ratio: float = 0.0,
        patience: int = 3,
        drop: float = 0.3,
    ) -> None:
        self.floor, self.patience, self.drop = ratio, patience, drop
        self.level = 1.0
        super().__init__(optimizer, warmup, total)

    def factor(self, step: int) -> float:
        return super().factor(step) * max(self.level, self.floor)

    def after_evaluation(self, value: float, evaluations_since_best: int) -> None:
        has_stalled = evaluations_since_best > 0 and evaluations_since_best % self.patience == 0
        if has_stalled and self.last_epoch >= self.warmup:
            self.level *= self.drop
            self._set_rates()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "level": self.level}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.level = state_dict.get("level", 1.0)  # the run may have had another schedule so far
        super().load_state_dict(state_dict)


def create_scheduler(
    optimizer: Optimizer,
    total_steps: int,
    name: str = "cosine",
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.0,
    decay_share: float = 0.2,
    plateau_patience: int = 3,
    plateau_factor: float = 0.3,
) -> WarmupScheduler:
    schedules: dict[str, Callable[..., WarmupScheduler]] = {
        "cosine": partial(CosineScheduler, ratio=min_lr_ratio),
        "linear": partial(WarmupLinearScheduler, ratio=min_lr_ratio),
        "quarter_cosine": partial(CosineScheduler, ratio=min_lr_ratio, quarter=True),
        "wsd": partial(WSDScheduler, ratio=min_lr_ratio, decay_share=decay_share),
        "constant": ConstantScheduler,
        "plateau": partial(
            PlateauScheduler, ratio=min_lr_ratio, patience=plateau_patience, drop=plateau_factor
        ),
    }
    check_choice("scheduler", name, schedules)
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_scale", 1)  # timm's layer decay leaves it to the scheduler
    return schedules[name](optimizer, warmup_steps, total_steps)
