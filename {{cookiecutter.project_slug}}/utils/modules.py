"""Pick, freeze, retune and load the parts of a model."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from .errors import UsageError, unknown
from .files import short_hash
from .storage.shared_disks import take_turns
from .wrappers import eval_mode as eval_mode
from .wrappers import unwrap_model

log = logging.getLogger(__name__)


def get_part(model: nn.Module, name: str) -> nn.Module | nn.Parameter:
    """The child or parameter with a dotted name such as `layer4.1.conv2`."""
    part: Any = unwrap_model(model)
    path = ""
    for word in name.split("."):
        children = {}
        if isinstance(part, nn.Module):
            part = unwrap_model(part)
            found = {**part._modules, **part._parameters}
            children = {path + key: child for key, child in found.items() if child is not None}
        if path + word not in children:
            raise unknown("part of the model", name, children or [path.rstrip(".")])
        part, path = children[path + word], f"{path}{word}."
    return part


def get_params(model: nn.Module, names: str | Iterable[str]) -> list[nn.Parameter]:
    """The parameters of the named parts, each once."""
    parameters: list[nn.Parameter] = []
    for name in [names] if isinstance(names, str) else names:
        part = get_part(model, name)
        parameters += part.parameters() if isinstance(part, nn.Module) else [part]
    return list(dict.fromkeys(parameters))


def set_requires_grad(model: nn.Module | nn.Parameter, requires_grad: bool = False) -> None:
    """Freeze or thaw. Do it before building the optimizer and before wrapping the model."""
    for parameter in model.parameters() if isinstance(model, nn.Module) else [model]:
        parameter.requires_grad_(requires_grad)
        if not requires_grad:
            parameter.grad = None  # or an optimizer that holds it would go on applying it


def freeze_batch_norm(model: nn.Module) -> None:
    """Make BatchNorm use its running statistics and keep them, until `model.train()` is called."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.training = False


def freeze_parts(model: nn.Module, names: Iterable[str]) -> None:
    """Keep the named parts just as they are, BatchNorm's statistics included."""
    for name in names:
        part = get_part(model, name)
        set_requires_grad(part, False)
        if isinstance(part, nn.Module):
            freeze_batch_norm(part)


def set_dropout(model: nn.Module, p: float) -> None:
    """Set the rate of every Dropout, MultiheadAttention and stacked RNN in the model."""
    if not 0 <= p <= 1:
        raise UsageError(f"dropout must be between 0 and 1, not {p}.")
    matched = False
    for name, module in unwrap_model(model).named_modules():
        stacked_rnn = isinstance(module, nn.RNNBase) and module.num_layers > 1
        if isinstance(module, _DropoutNd):
            attribute = "p"
        elif isinstance(module, nn.MultiheadAttention) or stacked_rnn:
            attribute = "dropout"
        else:
            continue
        matched = True
        if getattr(module, attribute) != p:
            log.info("Dropout of %s: %s -> %s", name, getattr(module, attribute), p)
            setattr(module, attribute, p)
    if not matched:
        log.warning(
            "Dropout stays as it is: the model has no dropout module. "
            "timm's models also take the argument drop_rate."
        )


def _load_offline(cls: Any, name: str, kwargs: dict[str, Any]) -> Any:
    # With peft installed, transformers asks the hub for an adapter despite `local_files_only`.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return cls.from_pretrained(name, **kwargs | {"local_files_only": True})


def load_hf(cls: Any, name: str, **kwargs: Any) -> Any:
    """`cls.from_pretrained(name)`, from the local cache, or else fetched once a node."""
    try:
        return _load_offline(cls, name, kwargs)
    except OSError as error:
        if os.path.isdir(name):
            raise UsageError(f"cannot load from the folder {name}: {error}") from error
    with take_turns(Path(tempfile.gettempdir(), f"load_hf-{os.getuid()}-{short_hash(name)}.lock")):
        with contextlib.suppress(OSError):  # another rank may have fetched it meanwhile
            return _load_offline(cls, name, kwargs)
        try:
            return cls.from_pretrained(name, **kwargs)
        except OSError as error:
            raise UsageError(
                f"{name!r} is not in the Hugging Face cache and could not be fetched. If this "
                f"machine is offline, run `hf download {name}` on a login node first. ({error})"
            ) from error
