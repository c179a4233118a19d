"""Gradient clipping."""

import pytest
import torch
from torch import nn

from utils.clipping import dispatch_clip_grad


@pytest.mark.parametrize(
    ("mode", "value", "clipped"),
    [
        ("norm", 1.0, [0.6, -0.8]),
        ("value", 3.5, [3.0, -3.5]),
        ("agc", 0.05, [0.3, -0.4]),
        ("none", None, [3.0, -4.0]),
    ],
)
def test_clipping_takes_a_generator_and_returns_the_norm_before(mode, value, clipped):
    weight, unused = nn.Parameter(torch.tensor([[6.0, 8.0]])), nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([[3.0, -4.0]])
    assert dispatch_clip_grad((p for p in [weight, unused]), value, mode).item() == 5
    assert weight.grad[0].tolist() == pytest.approx(clipped)
    assert dispatch_clip_grad([unused], value, mode).item() == 0


def test_norm_type_and_unknown_mode():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, -4.0])
    assert dispatch_clip_grad(weight, 100, norm_type=1).item() == 7
    with pytest.raises(ValueError, match="norm, value, agc"):
        dispatch_clip_grad([weight], 1, "adaptive")
