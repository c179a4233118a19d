import copy

import pytest
import torch
from torch import nn

from utils.init import init_modules

# For a weight with 200 inputs and 300 outputs: the standard deviation, and whether it is bounded.
METHODS = {
    "normal": (0.02, False),
    "xavier_normal": ((2 / 500) ** 0.5, False),
    "xavier_uniform": ((2 / 500) ** 0.5, True),
    "kaiming_normal": ((2 / 200) ** 0.5, False),
    "kaiming_uniform": ((2 / 200) ** 0.5, True),
    "orthogonal": ((1 / 300) ** 0.5, False),
}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_draws_its_distribution(method):
    layer, (std, bounded) = nn.Linear(200, 300), METHODS[method]
    init_modules(layer, method)
    assert layer.weight.std().item() == pytest.approx(std, rel=0.02)
    assert (layer.weight.abs().max() <= std * 3**0.5 * 1.0001) == bounded


def test_all_layers_are_reached_and_norms_are_not():
    kinds = [f"Conv{kind}{n}d" for kind in ("", "Transpose") for n in (1, 2, 3)]
    layers = [getattr(nn, kind)(4, 4, 3) for kind in kinds] + [nn.Linear(4, 4)]
    layers += [rnn(4, 4, 2, bidirectional=True) for rnn in (nn.RNN, nn.LSTM, nn.GRU)]
    norms = nn.Sequential(nn.BatchNorm2d(4), nn.LayerNorm((4, 4)), nn.GroupNorm(2, 4))
    for parameter in norms.parameters():
        nn.init.constant_(parameter, 3)
    init_modules((nn.Sequential(nn.Sequential(m)) for m in [*layers, norms]), "normal", std=100)
    for name, parameter in nn.ModuleList(layers).named_parameters():
        assert not parameter.any() if "bias" in name else parameter.std() > 30, name
    assert all((parameter == 3).all() for parameter in norms.parameters())


def test_orthogonal_whatever_the_memory_layout():
    plain = nn.Conv2d(3, 8, 3)
    channels_last = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    for layer in (plain, channels_last):
        torch.manual_seed(0)
        init_modules(layer, "orthogonal")
    rows = channels_last.weight.flatten(1)
    torch.testing.assert_close(rows @ rows.T, torch.eye(8))
    assert torch.equal(plain.weight, channels_last.weight)


def test_an_unknown_method_lists_the_known():
    with pytest.raises(ValueError, match=", ".join(METHODS)):
        init_modules([], "xavier")
