"""Build the optimizer and its schedule."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .errors import UsageError
from .schedulers import WarmupScheduler, create_scheduler
from .settings import OPTIMIZER_DEFAULTS, usual_weight_decay
from .storage.optimizer_state import note_initial_values
from .wrappers import is_shard, plain_key, unwrap_model


def set_optim(
    model: nn.Module,
    name: str = "adamw",
    *,
    total_steps: int,
    schedule: str = "cosine",
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.0,
    decay_share: float = 0.2,
    **options: Any,
) -> tuple[Optimizer, WarmupScheduler]:
    """An optimizer with its schedule. `options`, such as `lr`, are `create_optimizer`'s."""
    optimizer = create_optimizer(model, name, **options)
    return optimizer, create_scheduler(
        optimizer, total_steps, schedule, warmup_steps, min_lr_ratio, decay_share
    )


def create_optimizer(
    model: nn.Module,
    name: str = "adamw",
    *,
    lr: float,
    weight_decay: float | None = None,
    betas: tuple[float, float] | None = None,
    eps: float | None = None,
    momentum: float | None = None,
    lr_scales: Mapping[str, float] | None = None,
    layer_decay: float | None = None,
    lr_scaling: str = "none",
    batch_size: int | None = None,
    base_batch_size: int = 256,
) -> Optimizer:
    """AdamW, SGD, Muon or one of timm's, over the trainable parameters of a model on its device.

    `lr_scales` maps dotted names of parts to factors on `lr`. With `lr_scaling` (`linear` or
    `sqrt`), `lr` is the rate for `base_batch_size`, and is scaled to `batch_size`.
    """
    model = unwrap_model(model)
    if weight_decay is None:
        weight_decay = usual_weight_decay(name)
    scales: dict[Tensor, float] = {}
    if lr_scales or layer_decay is not None or lr_scaling != "none":
        from .optimizers.rates import rate_factors, scale_to_batch_size

        lr = scale_to_batch_size(lr, lr_scaling, batch_size, base_batch_size)
        scales = rate_factors(model, lr_scales or {}, layer_decay)
    groups = _parameter_groups(model, name, lr, weight_decay, scales)

    options = {"betas": betas, "eps": eps, "momentum": momentum}
    given = {key: value for key, value in options.items() if value is not None}
    if name in OPTIMIZER_DEFAULTS:
        optimizer = _create_ours(name, groups, lr, OPTIMIZER_DEFAULTS[name] | given)
    else:
        from .optimizers.timm_optimizers import create_timm_optimizer

        optimizer = create_timm_optimizer(name, groups, lr, given)
    prepare_optimizer(optimizer)
    return optimizer


def prepare_optimizer(optimizer: Optimizer) -> None:
    """Call it on a new optimizer, before a scheduler touches it, so that it resumes exactly."""
    if is_shard(optimizer.param_groups[0]["params"][0]):
        from .fsdp.wrapping import check_optimizer

        check_optimizer(optimizer)
    note_initial_values(optimizer)
    for group in optimizer.param_groups:
        # Fused SGD leaves momentum uninitialised if the loss scaler skips the first step.
        if type(optimizer) is torch.optim.SGD and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _create_ours(name: str, groups: list[Any], lr: float, options: dict[str, Any]) -> Optimizer:
    parameters = [p for group in groups for _, p in group["params"]]
    fused = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in parameters)
    if name == "adamw":
        return torch.optim.AdamW(groups, lr, options["betas"], options["eps"], fused=fused)
    if name == "sgd":
        fused = fused and not is_shard(parameters[0])  # torch has no fused SGD for shards
        return torch.optim.SGD(groups, lr, options["momentum"], fused=fused or None)
    from .optimizers.muon import Muon

    return Muon(groups, lr, options["momentum"], options["betas"], options["eps"], fused)


def _parameter_groups(
    model: nn.Module, optimizer: str, lr: float, weight_decay: float, scales: Mapping[Tensor, float]
) -> list[dict[str, Any]]:
    exempt = _without_decay(model)
    for_muon: set[Tensor] = set()
    if optimizer == "muon":
        from .optimizers.muon import find_hidden_matrices

        for_muon = find_hidden_matrices(model)

    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = 0.0 if parameter in exempt else weight_decay
            key = (scales.get(parameter, 1.0), decay, parameter in for_muon)
            members[key].append((plain_key(name), parameter))
    if not members:
        raise UsageError("every parameter is frozen, so there is nothing to train.")

    groups = []
    for (scale, decay, use_muon), named_parameters in members.items():
        group = {"params": named_parameters, "lr": lr * scale, "weight_decay": decay}
        groups.append(group | {"use_muon": True} if use_muon else group)
    # The first group is the one whose rate is logged, so the unscaled ones lead.
    return sorted(groups, key=lambda group: group["lr"] != lr)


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
