import pytest
import torch
from torch import nn

from utils.ema import MovingAverage


def test_tied_weights_move_once_and_a_mask_keeps_its_infinity():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.BatchNorm1d(1))
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    nn.init.zeros_(model[0].weight)
    ema = MovingAverage(model, 0.75)
    for tensor in (model[0].weight, model[2].running_mean, model[2].num_batches_tracked):
        nn.init.ones_(tensor)
    ema.update(model, 1000)
    state = ema.module.state_dict()
    keys = ["0.weight", "1.weight", "2.running_mean", "2.num_batches_tracked", "mask"]
    assert [state[key].item() for key in keys] == pytest.approx([0.25, 0.25, 0.25, 1, -torch.inf])
