"""Build the optimizer and its schedule, and restore an optimizer's state."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from utils.errors import UsageError, check_choice
from utils.modules import get_params
from utils.parallel import plain_key, unwrap_model
from utils.schedulers import WarmupScheduler, get_scheduler
from utils.sharding import is_shard, shard_like

DEFAULT_WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}


def set_optim(
    model: nn.Module,
    name: str = "adamw",
    *,
    lr: float,
    total_steps: int,
    weight_decay: float | None = None,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    momentum: float = 0.9,
    lr_scales: Mapping[str, float] | None = None,
    lr_scaling: str = "none",
    batch_size: int | None = None,
    base_batch_size: int = 256,
    schedule: str = "cosine",
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.0,
    decay_share: float = 0.2,
) -> tuple[Optimizer, WarmupScheduler]:
    """AdamW or SGD over the trainable parameters of a model on its device, and the scheduler.

    `lr_scales` maps dotted names of parts to factors on `lr`. With `lr_scaling` (`linear` or
    `sqrt`), `lr` is the rate for `base_batch_size`, and is scaled to `batch_size`.
    """
    check_choice("optimizer", name, DEFAULT_WEIGHT_DECAY)
    check_choice("learning-rate scaling", lr_scaling, ["none", "linear", "sqrt"])
    if lr_scaling != "none":
        if batch_size is None:
            raise UsageError(f"lr_scaling {lr_scaling!r} needs a batch_size.")
        growth = batch_size / base_batch_size
        lr *= growth if lr_scaling == "linear" else math.sqrt(growth)
    weight_decay = DEFAULT_WEIGHT_DECAY[name] if weight_decay is None else weight_decay
    groups = _parameter_groups(unwrap_model(model), lr, weight_decay, lr_scales or {})
    parameters = [p for group in groups for _, p in group["params"]]
    fused = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in parameters)

    optimizer: Optimizer
    if name == "adamw":
        optimizer = torch.optim.AdamW(groups, lr, betas, eps, fused=fused)
    else:
        fused = fused and not is_shard(parameters[0])  # torch has no fused SGD for shards
        optimizer = torch.optim.SGD(groups, lr, momentum, fused=fused or None)
        # Fused SGD leaves momentum uninitialised if the loss scaler skips the first step.
        for parameter in parameters if momentum else []:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer, get_scheduler(
        schedule, optimizer, warmup_steps, total_steps, min_lr_ratio, decay_share
    )


def _parameter_groups(
    model: nn.Module, lr: float, weight_decay: float, lr_scales: Mapping[str, float]
) -> list[dict[str, Any]]:
    scales: dict[Tensor, float] = {}
    for part in sorted(lr_scales, key=len):  # a part inside another has the last word
        scales |= dict.fromkeys(get_params(model, part), lr_scales[part])
    exempt = _without_decay(model)
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = 0.0 if parameter in exempt else weight_decay
            members[scales.get(parameter, 1.0), decay].append((plain_key(name), parameter))
    if not members:
        raise UsageError("every parameter is frozen, so there is nothing to train.")
    # The first group is the one whose rate is logged, so the unscaled ones lead.
    return [
        {"params": members[scale, decay], "lr": lr * scale, "weight_decay": decay}
        for scale, decay in sorted(members, key=lambda key: key[0] != 1)
    ]


def _without_decay(model: nn.Module) -> set[Tensor]:
    """Biases, the gains of norm layers, and what the model's `no_weight_decay()` lists."""
    listed = set(getattr(model, "no_weight_decay", tuple)())
    exempt: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):  # theirs can have several dimensions
            exempt.update(module.parameters())
    for name, parameter in model.named_parameters():
        if parameter.ndim <= 1 or name.endswith("bias") or name in listed:
            exempt.add(parameter)
    return exempt


def load_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Restore moments and learning rates, but keep today's other settings, such as weight decay.

    Parameters are matched by name where they have one, so parts can be frozen or regrouped.
    """
    today = optimizer.state_dict()
    saved_ids = _ids_by_name(saved["param_groups"])
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for name, index in _ids_by_name(today["param_groups"]).items():
        if saved_ids.get(name) in saved["state"]:
            state = saved["state"][saved_ids[name]]
            today["state"][index] = {k: _fit(v, parameters[index]) for k, v in state.items()}
    for group, saved_group in zip(today["param_groups"], saved["param_groups"], strict=False):
        group["lr"] = saved_group["lr"]
    optimizer.load_state_dict(today)


def _fit(value: Any, parameter: Tensor) -> Any:
    """A copy, sharded and laid out in memory like its parameter, as fused kernels assume."""
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(shard_like(value, parameter))
    return copy.deepcopy(value)


def _ids_by_name(groups: list[dict[str, Any]]) -> dict[str | int, int]:
    return {
        name: index
        for group in groups
        for name, index in zip(
            group.get("param_names", group["params"]), group["params"], strict=True
        )
    }
