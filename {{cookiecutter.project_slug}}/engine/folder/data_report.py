"""Keep what a task says while it reads its data, as the run's data_report.txt."""

import logging
from logging.handlers import MemoryHandler
from pathlib import Path

from utils.distributed import run_on_rank
from utils.files import write_atomically

_listener = MemoryHandler(capacity=0)  # with no target it never lets go


def listen_to_tasks() -> None:
    _listener.buffer.clear()
    logging.getLogger("tasks").addHandler(_listener)


def write_report(run_dir: Path, is_writer: bool, is_new_run: bool) -> None:
    """Call it on every rank. Rank 0 has read the data, and so has heard the most."""
    logging.getLogger("tasks").removeHandler(_listener)
    text = run_on_rank(0, lambda: "".join(map(_as_line, _listener.buffer)))
    file = run_dir / "data_report.txt"
    if text and is_writer and (is_new_run or not file.exists()):
        write_atomically(file, text.encode(errors="backslashreplace").decode())


def _as_line(record: logging.LogRecord) -> str:
    level = "warning: " if record.levelno >= logging.WARNING else ""
    return f"{level}{record.getMessage()}\n"
