"""What a run writes to TensorBoard in a form that SummaryWriter does not offer."""

import json
from collections.abc import Mapping
from typing import Any

from utils.distributed import NoOp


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

        plain = {
            k: v if isinstance(v, int | float | str) else json.dumps(v) for k, v in settings.items()
        }
        writer.add_text("settings", "\n".join(f"    {k}: {v}" for k, v in plain.items()), step)
        _, session_start, _ = hparams(plain, {})
        writer.file_writer.add_summary(session_start, step)
