"""Checks switch TF32 off, and leave a task's own choice as it was."""

import contextlib

import pytest
import torch

from support.processes import on_ranks

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs the newer switches")


def _read():
    backends = torch.backends
    parts = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    values = [part.fp32_precision for part in parts]
    with contextlib.suppress(RuntimeError):
        values.append(torch.get_float32_matmul_precision())
    return values


def _switch_off_and_back(world, choice):
    from engine.process.tf32 import without_tf32

    exec(choice)
    before = _read()
    with without_tf32():
        within = _read()
    return before, within, _read()


@pytest.mark.parametrize(
    "choice",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_each_way_to_choose_is_kept(choice):
    ((before, within, after),) = on_ranks(None, _switch_off_and_back, choice)
    assert within == ["ieee"] * 4 + ["highest"] and after == before
