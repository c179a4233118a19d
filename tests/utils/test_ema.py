import pytest
import torch
from timm.utils import ModelEmaV3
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


@pytest.mark.parametrize("decay", [0.5, 0.99, 0.9999])
def test_it_weighs_each_update_by_the_decay_that_was_given(decay):
    model, values = nn.Linear(1, 1), torch.randn(50, dtype=torch.float64)
    ema = MovingAverage(model, decay)
    for step, value in enumerate(values, 1):
        nn.init.constant_(model.weight, value)
        ema.update(model, step)
    shares = decay ** torch.arange(49, -1, -1, dtype=torch.float64)
    assert ema.module.weight.item() == pytest.approx(
        float(shares @ values / shares.sum()), abs=1e-6
    )


def test_its_warm_up_is_timms():
    ours = MovingAverage(nn.Linear(1, 1), 0.999, warmup=True)
    timms = ModelEmaV3(nn.Linear(1, 1), 0.999, use_warmup=True)
    for step in [1, 2, 3, 1000, 10**6]:
        assert ours.get_decay(step) == timms.get_decay(step)
