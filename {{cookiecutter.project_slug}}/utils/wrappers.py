"""Treat wrapped, sharded and plain models and tensors alike, without importing FSDP2."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside any DDP, DataParallel and torch.compile wrappers."""
    if isinstance(model, (DistributedDataParallel, nn.DataParallel)):  # torch 2.7 traces no `|`
        return unwrap_model(model.module)
    if "_orig_mod" in model._modules:
        return unwrap_model(model.get_submodule("_orig_mod"))
    return model


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back; `model.train()` would thaw BatchNorm."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        # A module may do more in train(), as timm's LeViT does: it drops what it cached in eval.
        model.train()
        if not modes[model]:
            model.eval()
        for module, training in modes.items():
            module.training = training


def plain_key(key: str) -> str:
    """A state dict's key without the marks that torch.compile leaves, at any depth."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "set_requires_gradient_sync")


def is_empty(model: nn.Module) -> bool:
    """Whether it has parameters on the meta device, which have a shape but no values."""
    return any(parameter.is_meta for parameter in model.parameters())


def is_shard(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """This rank's rows as a plain tensor on the same memory. It may be empty."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor


def shard_like(whole: Any, like: Any) -> Any:
    """This rank's slice of a saved tensor, if `like` is a shard of one of that shape."""
    is_whole = isinstance(whole, Tensor) and not is_shard(whole)
    if not is_shard(like) or not is_whole or whole.shape != like.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        whole.contiguous(), like.device_mesh, like.placements, src_data_rank=None
    )


def fit_saved(saved: Any, own: Any) -> Any:
    """What to copy into `own`. A StoredTensor goes straight there, so it is in memory only once."""
    if not hasattr(saved, "read_into"):
        return shard_like(saved, own)
    if own is not None and own.shape == saved.shape:
        return saved.read_into(own)
    return torch.empty(saved.shape, device="meta")  # for load_state_dict to complain of
