import copy
import logging
import random

import pytest
import timm
import torch
from torch import nn

from utils.summary import get_net_params, print_networks


def test_parameter_counts():
    model = timm.create_model("resnet18")
    assert get_net_params(model) == 11_689_512
    model.fc.requires_grad_(False)
    assert (get_net_params(model), get_net_params(model, False)) == (11_176_512, 11_689_512)
    tied = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    tied[1].weight = tied[0].weight
    assert get_net_params(tied) == 15


@pytest.mark.parametrize(
    ("name", "macs", "total"),
    [
        ("resnet18", 1_819_065_856, "11.690 M"),
        ("resnet50", 4_111_512_576, "25.557 M"),
        ("vit_base_patch16_224", 17_582_740_224, "86.568 M"),
    ],
)
def test_macs(name, macs, total, caplog):
    with caplog.at_level(logging.INFO):
        assert print_networks(timm.create_model(name), torch.zeros(1, 3, 224, 224)) == [macs]
    assert f"{macs:,} MACs" in caplog.text and total in caplog.text
    assert "flop" not in caplog.text.lower()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4, affine=False)

    def forward(self, x, scale=1.0):
        return {"out": self.norm(self.linear(x * scale) + torch.rand(1) + random.random())}


@pytest.mark.parametrize(
    "example", [torch.ones(2, 3), (torch.ones(2, 3), 2.0), {"x": torch.ones(2, 3), "scale": 2}]
)
def test_any_example_and_no_trace_left(example):
    model = Noisy()
    model.linear.eval()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    assert print_networks([model, nn.DataParallel(model)], example) == [2 * 12 + 2 * 4] * 2
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before[:2])
    assert random.getstate() == before[2]
    assert [m.training for m in (model, model.linear, model.norm)] == [True, False, True]


def test_an_untraceable_model_gives_a_warning(caplog):
    with caplog.at_level(logging.INFO):
        assert print_networks(Noisy(), torch.ones(2, 99)) == [None]
    assert "cannot be traced" in caplog.text and "Total:" in caplog.text
