import logging
import os
import pty
import subprocess
import sys

import pytest

from support.processes import Job, on_ranks
from support.projects import SOURCES, tensorboard_steps
from utils.distributed import NoOp, gather_objects, init_training, run_on_rank
from utils.logs import init_logger, init_tb_logger
from utils.runs import create_run_dir


def _log(url, folder, options):
    rank = init_training("cpu", dist_url=url).rank
    init_logger(**options)
    logging.info("early %d", rank)
    init_logger(folder, **options)
    init_logger(folder, **options)
    logging.info("news %d", rank)
    logging.warning("trouble %d", rank)
    sys.excepthook(KeyError, KeyError(f"uncaught {rank}"), None)
    gather_objects(None)


def counts(text):
    words = ("early", "news", "trouble", "uncaught")
    return [[text.count(f"{word} {rank}") for word in words] for rank in (0, 1)]


def test_who_logs_where(tmp_path):
    output = Job(_log, (tmp_path, {"logger_rank": 1}), 2).wait().expect(0).output
    assert counts(output) == [[0, 0, 1, 1], [1, 1, 1, 1]] and "\033" not in output
    assert counts((tmp_path / "run.log").read_text()) == [[0] * 4, [1] * 4]
    assert counts((tmp_path / "logs/rank_0.log").read_text()) == [[1] * 4, [0] * 4]
    assert counts((tmp_path / "logs/rank_1.log").read_text()) == [[0] * 4, [1] * 4]


def test_quiet_and_stdout_only(tmp_path):
    output = Job(_log, (tmp_path, {"stdout_only": True}), None).wait().expect(0).output
    assert counts(output)[0] == [1] * 4 and not list(tmp_path.iterdir())
    output = Job(_log, (tmp_path, {"quiet": True}), None).wait().expect(0).output
    assert counts(output)[0] == [0, 0, 1, 1]
    assert counts((tmp_path / "run.log").read_text())[0] == [1] * 4


def _warn_on_a_terminal(world):
    reader, terminal = pty.openpty()
    os.dup2(terminal, 2)
    os.environ.pop("NO_COLOR", None)
    init_logger().warning("look")
    return os.read(reader, 100)


def test_colour_on_a_terminal():
    assert on_ranks(None, _warn_on_a_terminal)[0].startswith(b"\033[33mwarning: look")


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


def _create(world, root):
    gather_objects(None)
    own = [create_run_dir(root=root).name for _ in range(25)]
    return own, run_on_rank(0, lambda: create_run_dir(root=root / "shared"))


def test_runs_that_start_together_never_share_a_folder(tmp_path):
    (tmp_path / "run_7").mkdir()
    results = on_ranks(4, _create, tmp_path)
    names = [name for own, _ in results for name in own]
    assert sorted(names) == sorted(f"run_{number}" for number in range(8, 108))
    assert {shared for _, shared in results} == {tmp_path / "shared/run_1"}


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot create .*file/run"):
        create_run_dir(tmp_path / "file/run")
