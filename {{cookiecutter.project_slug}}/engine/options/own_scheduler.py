"""Drive the scheduler that a task's `build_scheduler` made: torch's, timm's or the user's own."""

import inspect
import logging
import warnings
from typing import Any

from torch.optim import Optimizer

from config import Config
from utils.errors import UsageError
from utils.schedulers import WarmupScheduler

log = logging.getLogger(__name__)


def adopt_scheduler(
    cfg: Config, scheduler: Any, optimizer: Optimizer, total_steps: int, best: tuple[str, str]
) -> Any:
    """`best` is the metric that `best` follows, with its direction."""
    flags = sorted(f"--{key}" for key in cfg.given if key.startswith("scheduler."))
    if flags:
        log.warning("The task builds its own scheduler, so it ignores %s.", ", ".join(flags))
    if isinstance(scheduler, WarmupScheduler):
        return scheduler
    if not callable(getattr(scheduler, "step", None)):
        raise UsageError(
            f"build_scheduler() gave a {type(scheduler).__name__}, which has no step(). For a "
            "function of the step, return torch.optim.lr_scheduler.LambdaLR(optimizer, function)."
        )
    own = OwnScheduler(scheduler, optimizer, total_steps, *best)
    # OneCycleLR, for one, puts its own rate in the place of the optimizer's.
    rates = [float(group["initial_values"]["lr"]) for group in optimizer.param_groups]
    peaks = set(map(float, own.base_lrs))
    cure = 'Give it the rates of the groups: [group["lr"] for group in optimizer.param_groups].'
    if len(set(rates)) > 1 and len(peaks) == 1:
        raise UsageError(
            "build_scheduler() gives all parts of the model one rate, which undoes layer_decay, "
            f"lr_scales or the optimizer's own groups. {cure}"
        )
    if "optimizer.lr" in cfg.given and rates[0] not in peaks:
        log.warning("The task's scheduler sets its own rate, and ignores --optimizer.lr. %s", cure)
    return own


class OwnScheduler:
    """Gives any scheduler the methods of `WarmupScheduler`.

    It is stepped after each update or, if its `step` takes a metric, after each evaluation.
    """

    def __init__(
        self, scheduler: Any, optimizer: Optimizer, total_steps: int, metric: str, direction: str
    ) -> None:
        self.scheduler, self.optimizer, self.metric = scheduler, optimizer, metric
        kind, groups = type(scheduler).__name__, optimizer.param_groups
        self.is_timms = hasattr(scheduler, "step_update")
        inner = getattr(scheduler, "lr_scheduler", scheduler)  # timm's plateau holds one of torch's
        self.follows_metric = _needs_an_argument(inner.step) and not hasattr(inner, "step_update")
        if self.follows_metric and getattr(inner, "mode", direction) != direction:
            raise UsageError(
                f"build_scheduler() gave a {kind} with mode {inner.mode!r}, but it follows "
                f"{metric}, whose direction is {direction!r}. Change its mode, or --best_metric."
            )
        if not self.is_timms and any(group.get("lr_scale", 1) != 1 for group in groups):
            raise UsageError(
                f"the optimizer has timm's `lr_scale` in its groups, which {kind} would pass over. "
                "Use one of timm's schedulers, or --optimizer.layer_decay."
            )

        self.first_lrs = self.get_last_lr()
        self.base_lrs = [g.get("max_lr", g.get("initial_lr", g["lr"])) for g in groups]
        self.last_epoch = 0
        self.metric_values: list[float] = []
        self.recipe = repr([kind, total_steps, self.first_lrs, self._state()])

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self) -> None:
        self.last_epoch += 1
        if self.follows_metric:
            return
        if self.is_timms:  # it heeds one of the two, by its t_in_epochs
            self.scheduler.step(self.last_epoch)
            self.scheduler.step_update(self.last_epoch)
        else:
            with warnings.catch_warnings():  # the optimizer makes no step when fp16 overflows
                warnings.filterwarnings("ignore", "Detected call of|Seems like")
                self.scheduler.step()

    def after_evaluation(self, value: float, evaluations_since_best: int = 0) -> None:
        if not self.follows_metric:
            return
        self.metric_values.append(value)
        if self.is_timms:
            self.scheduler.step(len(self.metric_values), value)
        else:
            self.scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        return {
            "last_epoch": self.last_epoch,
            "recipe": self.recipe,
            "metric": self.metric,
            "metric_values": self.metric_values,
            "state": self._state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the schedule is not what it was, today's is played forward to the saved step."""
        is_unchanged = state.get("recipe") == self.recipe
        if is_unchanged and state["state"] is not None and not self.follows_metric:
            self.last_epoch = state["last_epoch"]
            self.scheduler.load_state_dict(state["state"])
            return
        if state.get("metric_values") and state["metric"] != self.metric:
            raise UsageError(
                f"the task's scheduler has followed {state['metric']} so far, and cannot change "
                f"to {self.metric}. Resume with --best_metric {state['metric']}."
            )
        if not is_unchanged:
            log.warning(
                "The task's schedule, its length or its rate has changed. It goes on as if it had "
                "been today's from the start."
            )
        # Those that follow a metric are always played forward: timm's saves only part of its state.
        for group, lr in zip(self.optimizer.param_groups, self.first_lrs, strict=True):
            group["lr"] = lr
        for _ in range(state["last_epoch"]):
            self.step()
        for value in state.get("metric_values", []):
            self.after_evaluation(value)

    def _state(self) -> Any:
        return self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else None


def _needs_an_argument(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
