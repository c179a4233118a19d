"""Wrap a model for DDP, DataParallel or FSDP2. `unwrap_model` gives the plain one back."""

import inspect
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .distributed import get_world_size
from .errors import UsageError, check_choice
from .launcher import release_freed_memory
from .wrappers import plain_key, unwrap_model

log = logging.getLogger(__name__)


def choose_parallel(mode: str, device: torch.device) -> tuple[str, int]:
    """The mode that applies here (`ddp`, `fsdp`, `dp` or `none`), and this process's devices."""
    if mode == "bitwise":  # which sums the gradients itself, and so needs no wrapper
        return mode, 1
    check_choice("parallel mode", mode, ["auto", "ddp", "fsdp", "dp", "none"])
    if mode in ("dp", "none") and get_world_size() > 1:
        raise UsageError(
            f"--parallel {mode} is for one process, but {get_world_size()} were launched. "
            "Use --parallel ddp, or start train.py with plain python."
        )
    if dist.is_initialized() and mode in ("auto", "ddp", "fsdp"):
        return "fsdp" if mode == "fsdp" else "ddp", 1
    # DataParallel takes every visible GPU, starting from the first.
    gpus = torch.cuda.device_count() if device == torch.device("cuda", 0) else 1
    if mode in ("ddp", "fsdp") and gpus > 1:
        log.warning(
            "Using 1 of %d GPUs: %s needs a launcher, like scripts/torchrun.sh.", gpus, mode
        )
    # Without any accelerator it passes through; with one, it would move a CPU model there.
    fits_dp = device == torch.device("cuda", 0) or not torch.accelerator.is_available()
    if (mode == "auto" and gpus > 1) or (mode == "dp" and fits_dp):
        return "dp", gpus
    return "none", 1


def place_model(model: nn.Module, mode: str, device: torch.device, sharding: Any = None) -> None:
    """Move a model to the device: whole or, for `fsdp`, this rank's shards alone."""
    if mode == "fsdp":
        from .fsdp.wrapping import shard_model

        shard_model(model, device, sharding)
    else:
        model.to(device)
    release_freed_memory()


def wrap_model(
    model: nn.Module,
    mode: str = "auto",
    *,
    device: torch.device | None = None,
    sync_bn: bool = False,
    find_unused_parameters: bool = False,
    sharding: Any = None,
) -> nn.Module:
    """Move a model to `device`, if given, and wrap it. Freeze parts before, and optimize after.

    `sharding` is for FSDP2 alone: a `Sharding`, from fsdp/wrapping.py.
    """
    device = device or next(model.parameters()).device
    mode, _ = choose_parallel(mode, device)
    if sync_bn and mode == "dp":
        raise UsageError("--batch_norm sync does not work with DataParallel. Use --parallel ddp.")
    if mode == "fsdp" and find_unused_parameters:
        raise UsageError(
            "--find_unused_parameters does not work with --parallel fsdp, where all ranks must "
            "use the same parameters. Use --parallel ddp."
        )
    if sync_bn and mode in ("ddp", "fsdp"):
        model = _convert_to_sync_bn(model, device)
    place_model(model, mode, device, sharding)
    if mode != "ddp":
        return _DataParallel(model) if mode == "dp" else model

    # DDP's buffer sync would overwrite BatchNorm's statistics, which the loop sees to.
    accepted = inspect.signature(DistributedDataParallel).parameters
    switch = "forward_sync_buffers" if "forward_sync_buffers" in accepted else "broadcast_buffers"
    options: dict[str, Any] = {switch: False, "find_unused_parameters": find_unused_parameters}
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
    if not find_unused_parameters:
        _settle_buckets(wrapped)
    return wrapped


class _DataParallel(nn.DataParallel):
    """torch's threads inherit that autocast is on but not its type, so bf16 would turn fp16."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        calls = [torch.autocast("cuda", dtype, enabled)(replica.__call__) for replica in replicas]
        return super().parallel_apply(calls, inputs, kwargs)


def _convert_to_sync_bn(model: nn.Module, device: torch.device) -> nn.Module:
    if device.type != "cuda":
        raise UsageError("--batch_norm sync needs GPUs. On the CPU, use --batch_norm reduce.")
    convert: Any = nn.SyncBatchNorm.convert_sync_batchnorm
    if "timm.layers" in sys.modules:  # torch's would drop the activation in timm's BatchNormAct2d
        convert = sys.modules["timm.layers"].convert_sync_batchnorm
    modes = {name: module.training for name, module in model.named_modules()}
    model = convert(model)
    for name, module in model.named_modules():
        module.training = modes.get(name, module.training)
    return model


def _settle_buckets(wrapped: DistributedDataParallel) -> None:
    """Make DDP regroup its gradients now, on a pass that needs no data and changes nothing.

    It does so after its first backward pass, and the grouping sets the order of float sums. The
    first step after a resume would otherwise round differently from the unbroken run's.
    """
    trained = [parameter for parameter in wrapped.parameters() if parameter.requires_grad]
    stand_in = mock.patch.object(wrapped.module, "forward", lambda: sum(p.sum() for p in trained))
    with stand_in, torch.enable_grad():
        wrapped().backward()
    wrapped.zero_grad()


def check_all_parameters_used(model: nn.Module) -> None:
    """After a backward pass: DDP would leave gradients unsynced, and complain a step too late."""
    if not isinstance(model, DistributedDataParallel) or model.find_unused_parameters:
        return
    named = unwrap_model(model).named_parameters()
    if unused := [name for name, p in named if p.requires_grad and p.grad is None]:
        raise UsageError(
            f"{len(unused)} parameter(s) took no part in the loss, such as {unused[0]}. "
            "Freeze them, or give wrap_model find_unused_parameters=True. The larger kinds "
            "of project have --freeze and --find_unused_parameters true for that."
        )


def trans_state_dict(state: Mapping[str, Any], dist: bool = False) -> dict[str, Any]:
    """A state dict with the `module.` prefix (`dist=True`) or without it."""
    state = {plain_key(key): value for key, value in state.items()}
    # A wrapper marks every key. If only some have the prefix, it is a child of the model's own.
    while state and all(key.startswith("module.") for key in state):
        state = {key.removeprefix("module."): value for key, value in state.items()}
    return {f"module.{key}": value for key, value in state.items()} if dist else state
