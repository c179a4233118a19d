import sys

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from engine.loop.loading import Batch, Step
from engine.loop.passes import accumulate
from support.processes import on_ranks
from utils.errors import UsageError
from utils.modules import set_requires_grad
from utils.parallel import (
    _convert_to_sync_bn,
    choose_parallel,
    trans_state_dict,
    unwrap_model,
    wrap_model,
)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(1, 1, bias=False)
        self.spare = nn.Linear(1, 1)

    def forward(self, x):
        return self.module(x)


def _two_steps(world, freeze, options):
    model = TwoHeads()
    if freeze:
        set_requires_grad(model.spare)
    wrapped = wrap_model(model, **options)
    assert isinstance(wrapped, DistributedDataParallel) and unwrap_model(wrapped) is model
    assert model.module.weight.grad is None and "forward" not in vars(model)
    batches = [Batch(i, 1, torch.tensor([[world.rank + 1.0]])) for i in range(world.rank + 1)]
    try:
        for _ in range(2):
            model.zero_grad()
            for batch in accumulate(wrapped, Step(batches, 3, 0, 0, world.device)):
                wrapped(batch).sum().backward()
    except UsageError as error:
        return str(error)
    return model.module.weight.grad.item()


@pytest.mark.parametrize(
    ("freeze", "options"), [(True, {}), (False, {"find_unused_parameters": True})]
)
def test_ddp_averages_uneven_micro_batches_on_the_cpu(freeze, options):
    assert on_ranks(2, _two_steps, freeze, options) == [(1 + 2 + 2) / 2] * 2


def test_unused_parameters_name_the_setting():
    for message in on_ranks(2, _two_steps, False, {}):
        assert "--find_unused_parameters" in message and "spare.weight" in message


def test_only_wrappers_are_unwrapped():
    model = TwoHeads()
    assert wrap_model(model) is model and unwrap_model(model) is model
    assert unwrap_model(torch.compile(nn.DataParallel(model), backend="eager")) is model


def test_parallel_modes(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert isinstance(wrap_model(TwoHeads(), "dp"), nn.DataParallel)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    gpu = torch.device("cuda", 0)
    assert choose_parallel("auto", gpu) == choose_parallel("dp", gpu) == ("dp", 4)
    assert (
        choose_parallel("ddp", gpu) == choose_parallel("auto", torch.device("cpu")) == ("none", 1)
    )
    with pytest.raises(ValueError, match="auto, ddp, fsdp, dp"):
        choose_parallel("dpp", gpu)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "module._orig_mod."])
@pytest.mark.parametrize("keys", [["module_list.0.w"], ["module.w", "head.module.w"]])
def test_trans_state_dict(prefix, keys):
    plain = dict.fromkeys(keys, 1)
    given = {prefix + key: 1 for key in keys}
    for dist, expected in [(False, plain), (True, {f"module.{key}": 1 for key in keys})]:
        assert trans_state_dict(given, dist) == expected
        assert trans_state_dict(expected, dist) == expected


@pytest.mark.parametrize("with_timm", [True, False])
def test_sync_batch_norm_keeps_modes_and_timms_activation(monkeypatch, with_timm):
    layer = BatchNormAct2d(2) if with_timm else nn.BatchNorm2d(2)
    if not with_timm:
        monkeypatch.delitem(sys.modules, "timm.layers")
    model, inputs = nn.Sequential(layer.eval()), torch.randn(4, 2, 3, 3)
    before = model(inputs)
    model = _convert_to_sync_bn(model, torch.device("cuda"))
    assert isinstance(model[0], nn.SyncBatchNorm) and not model[0].training
    torch.testing.assert_close(model(inputs), before)
