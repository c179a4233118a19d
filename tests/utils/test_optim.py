import pytest
import timm
import torch
from torch import nn

from utils.optim import set_optim
from utils.precision import get_loss_scaler
from utils.storage.optimizer_state import load_optimizer_state


def by_name(optimizer, key):
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_what_decays(name):
    model = timm.create_model("vit_tiny_patch16_224", depth=1)
    model.wide_norm = nn.LayerNorm((2, 2))
    optimizer, _ = set_optim(nn.DataParallel(model), name, lr=1, weight_decay=0.3, total_steps=1)
    decays = by_name(optimizer, "weight_decay")
    assert decays.keys() == dict(model.named_parameters()).keys()
    layers = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    layers = ["patch_embed.proj", "head", *(f"blocks.0.{layer}" for layer in layers)]
    assert {k: v for k, v in decays.items() if v} == {f"{layer}.weight": 0.3 for layer in layers}
    assert all(group["fused"] for group in optimizer.param_groups)


def test_the_innermost_part_sets_the_rate():
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), nn.Linear(1, 1))
    optimizer, scheduler = set_optim(model, lr=2, total_steps=9, lr_scales={"0.1": 5, "0": 0.5})
    rates = by_name(optimizer, "lr")
    assert [rates[f"{name}.bias"] for name in ("0.0", "0.1", "1")] == [1, 10, 2]
    assert scheduler.get_last_lr()[0] == 2


@pytest.mark.parametrize(
    ("options", "lr"), [({}, 1), ({"lr_scaling": "linear"}, 4), ({"lr_scaling": "sqrt"}, 2)]
)
def test_scaling_with_the_batch_size(options, lr):
    optimizer, _ = set_optim(nn.Linear(1, 1), lr=1, total_steps=1, batch_size=1024, **options)
    assert optimizer.param_groups[0]["lr"] == lr


def test_hyperparameters_and_unknown_names():
    model, common = nn.Linear(1, 1), {"lr": 1, "total_steps": 1}
    adamw, _ = set_optim(model, betas=(0.5, 0.6), eps=0.1, **common)
    sgd, _ = set_optim(model, "sgd", momentum=0.7, **common)
    assert (adamw.defaults["betas"], adamw.defaults["eps"]) == ((0.5, 0.6), 0.1)
    assert sgd.defaults["momentum"] == 0.7
    for wrong, listed in [
        ("name", "unknown optimizer"),
        ("schedule", "wsd"),
        ("lr_scaling", "sqrt"),
    ]:
        with pytest.raises(ValueError, match=listed):
            set_optim(model, **{wrong: "other"}, **common)


def test_sgd_survives_a_skipped_first_step():
    model, scaler = nn.Linear(64, 64), get_loss_scaler("native", "fp16", "cpu")
    optimizer, _ = set_optim(model, "sgd", lr=1, weight_decay=0, total_steps=9)
    before = model.bias.detach().clone()
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(64)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.bias, before - 1)


def test_saved_state_follows_names_and_todays_layout():
    def build(layout, **options):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)).to(memory_format=layout)
        return model, set_optim(model, lr=0.1, total_steps=9, **options)[0]

    old, old_optimizer = build(torch.contiguous_format)
    old(torch.randn(2, 3, 8, 8)).sum().backward()
    old_optimizer.step()
    new, optimizer = build(torch.channels_last, lr_scales={"0": 2}, weight_decay=0.7)
    load_optimizer_state(optimizer, old_optimizer.state_dict())
    for before, after in zip(old.parameters(), new.parameters(), strict=True):
        moment = optimizer.state[after]["exp_avg"]
        assert torch.equal(moment, old_optimizer.state[before]["exp_avg"])
        assert moment.stride() == after.stride()
    assert by_name(optimizer, "weight_decay")["1.weight"] == 0.7
