"""Take over the optimizer that a task's `build_optimizer` made."""

import inspect
import logging
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer

from config import Config
from utils.errors import UsageError
from utils.optim import prepare_optimizer
from utils.wrappers import plain_key

log = logging.getLogger(__name__)


def adopt_optimizer(cfg: Config, optimizer: Optimizer, model: nn.Module) -> None:
    """Refuse what the loop cannot drive, and prepare the rest for an exact resume."""
    kind = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"build_optimizer() gave a {kind}. Give one Optimizer, with its groups.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(f"build_optimizer() gave {kind}, which needs a closure. Use another.")
    if getattr(optimizer, "is_second_order", False):
        raise UsageError(f"{kind} needs second derivatives, which the loop does not compute.")
    if hasattr(optimizer, "eval"):
        raise UsageError(
            f"{kind} swaps the weights in its eval(), which the loop never calls. For averaged "
            "weights, use another optimizer with --ema_decay."
        )
    names = {parameter: plain_key(name) for name, parameter in model.named_parameters()}
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if held - names.keys():
        raise UsageError(
            "build_optimizer() holds parameters that are not the model's. Their gradients would "
            "not be shared among processes, so make them a part of the model."
        )
    left_out = [name for p, name in names.items() if p.requires_grad and p not in held]
    if left_out:
        raise UsageError(
            f"build_optimizer() leaves out {len(left_out)} trainable parameter(s), such as "
            f"{left_out[0]}, whose gradients would pile up. Add them, or name them in --freeze."
        )
    for group in optimizer.param_groups:
        group["param_names"] = [names[parameter] for parameter in group["params"]]
    _warn_of_unused_settings(optimizer, cfg.optimizer, cfg.given)
    prepare_optimizer(optimizer)


def _warn_of_unused_settings(optimizer: Optimizer, settings: Any, given: Collection[str]) -> None:
    """A sweep over a flag that the task passes over would give one result many times."""
    groups = optimizer.param_groups
    unused = []
    for name in ("lr", "weight_decay", "betas", "eps", "momentum"):
        values = [group[name] for group in groups if name in group]
        if values and getattr(settings, name) not in (None, *values):
            unused.append(name)
    if len({float(group["lr"]) * group.get("lr_scale", 1) for group in groups}) == 1:
        unused += [name for name in ("lr_scales", "layer_decay") if getattr(settings, name)]
    if settings.lr_scaling != "none" and settings.lr in [group["lr"] for group in groups]:
        unused.append("lr_scaling")
    if settings.name not in type(optimizer).__name__.lower():
        unused.append("name")
    flags = [f"--optimizer.{name}" for name in unused if f"optimizer.{name}" in given]
    if flags:
        log.warning("The task's build_optimizer() does not seem to follow %s.", ", ".join(flags))
