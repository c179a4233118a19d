"""TensorBoard's writer."""

import subprocess
import sys

from support.processes import on_ranks
from support.projects import SOURCES, tensorboard_steps
from utils.distributed import NoOp
from utils.logs import init_tb_logger


def _is_noop(world, folder):
    return isinstance(init_tb_logger(folder), NoOp)


def test_only_the_logging_rank_gets_a_writer(tmp_path):
    assert on_ranks(2, _is_noop, tmp_path) == [False, True]


def test_tensorboard_is_flushed_at_exit(tmp_path):
    script = "import sys, utils.logs as l; l.init_tb_logger(sys.argv[1]).add_scalar('x', 1, 7)"
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "tensorboard"], cwd=SOURCES, check=True
    )
    assert tensorboard_steps(tmp_path, "x") == [7]


def test_without_tensorboard_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    init_tb_logger(tmp_path).add_scalar("x", 1, 1)
    assert len(caplog.records) == 1 and "pip install tensorboard" in caplog.text
