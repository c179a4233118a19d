"""Create timm models, and ask them what input they take."""

import contextlib
import copy
import logging
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from timm.layers import to_2tuple
from torch import nn

import tasks.classification.network  # noqa: F401 (registers compact_cnn)
from tasks.classification.settings import Settings
from utils.errors import UsageError, unknown

log = logging.getLogger(__name__)

Size = int | tuple[int, int]
"""The side of a square, or a height and a width."""


def describe_model(settings: Settings) -> dict[str, Any]:
    """timm's facts about the model: its input size, normalisation, crop and so on."""
    name = settings.model
    if ":" not in name:  # not `hf-hub:` or `local-dir:`, which only loading can check
        architecture, _, tag = name.partition(".")
        if not timm.is_model(architecture):
            names = timm.list_models() + (timm.list_pretrained() if tag else [])
            raise unknown("task.model", name, names)
        try:
            has_weights = getattr(timm.get_pretrained_cfg(name), "has_weights", False)
        except RuntimeError:
            names = timm.list_pretrained(f"{architecture}.*") or [architecture]
            raise unknown("task.model", name, names) from None
        if settings.pretrained and not has_weights:
            raise UsageError(f"{name} has no pretrained weights. Use --task.pretrained false.")
        if tag and not settings.pretrained:
            log.warning("%s starts from scratch; --task.pretrained true loads its weights.", name)
    try:
        return dict(_outline(name, settings.model_args).pretrained_cfg)
    except Exception as error:  # a model's constructor can raise anything at a wrong argument
        if not settings.model_args and ":" not in name:
            raise  # no setting is to blame, and the traceback leads to the model's code
        raise UsageError(
            f"cannot build task.model {name} with task.model_args {settings.model_args}: {error}"
        ) from error


def takes_size(settings: Settings, facts: dict[str, Any], size: Size) -> bool | None:
    """Whether the model runs on images of this size; None if only a real run can tell."""

    def runs(size: Size) -> bool:
        with contextlib.suppress(Exception), torch.no_grad():
            model = _outline(settings.model, _arguments(settings, facts, size)).eval()
            model(torch.empty(2, settings.channels or 3, *to_2tuple(size), device="meta"))
            return True
        return False

    return runs(size) or (False if runs(facts["input_size"][-1]) else None)


def create_model(
    settings: Settings, facts: dict[str, Any], size: Size, classes: int, pretrained: bool
) -> nn.Module:
    arguments = _arguments(settings, facts, size)
    arguments["num_classes"] = classes
    try:
        model = _from_cache_first(settings.model, pretrained=pretrained, **arguments)
    except Exception as error:  # each hub and HTTP client has errors of its own
        if not pretrained:
            raise
        raise UsageError(
            f"could not load the weights of {settings.model}. If this machine is offline, run "
            f"`hf download {facts.get('hf_hub_id')}` on a login node first. ({error})"
        ) from error
    model.register_forward_hook(_only_logits_in_eval_mode)
    return model


def _only_logits_in_eval_mode(model: nn.Module, inputs: Any, outputs: Any) -> Any:
    """A model with an auxiliary head, such as Inception, gives a tuple."""
    return outputs[0] if isinstance(outputs, tuple) and not model.training else outputs


def suits_channels_last(model: nn.Module, device: torch.device) -> bool:
    if any(tensor.ndim == 5 for tensor in model.state_dict().values()):  # torch cannot convert it
        return False
    # On CPUs, the backward pass of such a layer corrupts memory. RepVGG and FastViT begin with one.
    # https://github.com/uxlfoundation/oneDNN/issues/6035
    return device.type != "cpu" or not any(
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and max(layer.stride) > 1
        and layer.in_channels < 16
        for layer in model.modules()
    )


def find_heads(model: Any, classes: int) -> list[str]:
    """The dotted names of the layers that give the logits. Distilled models have two.

    timm's "classifier" can be more than that, and hold pretrained layers too.
    """
    classifier = model.get_classifier()
    parts = classifier if isinstance(classifier, tuple) else [classifier]
    inside = set(nn.ModuleList(parts).modules())
    return [
        name
        for name, layer in model.named_modules()
        if layer in inside
        and isinstance(layer, nn.Linear | nn.Conv2d)
        and len(layer.weight) == classes
    ]


def save_to_folder(
    model: Any, settings: Settings, classes: list[str], inputs: dict[str, Any], folder: Path
) -> nn.Module:
    """As timm's hub has it, and loaded back from there."""
    from timm.models._hub import save_for_hf  # private, so only an export depends on it

    if not type(model).__module__.startswith("timm."):
        raise UsageError(
            f"--format hub is for timm's own models, and {type(model).__name__} is none. "
            "Use pt2 or onnx."
        )
    model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    # These describe timm's published weights, whose licence binds only what began from them.
    for key in ("tag", *(() if settings.pretrained else ("license",))):
        model.pretrained_cfg.pop(key, None)
    config: dict[str, Any] = {"label_names": classes}
    config |= {"multi_label": True} if settings.is_multi_label else {}
    config |= {"pixel_range": settings.pixel_range} if settings.pixel_range else {}
    save_for_hf(model, str(folder), config, safe_serialization=True, data_config=inputs)
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True)
    loaded.register_forward_hook(_only_logits_in_eval_mode)
    return loaded


def _arguments(settings: Settings, facts: dict[str, Any], size: Size) -> dict[str, Any]:
    arguments: dict[str, Any] = {"in_chans": settings.channels or 3}
    if facts.get("fixed_input_size") and tuple(facts["input_size"][1:]) != tuple(to_2tuple(size)):
        arguments["img_size"] = size
    return arguments | settings.model_args


def _outline(name: str, arguments: dict[str, Any]) -> Any:
    """The model without memory or weights, which is quick at any size."""
    with contextlib.suppress(RuntimeError, NotImplementedError), torch.device("meta"):
        return _from_cache_first(name, **arguments)
    return _from_cache_first(name, **arguments).to("meta")  # it reads tensors as it is built


def _from_cache_first(name: str, **arguments: Any) -> Any:
    """The hub's client asks the network first, and takes a proxy's refusal for an answer."""
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with contextlib.suppress(LocalEntryNotFoundError), offline:
        return timm.create_model(name, **arguments)
    return timm.create_model(name, **arguments)
