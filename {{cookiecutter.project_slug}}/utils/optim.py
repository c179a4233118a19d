"""Build the optimizer and its schedule."""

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
from utils.sharding import is_shard
from utils.storage.optimizer_state import note_initial_values

# The optimizers that are ours. Any other name is timm's, and has no weight decay by default.
DEFAULT_WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4, "muon": 0.05}

# They update each number on its own, so a shard of a parameter is as good as the whole.
ELEMENTWISE_OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adamax", "Adadelta", "RMSprop", "Lion")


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
    layer_decay: float | None = None,
    lr_scaling: str = "none",
    batch_size: int | None = None,
    base_batch_size: int = 256,
    schedule: str = "cosine",
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.0,
    decay_share: float = 0.2,
) -> tuple[Optimizer, WarmupScheduler]:
    """`create_optimizer` and `get_scheduler` in one call."""
    optimizer = create_optimizer(
        model,
        name,
        lr=lr,
        weight_decay=weight_decay,
        betas=betas,
        eps=eps,
        momentum=momentum,
        lr_scales=lr_scales,
        layer_decay=layer_decay,
        lr_scaling=lr_scaling,
        batch_size=batch_size,
        base_batch_size=base_batch_size,
    )
    return optimizer, get_scheduler(
        schedule, optimizer, warmup_steps, total_steps, min_lr_ratio, decay_share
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
    lr = _scale_to_batch_size(lr, lr_scaling, batch_size, base_batch_size)
    if weight_decay is None:
        weight_decay = DEFAULT_WEIGHT_DECAY.get(name, 0.0)
    scales = _rate_factors(model, lr_scales or {}, layer_decay)
    groups = _parameter_groups(model, name, lr, weight_decay, scales)

    if name in DEFAULT_WEIGHT_DECAY:
        if momentum is None:
            momentum = 0.85 if name == "muon" else 0.9
        optimizer = _create_ours(name, groups, lr, betas or (0.9, 0.999), eps or 1e-8, momentum)
    else:
        from utils.optimizers.timm_optimizers import create_timm_optimizer

        optimizer = create_timm_optimizer(name, groups, lr, betas=betas, eps=eps, momentum=momentum)
    prepare_optimizer(optimizer)
    return optimizer


def prepare_optimizer(optimizer: Optimizer) -> None:
    """Call it on a new optimizer, before a scheduler touches it, so that it resumes exactly."""
    kind = type(optimizer).__name__
    works_on_shards = getattr(optimizer, "works_on_shards", kind in ELEMENTWISE_OPTIMIZERS)
    if not works_on_shards and is_shard(optimizer.param_groups[0]["params"][0]):
        raise UsageError(
            f"{kind} is not known to work on the shards of --parallel fsdp. Use --parallel ddp, "
            f"or one of Muon, {', '.join(ELEMENTWISE_OPTIMIZERS)}. A class of your own that does "
            "work on them says so with `works_on_shards = True`."
        )
    note_initial_values(optimizer)
    for group in optimizer.param_groups:
        # Fused SGD leaves momentum uninitialised if the loss scaler skips the first step.
        if type(optimizer) is torch.optim.SGD and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def describe_rate(optimizer: Optimizer, scheduler: Any, schedule: str) -> str:
    """The peak rate, the optimizer, and `schedule` or else the class of the task's scheduler."""
    own_scheduler = getattr(scheduler, "scheduler", None)
    if own_scheduler is not None:
        schedule = type(own_scheduler).__name__
    return f"{float(scheduler.base_lrs[0]):g}, {type(optimizer).__name__}, {schedule}"


def _create_ours(
    name: str,
    groups: list[dict[str, Any]],
    lr: float,
    betas: tuple[float, float],
    eps: float,
    momentum: float,
) -> Optimizer:
    parameters = [p for group in groups for _, p in group["params"]]
    fused = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in parameters)
    if name == "adamw":
        return torch.optim.AdamW(groups, lr, betas, eps, fused=fused)
    if name == "sgd":
        fused = fused and not is_shard(parameters[0])  # torch has no fused SGD for shards
        return torch.optim.SGD(groups, lr, momentum, fused=fused or None)
    from utils.optimizers.muon import Muon

    return Muon(groups, lr, momentum, betas, eps, fused=fused)


def _scale_to_batch_size(lr: float, rule: str, batch_size: int | None, base: int) -> float:
    check_choice("learning-rate scaling", rule, ["none", "linear", "sqrt"])
    if rule == "none":
        return lr
    if batch_size is None:
        raise UsageError(f"lr_scaling {rule!r} needs a batch_size.")
    growth = batch_size / base
    return lr * (growth if rule == "linear" else math.sqrt(growth))


def _rate_factors(
    model: nn.Module, lr_scales: Mapping[str, float], layer_decay: float | None
) -> dict[Tensor, float]:
    scales: dict[Tensor, float] = dict.fromkeys(model.parameters(), 1.0)
    for part in sorted(lr_scales, key=len):  # a part inside another has the last word
        scales |= dict.fromkeys(get_params(model, part), lr_scales[part])
    if layer_decay is not None:
        from utils.optimizers.layer_decay import layer_scales

        for parameter, scale in layer_scales(model, layer_decay).items():
            scales[parameter] *= scale
    return scales


def _parameter_groups(
    model: nn.Module, optimizer: str, lr: float, weight_decay: float, scales: Mapping[Tensor, float]
) -> list[dict[str, Any]]:
    exempt = _without_decay(model)
    for_muon: set[Tensor] = set()
    if optimizer == "muon":
        from utils.optimizers.muon import find_hidden_matrices

        for_muon = find_hidden_matrices(model)

    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = 0.0 if parameter in exempt else weight_decay
            key = (scales[parameter], decay, parameter in for_muon)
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
