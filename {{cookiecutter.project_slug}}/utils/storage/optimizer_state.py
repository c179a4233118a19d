"""Restore the state of any optimizer exactly."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..wrappers import is_on_disk, shard_like


def note_initial_values(optimizer: Optimizer) -> None:
    """By these, a resume tells a value that moved in training from a setting that was changed."""
    for group in optimizer.param_groups:
        group["initial_values"] = copy.deepcopy(_hyperparameters(group))


def load_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Restore all that moved in training, but keep today's settings, such as weight decay.

    Parameters are matched by name where they have one, so parts can be frozen or regrouped.
    """
    today = optimizer.state_dict()
    saved_ids = _ids_by_name(saved["param_groups"])
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for name, index in _ids_by_name(today["param_groups"]).items():
        if saved_ids.get(name) in saved["state"]:
            state = saved["state"][saved_ids[name]]
            today["state"][index] = {k: _fit(v, parameters[index]) for k, v in state.items()}

    saved_groups = {name: group for group in saved["param_groups"] for name in _names(group)}
    for group in today["param_groups"]:
        for name in _names(group):
            if name in saved_groups:
                group.update(_moved_values(saved_groups[name], group))
                break

    # What belongs to no parameter, such as a counter or Kron's random generator.
    today["state"] |= {k: copy.deepcopy(v) for k, v in saved["state"].items() if isinstance(k, str)}
    today |= {k: copy.deepcopy(v) for k, v in saved.items() if k not in ("state", "param_groups")}
    optimizer.load_state_dict(today)
    _restore_dtypes(optimizer, parameters, today["state"])


def _moved_values(saved: Mapping[str, Any], today: Mapping[str, Any]) -> dict[str, Any]:
    """The rate, and whatever else of a group the scheduler or the optimizer itself has changed."""
    initial = saved.get("initial_values", {})
    moved = {}
    for key, value in _hyperparameters(saved).items():
        was_added = key not in today
        has_changed = key in initial and (isinstance(value, Tensor) or value != initial[key])
        is_cycled = key in ("betas", "momentum") and "max_momentum" in today  # as by OneCycleLR
        if key == "lr" or was_added or has_changed or is_cycled:
            moved[key] = copy.deepcopy(value)
    return moved


def _restore_dtypes(
    optimizer: Optimizer, parameters: list[Tensor], states: Mapping[Any, Any]
) -> None:
    """torch loads all state in its parameter's type, though an optimizer may keep another."""
    for index, parameter in enumerate(parameters):
        for key, value in states.get(index, {}).items():
            is_unusual = isinstance(value, Tensor) and value.dtype != torch.float32
            if is_unusual and key != "step" and parameter.dtype == torch.float32:
                optimizer.state[parameter][key] = value.to(parameter.device)


def _fit(value: Any, parameter: Tensor) -> Any:
    """A copy, sharded and laid out in memory like its parameter, as fused kernels assume."""
    if is_on_disk(value) and value.shape == parameter.shape:
        return value.read_into(torch.empty_like(parameter, dtype=value.dtype))
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(shard_like(value, parameter))
    return copy.deepcopy(value)


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in ("params", "param_names", "initial_values")}


def _names(group: Mapping[str, Any]) -> list[str | int]:
    return group.get("param_names", group["params"])


def _ids_by_name(groups: list[dict[str, Any]]) -> dict[str | int, int]:
    return {
        name: index
        for group in groups
        for name, index in zip(_names(group), group["params"], strict=True)
    }
