"""Mixed precision: the autocast context and the loss scaler that goes with it."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from .errors import check_choice

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(precision: str, device: torch.device | str) -> str:
    """`auto` is bf16 on GPUs that have it natively, fp16 on older ones, and fp32 elsewhere."""
    check_choice("precision", precision, ["auto", *DTYPES])
    if precision != "auto":
        return precision
    if torch.device(device).type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def get_autocast(
    name: str = "native", precision: str = "auto", device: torch.device | str | None = None
) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A function that makes the context for a forward pass: `with autocast(): ...`."""
    precision, device_type = _resolve(name, precision, device)
    if precision == "fp32":
        return contextlib.nullcontext
    return functools.partial(torch.autocast, device_type, DTYPES[precision])


def get_loss_scaler(
    name: str = "native", precision: str = "auto", device: torch.device | str | None = None
) -> torch.amp.GradScaler:
    """A GradScaler. It scales for fp16 alone, and otherwise passes everything through."""
    precision, device_type = _resolve(name, precision, device)
    return _GradScaler(device_type, enabled=precision == "fp16")


class _GradScaler(torch.amp.GradScaler):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:  # empty if the run had no scaling before it moved to fp16
            super().load_state_dict(state_dict)


def _resolve(name: str, precision: str, device: torch.device | str | None) -> tuple[str, str]:
    check_choice("mixed-precision backend", name, ["none", "native", "apex"])
    if name == "apex":
        log.warning("Apex has removed apex.amp; using torch's native mixed precision instead.")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    precision = resolve_precision(precision, device)
    return "fp32" if name == "none" else precision, device.type
