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
from torch.backends import cuda, cudnn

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
        _restore_torch_switches(afterwards)
        _restore_logging(afterwards)
        stop = StopRequest(listen=False)
        if threading.current_thread() is threading.main_thread():  # which alone gets signals
            _listen_for_signals(stop, afterwards)
        afterwards.callback(gc.collect)
        afterwards.callback(unlock_run_dirs)
        afterwards.callback(stop_workers)
        yield stop
    if signal.SIGINT in stop.received:
        raise KeyboardInterrupt
    if stop.received:
        raise RunError(f"the run saved and stopped on {min(stop.received).name}.")


def _listen_for_signals(stop: StopRequest, afterwards: contextlib.ExitStack) -> None:
    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in stop.received:
            raise KeyboardInterrupt  # where train.py would quit, which a notebook must not
        stop.received.add(signal.Signals(number))

    # torch sets a handler for SIGCHLD with its first loader worker, and notes that it has.
    loaders = torch.utils.data._utils.signal_handling
    afterwards.callback(setattr, loaders, "_SIGCHLD_handler_set", loaders._SIGCHLD_handler_set)
    for number in [*stop_signals(), signal.SIGCHLD]:
        if (handler := signal.getsignal(number)) is not None:  # None: Python did not set it
            afterwards.callback(signal.signal, number, handler)
    for number in stop_signals():
        signal.signal(number, handle)


def _restore_torch_switches(afterwards: contextlib.ExitStack) -> None:
    """All that `init_training` sets."""
    afterwards.enter_context(preserve_tf32())
    afterwards.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
    afterwards.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
    afterwards.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    afterwards.callback(torch.set_num_threads, torch.get_num_threads())
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    afterwards.callback(torch.use_deterministic_algorithms, deterministic, warn_only=warn_only)
    if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        afterwards.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)


def _restore_logging(afterwards: contextlib.ExitStack) -> None:
    for logger in map(logging.getLogger, [None, *CHATTY_LIBRARIES]):
        afterwards.callback(logger.setLevel, logger.level)
    afterwards.callback(setattr, sys, "excepthook", sys.excepthook)
    afterwards.callback(close_logger)
