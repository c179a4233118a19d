import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from support.processes import on_ranks, wait_for
from support.projects import SOURCES
from utils.modules import (
    eval_mode,
    freeze_parts,
    get_params,
    load_hf,
    set_dropout,
    set_requires_grad,
)
from utils.optim import set_optim


@pytest.fixture
def model():
    body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return nn.ModuleDict({"body": body, "head": nn.Linear(2, 1)})


def test_get_params(model):
    expected = [*model.body[0].parameters(), *model.body[1].parameters(), model.head.bias]
    for given in (model, nn.DataParallel(model), torch.compile(model, backend="eager")):
        found = get_params(given, ["body.0", "body", "head.bias"])
        assert list(map(id, found)) == list(map(id, expected))
    with pytest.raises(ValueError, match="body, head"):
        get_params(model, ["hed"])
    with pytest.raises(ValueError, match=r"body\.0, body\.1"):
        get_params(model, "body.2")


def test_frozen_parts_stay_out_of_the_optimizer(model):
    def optimized():
        optimizer, _ = set_optim(model, lr=1, total_steps=1)
        return {p for group in optimizer.param_groups for p in group["params"]}

    set_requires_grad(model.body)
    assert optimized() == set(model.head.parameters())
    set_requires_grad(model.body, True)
    assert optimized() == set(model.parameters())


def test_frozen_batch_norm_outlasts_an_evaluation(model):
    freeze_parts(model, ["body"])
    with eval_mode(model):
        assert not model.head.training
    model.body(torch.randn(4, 2))
    assert model.head.training and not model.body[1].running_mean.any()


def test_set_dropout_reaches_every_kind(caplog):
    kinds = [getattr(nn, name) for name in dir(nn) if "Dropout" in name]
    attention = nn.MultiheadAttention(4, 2)
    layers = [kind(0.5) for kind in kinds]
    with caplog.at_level(logging.INFO):
        set_dropout(nn.Sequential(*layers, attention), 0.25)
    assert len(kinds) >= 6 and {layer.p for layer in layers} == {attention.dropout} == {0.25}
    assert caplog.text.count("-> 0.25") == len(kinds) + 1 and "WARNING" not in caplog.text


def test_set_dropout_warns_when_nothing_matches(caplog):
    set_dropout(timm.create_model("resnet18"), 0.1)
    assert "no dropout module" in caplog.text


class Hub:
    """Downloads into a folder, and takes until all three ranks have looked there in vain."""

    @staticmethod
    def from_pretrained(name, local_files_only=False):
        folder = Path(name.removeprefix("hub:"))
        if not local_files_only:
            (folder / f"download by {os.getpid()}").touch()
            wait_for(lambda: len(list(folder.glob("miss*"))) == 3, "the other ranks")
            (folder / "weights").touch()
        if not (folder / "weights").exists():
            (folder / f"miss by {os.getpid()}").touch()
            raise OSError("not in the cache")
        return "model"


def _load(world, folder):
    return [load_hf(Hub, f"hub:{folder}") for _ in range(2)]


def test_load_hf_downloads_once_a_node(tmp_path):
    assert on_ranks(3, _load, tmp_path) == [["model", "model"]] * 3
    assert len(list(tmp_path.glob("download*"))) == 1


def test_load_hf_does_not_swallow_ctrl_c():
    class Interrupted:
        @staticmethod
        def from_pretrained(name, local_files_only=False):
            if local_files_only:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_hf(Interrupted, "any")


def test_load_hf_with_transformers_offline(tmp_path):
    script = f"""
from transformers import AutoConfig, GPT2Config
from utils.modules import load_hf
GPT2Config(n_layer=7).save_pretrained({str(tmp_path)!r})
print(load_hf(AutoConfig, {str(tmp_path)!r}).n_layer)
load_hf(AutoConfig, "distilbert/distilgpt2")
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=SOURCES, env=environment, capture_output=True, text=True
    )
    assert result.stdout == "7\n"
    assert "`hf download distilbert/distilgpt2` on a login node" in result.stderr
