"""Restore the state of any optimizer exactly."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..wrappers import fit_saved


def load_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Restore all that moved in training, but keep today's settings, such as weight decay.

    Parameters are matched by name where they have one, so parts can be frozen or regrouped.
    """
    today = optimizer.state_dict()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    saved_groups = {name: group for group in saved["param_groups"] for name in _ids(group)}
    saved_ids = {name: i for group in saved["param_groups"] for name, i in _ids(group).items()}
    for group in today["param_groups"]:
        for name, index in _ids(group).items():
            if saved_ids.get(name) in saved["state"]:
                state = saved["state"][saved_ids[name]]
                today["state"][index] = {k: _fit(v, parameters[index]) for k, v in state.items()}
        if known := [name for name in _ids(group) if name in saved_groups]:
            group.update(_moved_values(saved_groups[known[0]], group))

    # What belongs to no parameter, such as a counter or Kron's random generator.
    today["state"] |= {k: copy.deepcopy(v) for k, v in saved["state"].items() if isinstance(k, str)}
    today |= {k: copy.deepcopy(v) for k, v in saved.items() if k not in ("state", "param_groups")}
    optimizer.load_state_dict(today)

    # torch loads all state in its parameter's type, though an optimizer may keep another.
    for index, parameter in enumerate(parameters):
        for key, value in today["state"].get(index, {}).items():
            is_unusual = isinstance(value, Tensor) and value.dtype != torch.float32
            if is_unusual and key != "step" and parameter.dtype == torch.float32:
                optimizer.state[parameter][key] = value.to(parameter.device)


def _moved_values(saved: Mapping[str, Any], today: Mapping[str, Any]) -> dict[str, Any]:
    """The rate, and whatever else of a group the scheduler or the optimizer itself has changed."""
    initial = saved.get("initial_values", {})
    moved = {}
    for key, value in hyperparameters(saved).items():
        was_added = key not in today
        has_changed = key in initial and (isinstance(value, Tensor) or value != initial[key])
        is_cycled = key in ("betas", "momentum") and "max_momentum" in today  # as by OneCycleLR
        if key == "lr" or was_added or has_changed or is_cycled:
            moved[key] = copy.deepcopy(value)
    return moved


def _fit(value: Any, parameter: Tensor) -> Any:
    """A copy, sharded and laid out in memory like its parameter, as fused kernels assume."""
    if parameter.ndim and getattr(value, "shape", None) == parameter.shape:
        own = torch.empty_like(parameter, dtype=value.dtype)
        return own.copy_(fit_saved(value, own))
    return copy.deepcopy(value)


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in ("params", "param_names", "initial_values")}


def _ids(group: Mapping[str, Any]) -> dict[str | int, int]:
    """The place of each parameter in the state dict, by its name if it has one."""
    return dict(zip(group.get("param_names", group["params"]), group["params"], strict=True))
