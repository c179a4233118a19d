"""The console and the log files."""

import logging
import os
import pty
import sys

from support.processes import Job, on_ranks
from utils.distributed import gather_objects, init_training
from utils.logs import init_logger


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
