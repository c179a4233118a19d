"""Fit weights from elsewhere to this run: to its order of classes, and to its input's size."""

import contextlib
import json
import logging
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from timm.layers import resample_abs_pos_embed, resample_abs_pos_embed_nhwc, to_2tuple
from torch import Tensor

from tasks.classification.models import find_heads
from tasks.classification.reading.labels import natural_key
from tasks.classification.settings import Settings, read_hub_config
from tasks.settings import find_task_settings
from utils.errors import UsageError
from utils.reading.leaks import read_task_state

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]


def fit_head(
    model: Any, weights: Weights, file: Path, classes: list[str], settings: Settings
) -> Weights:
    """A head of the right shape is loaded, so its outputs must mean what this run's do."""
    own = model.state_dict()
    keys = [f"{head}.{part}" for head in _heads(model, classes) for part in ("weight", "bias")]
    keys = [key for key in keys if key in own and key in weights]
    keys = [key for key in keys if weights[key].shape == own[key].shape]
    if not keys:
        return weights
    theirs = _find_classes(file)
    if theirs is None or len(theirs) != len(classes):
        check_class_order(classes, settings, str(file))
    elif set(theirs) != set(classes):
        other = min(set(theirs) - set(classes), default="")
        log.info("The head in %s is for other classes, such as %r.", file, other)
        if all(name[-1:].isdecimal() for name in theirs):  # such as LABEL_0
            check_class_order(classes, settings, str(file))
    elif theirs != classes:
        log.info("%s has these classes in another order, so its head is reordered.", file)
        order = [theirs.index(name) for name in classes]
        return weights | {key: weights[key][order] for key in keys}
    return weights


def check_class_order(classes: list[str], settings: Settings, source: str) -> None:
    """For a head that does not name its classes."""
    is_sorted_as_text = settings.class_order == "auto" and classes == sorted(classes)
    natural = sorted(classes, key=natural_key)
    if settings.is_new_run and is_sorted_as_text and natural != classes:
        first, second = next((a, b) for a, b in zip(classes, natural, strict=True) if a != b)
        raise UsageError(
            f"the head of {source} is kept, but does not name its classes, and {first!r} may come "
            f"before or after {second!r}.\n  If it was trained in timm's order: --task.class_order "
            "natural\n  If in torchvision's: --task.class_order text"
        )


def fit_position_embedding(model: Any, weights: Weights, file: Path) -> Weights:
    """As timm does for published weights."""
    old, own = weights.get("pos_embed"), getattr(model, "pos_embed", None)
    patches = getattr(model, "patch_embed", None)
    if old is None or not isinstance(own, Tensor) or old.shape[-1] != own.shape[-1]:
        return weights
    if old.ndim == own.ndim == 4 and old.shape != own.shape:
        new = resample_abs_pos_embed_nhwc(old, list(own.shape[1:3]))
    elif old.ndim == own.ndim == 3 and (grid := getattr(patches, "grid_size", None)):
        prefix = own.shape[1] - math.prod(grid)
        old_grid = _find_grid(old.shape[1] - prefix, patches, file)
        if old_grid is None or old_grid == list(grid):
            return weights
        new = resample_abs_pos_embed(old, list(grid), old_grid, num_prefix_tokens=prefix)
    else:
        return weights
    log.info("Resampled pos_embed from %s to %s", tuple(old.shape), tuple(new.shape))
    return weights | {"pos_embed": new}


def _heads(model: Any, classes: list[str]) -> list[str]:
    if hasattr(model, "get_classifier"):
        return find_heads(model, len(classes))
    layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    return [name for name in layers[-1:] if model.get_submodule(name).out_features == len(classes)]


def _find_classes(file: Path) -> list[str] | None:
    """Those that a checkpoint, an export or a hub folder names."""
    if names := read_hub_config(file).get("label_names"):
        return list(map(str, names)) if isinstance(names, list) else None
    if names := read_task_state(file).get("classes"):
        return names
    errors = (OSError, ValueError, LookupError, TypeError, SafetensorError)
    with contextlib.suppress(*errors), safe_open(file, "numpy") as opened:
        return json.loads(opened.metadata()["facts"])["classes"]
    return None


def _find_grid(tokens: int, patches: Any, file: Path) -> list[int] | None:
    """The patches down and across: by the size that the weights state, or else a square."""
    stated = find_task_settings(file.with_name("model.pt") if file.name == "trainer.pt" else file)
    if size := (stated or Settings.of_foreign_weights(file)).get("image_size"):
        sides = zip(to_2tuple(size), patches.patch_size, strict=True)
        grid = [side // patch for side, patch in sides]
        if math.prod(grid) == tokens:
            return grid
    if tokens == math.prod(patches.grid_size):
        return list(patches.grid_size)
    side = math.isqrt(max(tokens, 0))
    return [side, side] if side and side**2 == tokens else None
