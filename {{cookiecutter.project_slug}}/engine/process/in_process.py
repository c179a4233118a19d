"""Run inside someone else's process, such as a notebook's, and leave it as it was found."""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator

import torch

from engine.loop.loading import stop_workers
from engine.process.tf32 import preserve_tf32
from utils.errors import RunError, UsageError
from utils.logs import CHATTY_LIBRARIES, close_logger
from utils.runs.folder import unlock_run_dirs
from utils.runs.signals import StopRequest, stop_signals
from utils.seeding import preserve_rng

_one_run_at_a_time = threading.Lock()


@contextlib.contextmanager
def borrowed_process() -> Iterator[StopRequest]:
    """A signal makes the run save and stop, and then becomes an exception."""
    if not _one_run_at_a_time.acquire(blocking=False):
        raise UsageError(
            "this process is already training, and two runs would share its random generators. "
            "Run trials in turn (n_jobs=1 in Optuna), or each in a process of its own."
        )
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(_one_run_at_a_time.release)
        afterwards.enter_context(preserve_rng())  # or a random search would repeat its draws
        afterwards.enter_context(_preserve_torch_switches())
        afterwards.enter_context(_preserve_logging())
        stop = afterwards.enter_context(_listen_for_signals())
        afterwards.callback(gc.collect)
        afterwards.callback(unlock_run_dirs)
        afterwards.callback(stop_workers)
        yield stop
    if signal.SIGINT in stop.received:
        raise KeyboardInterrupt
    if stop.received:
        raise RunError(f"the run saved and stopped on {min(stop.received).name}.")


@contextlib.contextmanager
def _listen_for_signals() -> Iterator[StopRequest]:
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield StopRequest(listen=False)
        return
    stop = StopRequest(listen=False)
    before = {number: signal.getsignal(number) for number in [*stop_signals(), signal.SIGCHLD]}

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in stop.received:
            raise KeyboardInterrupt  # where train.py would quit, which a notebook must not
        stop.received.add(signal.Signals(number))

    for number in stop_signals():
        signal.signal(number, handle)
    # torch sets a handler for SIGCHLD with its first loader worker, and notes that it has.
    loader_signals = torch.utils.data._utils.signal_handling
    had_handler = loader_signals._SIGCHLD_handler_set
    try:
        yield stop
    finally:
        loader_signals._SIGCHLD_handler_set = had_handler
        for number, handler in before.items():
            if handler is not None:  # None stands for one that Python did not set
                signal.signal(number, handler)


@contextlib.contextmanager
def _preserve_torch_switches() -> Iterator[None]:
    """All that `init_training` sets."""
    cudnn = torch.backends.cudnn
    cudnn_switches = cudnn.deterministic, cudnn.benchmark
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    threads = torch.get_num_threads()
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    had_workspace = "CUBLAS_WORKSPACE_CONFIG" in os.environ
    try:
        with preserve_tf32():
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = cudnn_switches
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        if not had_workspace:
            os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)


@contextlib.contextmanager
def _preserve_logging() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in (None, *CHATTY_LIBRARIES)]
    levels = {logger: logger.level for logger in loggers}
    excepthook = sys.excepthook
    try:
        yield
    finally:
        close_logger()
        for logger, level in levels.items():
            logger.setLevel(level)
        sys.excepthook = excepthook
