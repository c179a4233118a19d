"""timm's optimizers, by name."""

from typing import Any

from timm.optim import create_optimizer_v2, get_optimizer_info, list_optimizers
from torch.optim import Optimizer

from ..errors import UsageError, check_choice


def check_name(name: str) -> None:
    check_choice("optimizer", name, [str(known) for known in list_optimizers()])
    if get_optimizer_info(name).second_order:
        raise UsageError(f"{name} needs second derivatives, which the loop does not compute.")


def create_timm_optimizer(name: str, groups: Any, lr: float, given: dict[str, Any]) -> Optimizer:
    check_name(name)
    try:
        return create_optimizer_v2(groups, name, lr, **given)
    except (AssertionError, ImportError) as error:  # the names for Apex and bitsandbytes
        raise UsageError(f"timm cannot make {name} here: {error}") from error
    except (ValueError, IndexError) as error:  # Adan, for one, takes three betas
        cure = " ".join(f"--optimizer.{key} null" for key in given)
        raise UsageError(
            f"{name} does not take {given} ({error}). For its own defaults, add {cure}."
        ) from error
