"""Logging to the console, to files and to TensorBoard."""

import atexit
import logging
import os
import sys
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .distributed import NoOp, get_rank

log = logging.getLogger(__name__)

FILE_ONLY = {"file_only": True}
"""Pass it as `extra=` to keep a message off the console."""

CHATTY_LIBRARIES = ("timm", "httpx", "httpx2", "huggingface_hub", "filelock")
COLOURS = {logging.WARNING: "\033[33m", logging.ERROR: "\033[31m", logging.CRITICAL: "\033[31m"}

_handlers: list[logging.Handler] = []


def init_logger(
    run_dir: Path | str | None = None,
    *,
    logger_rank: int = 0,
    stdout_only: bool = False,
    quiet: bool = False,
    mute_others: bool = False,
    to_stderr: bool = False,
) -> logging.Logger:
    """Log to the console, to `logs/rank_N.log` and, on the logging rank, to `run.log`.

    From other ranks, or with `quiet`, only warnings reach the console. `mute_others` is for the
    set-up, where all ranks warn alike: it leaves the logging rank and rank 0. What is logged
    after a call without `run_dir` is kept, and written to the files by a later call that has one.
    """
    root, rank = logging.getLogger(), get_rank()
    kept = kept_records()
    close_logger()

    console = _Console("" if rank == logger_rank else f"[rank {rank}] ", to_stderr)
    console.setLevel(logging.INFO if rank == logger_rank and not quiet else logging.WARNING)
    if mute_others and rank not in (0, logger_rank):
        console.setLevel(logging.ERROR)
    if run_dir is None and not stdout_only:
        _handlers.append(MemoryHandler(capacity=0))  # with no target it never lets go
    elif run_dir is not None and not stdout_only:
        Path(run_dir, "logs").mkdir(parents=True, exist_ok=True)
        for name in [f"logs/rank_{rank}.log", *["run.log"] * (rank == logger_rank)]:
            file = logging.FileHandler(Path(run_dir, name), "a", "utf-8", errors="backslashreplace")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            _handlers.append(file)
    for handler in _handlers:
        for record in kept:
            handler.handle(record)
    _handlers.append(console)
    for handler in _handlers:
        root.addHandler(handler)

    root.setLevel(logging.INFO)
    for library in CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(logging.WARNING)
    sys.excepthook = _log_uncaught
    return root


def kept_records() -> list[logging.LogRecord]:
    """What has been logged while there is no run folder yet."""
    return [record for h in _handlers if isinstance(h, MemoryHandler) for record in h.buffer]


def close_logger() -> None:
    """Remove and close the handlers of `init_logger`."""
    while _handlers:
        logging.getLogger().removeHandler(_handlers[-1])
        _handlers.pop().close()


class _Console(logging.Handler):
    """Information to stdout and warnings to stderr, without tearing a progress bar."""

    def __init__(self, prefix: str, to_stderr: bool) -> None:
        super().__init__()
        self.prefix, self.to_stderr = prefix, to_stderr
        self.addFilter(lambda record: not getattr(record, "file_only", False))

    def emit(self, record: logging.LogRecord) -> None:
        stream, text = sys.stderr if self.to_stderr else sys.stdout, self.format(record)
        if record.levelno >= logging.WARNING:
            stream, text = sys.stderr, f"{record.levelname.lower()}: {text}"
        if record.levelno in COLOURS and stream.isatty() and not os.environ.get("NO_COLOR"):
            text = f"{COLOURS[record.levelno]}{text}\033[0m"
        try:
            tqdm.write(self.prefix + text, stream)
            stream.flush()
        except (OSError, UnicodeError):  # a closed terminal must not cost the run its checkpoint
            self.handleError(record)


def _log_uncaught(*exception: Any) -> None:
    log.error("uncaught error", exc_info=exception, extra=FILE_ONLY)
    sys.__excepthook__(*exception)


def init_tb_logger(
    log_dir: Path | str, *, logger_rank: int = 0, purge_step: int | None = None
) -> Any:
    """A SummaryWriter on the logging rank, and a NoOp elsewhere.

    TensorBoard hides what earlier writers logged from `purge_step` on.
    """
    if get_rank() != logger_rank:
        return NoOp()
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        log.warning("No curves will be written; for those, run `pip install tensorboard`.")
        return NoOp()
    writer = SummaryWriter(str(log_dir), purge_step=purge_step)
    atexit.register(writer.close)
    return writer
