"""Autocast and the loss scaler."""

import pytest
import torch
from torch import nn

from utils.precision import get_autocast, get_loss_scaler, resolve_precision


@pytest.mark.parametrize("name", ["none", "native", "apex"])
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)],
)
def test_autocast_and_scaler(name, precision, dtype, caplog):
    dtype = torch.float32 if name == "none" else dtype
    with get_autocast(name, precision, "cpu")():
        assert nn.Linear(2, 2)(torch.ones(2)).dtype == dtype
    assert get_loss_scaler(name, precision, "cpu").is_enabled() == (dtype == torch.float16)
    assert ("Apex has removed" in caplog.text) == (name == "apex")


def test_scaler_state_moves_between_precisions():
    scaler, off = get_loss_scaler("native", "fp16", "cpu"), get_loss_scaler("native", "fp32", "cpu")
    scaler.load_state_dict(scaler.state_dict() | {"scale": 8.0})
    scaler.load_state_dict(off.state_dict())
    off.load_state_dict(scaler.state_dict())
    assert (scaler.get_scale(), off.get_scale()) == (8, 1)


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp16")])
def test_auto_precision_ignores_emulation(monkeypatch, native, expected):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert (resolve_precision("auto", "cuda"), resolve_precision("auto", "cpu")) == (
        expected,
        "fp32",
    )


def test_unknown_names():
    with pytest.raises(ValueError, match="none, native, apex"):
        get_autocast("amp")
    with pytest.raises(ValueError, match="fp32, bf16, fp16"):
        get_loss_scaler("native", "half")
