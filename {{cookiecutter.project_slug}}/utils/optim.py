"""Build the optimizer and its schedule."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .errors import UsageError
from .schedulers import WarmupScheduler, create_scheduler
from .settings import OPTIMIZER_DEFAULTS, usual_weight_decay
from .storage.optimizer_state import hyperparameters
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
    ours: dict[str, Any] = OPTIMIZER_DEFAULTS.get(name, {}) | given
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    fused = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in trained)
    optimizer: Optimizer
    if name == "adamw":
        optimizer = torch.optim.AdamW(groups, lr, ours["betas"], ours["eps"], fused=fused)
    elif name == "sgd":
        fused = fused and not is_shard(trained[0])  # torch has no fused SGD for shards
        optimizer = torch.optim.SGD(groups, lr, ours["momentum"], fused=fused or None)
    elif name == "muon":
        from .optimizers.muon import Muon

        optimizer = Muon(groups, lr, ours["momentum"], ours["betas"], ours["eps"], fused)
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
    for group in optimizer.param_groups:
        # By these, a resume tells a value that moved in training from a setting that was changed.
        group["initial_values"] = copy.deepcopy(hyperparameters(group))
        # Fused SGD leaves momentum uninitialised if the loss scaler skips the first step.
        if type(optimizer) is torch.optim.SGD and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _parameter_groups(
    model: nn.Module, optimizer: str, lr: float, weight_decay: float, scales: Mapping[Tensor, float]
) -> list[dict[str, Any]]:
    exempt = _without_decay(model)
    for_muon: set[Tensor] = set()
    if optimizer == "muon":
        from .optimizers.muon import find_hidden_matrices

        for_muon = find_hidden_matrices(model)

    groups: dict[object, dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            scale, decay = scales.get(parameter, 1.0), 0.0 if parameter in exempt else weight_decay
            new = {"params": [], "lr": lr * scale, "weight_decay": decay}
            group = groups.setdefault((scale, decay, parameter in for_muon), new)
            group["params"].append((plain_key(name), parameter))
            if parameter in for_muon:
                group["use_muon"] = True
    if not groups:
        raise UsageError("every parameter is frozen, so there is nothing to train.")
    # The first group is the one whose rate is logged, so the unscaled ones lead.
    return sorted(groups.values(), key=lambda group: group["lr"] != lr)


def _without_decay(model: nn.Module) -> set[Tensor]:
    """Biases, the gains of norm layers, and what the model's `no_weight_decay()` lists."""
    listed = set(getattr(model, "no_weight_decay", tuple)())
    norms = [m for m in model.modules() if isinstance(m, nn.LayerNorm | nn.RMSNorm)]
    exempt: set[Tensor] = set(nn.ModuleList(norms).parameters())  # these can have several axes
    for name, parameter in model.named_parameters():
        if parameter.ndim <= 1 or name.endswith("bias") or name in listed:
            exempt.add(parameter)
    return exempt
