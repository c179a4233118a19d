"""Show any value in the logs: as a number, a text, a picture or a histogram."""

import logging
import math
import textwrap
from typing import Any

import numpy as np
import torch
from PIL import Image

from utils.errors import UsageError
from utils.wrappers import is_shard

log = logging.getLogger(__name__)


def as_number(name: str, value: Any) -> float | None:
    """None if it is no single number."""
    if is_shard(value):
        raise UsageError(f"{name!r} is a shard. Give whole_tensor(value), from utils.sharding.")
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return float(value.item()) if math.prod(value.shape) == 1 else None
    return float(value) if isinstance(value, int | float) else None


def show(writer: Any, name: str, value: Any, step: int) -> None:
    """All go to TensorBoard's `writer`, and texts to the log too."""
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        value = "\n".join(value)
    if isinstance(value, str) or as_number(name, value) is not None:
        # A model can write anything, a terminal's control codes included.
        text = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in str(value))
        block = textwrap.indent(text, "    ")  # which Markdown leaves as it is
        writer.add_text(name, block, step)
        log.info("%s at step %d:\n%s", name, step, block)
    elif isinstance(value, Image.Image):
        writer.add_image(name, np.array(value.convert("RGB")), step, dataformats="HWC")
    elif isinstance(value, torch.Tensor | np.ndarray):
        _show_tensor(writer, name, torch.as_tensor(value).detach().cpu(), step)
    else:
        raise UsageError(
            f"{name!r} is a {type(value).__name__}, which the logs cannot show. Give a number, a "
            "text or a list of texts, a PIL picture, a tensor or an array."
        )


def _show_tensor(writer: Any, name: str, values: torch.Tensor, step: int) -> None:
    finite = values[values.isfinite()].float()
    if not len(finite):
        show(writer, name, "no finite value", step)
    elif values.ndim in (3, 4) and values.shape[-3] in (1, 3):
        low, high = finite.aminmax()
        if values.is_floating_point() and (low < 0 or high > 1):
            values = (values - low) / (high - low)
        values = values if values.dtype == torch.uint8 else values.float().nan_to_num(0)
        writer.add_images(name, values.reshape(-1, *values.shape[-3:]), step)
    else:
        writer.add_histogram(name, finite, step)
