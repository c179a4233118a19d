"""Write to TensorBoard: curves, settings, and any value as a text, a picture or a histogram."""

import json
import logging
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from utils.distributed import NoOp
from utils.errors import UsageError
from utils.wrappers import is_shard

log = logging.getLogger(__name__)


def add_scalars(writer: Any, values: Mapping[str, float], step: int) -> None:
    """As one event. TensorBoard's thread opens the file for each, and training waits meanwhile."""
    if not isinstance(writer, NoOp):
        from tensorboard.compat.proto.summary_pb2 import Summary

        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        writer.file_writer.add_summary(Summary(value=scalars), step)


def add_settings(writer: Any, settings: Mapping[str, Any], step: int) -> None:
    """As text, and for the HPARAMS tab. torch's `add_hparams` would start a second run for that."""
    if not isinstance(writer, NoOp):
        from torch.utils.tensorboard.summary import hparams

        simple = int | float | str
        plain = {k: v if isinstance(v, simple) else json.dumps(v) for k, v in settings.items()}
        writer.add_text("settings", "\n".join(f"    {k}: {v}" for k, v in plain.items()), step)
        _, session_start, _ = hparams(plain, {})
        writer.file_writer.add_summary(session_start, step)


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
