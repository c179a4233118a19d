"""End a process: the right status, one error message for all ranks, and no process left over."""

import contextlib
import errno
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from ..distributed import end_training, get_rank, get_store, get_world_size, reduce_tensor
from ..errors import RunError, UsageError
from ..launcher import find_launcher
from ..logs import FILE_ONLY
from .signals import EXIT_STATUS, StopRequest

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5


def agree_on_step(
    count: float, received: Collection[signal.Signals], wish: bool = False
) -> tuple[float, signal.Signals | None, bool]:
    """One exchange on the CPU, with `wish` true if this rank wants a checkpoint.

    It gives the sum of the counts, any rank's stop signal, and whether any rank wants a checkpoint.
    """
    if not received and not dist.is_initialized():
        return count, None, wish
    values = [count, wish, *(number in received for number in EXIT_STATUS)]
    total, wishes, *flags = reduce_tensor(torch.tensor(values, dtype=torch.float64), "sum").tolist()
    signals = (number for number, flag in zip(EXIT_STATUS, flags, strict=True) if flag)
    return total, next(signals, None), wishes > 0


def agree_on_stop(stop: StopRequest) -> signal.Signals | None:
    """Any rank's stop signal, so that all stop at the same step. Every rank must call it."""
    return agree_on_step(0, stop.received)[1]


def run_and_exit(main: Callable[[], int]) -> NoReturn:
    """Call `main`, and exit with the status that it returns or that its error stands for."""
    try:
        status = main()
    except Exception as error:
        _fail(error)
    if status == EXIT_STATUS[signal.SIGUSR1] and "REQUEUE_MARKER" in os.environ:
        Path(os.environ["REQUEUE_MARKER"]).touch()  # for scripts/slurm.sbatch
    gc.collect()  # loaders that nothing holds any more shut their workers down in good order
    _kill_children()
    end_training()
    sys.exit(status)


def _fail(error: Exception) -> NoReturn:
    disk_is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    explained = disk_is_full or isinstance(error, UsageError | RunError)
    if log.hasHandlers():  # before init_logger, logging would print it as well
        log.error("%s", error, exc_info=not explained, extra=FILE_ONLY)
    if _is_first_to_fail():
        if not explained:
            traceback.print_exception(error)
        origin = f" on rank {get_rank()}" if get_world_size() > 1 and not explained else ""
        print(f"error{origin}: {error}", file=sys.stderr)
    _wait_for_the_others()
    _kill_children()
    logging.shutdown()
    sys.stdout.flush()
    # An orderly exit would wait for collectives that the other ranks will never join.
    os._exit(2 if isinstance(error, UsageError) else 1)


def _is_first_to_fail() -> bool:
    """Later failures are the same mistake again, or its echo as a lost connection."""
    store = get_store()
    try:
        return store.add("failed", 1) == 1 if store else find_launcher().local_rank == 0
    except RuntimeError:
        print(f"rank {get_rank()} ends, because rank 0 or the launcher has.", file=sys.stderr)
        return False


def _wait_for_the_others() -> None:
    """A launcher kills the rest when one rank exits, perhaps before the message is out."""
    store, launch, deadline = get_store(), find_launcher(), time.monotonic() + PATIENCE_SECONDS
    if store is None:
        time.sleep(PATIENCE_SECONDS if launch.local_rank else 0)
        return
    with contextlib.suppress(RuntimeError):
        store.add("reported", 1)
        while store.add("reported", 0) < launch.world_size and time.monotonic() < deadline:
            time.sleep(0.05)
    if launch.rank == 0 and launch.world_size > 1:
        time.sleep(0.5)  # under srun it holds the store, which the others have yet to read


def _kill_children() -> None:
    """Loader workers do not hear SIGTERM, so Python would wait for a stuck one for ever."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch raises when it sees them die
    for child in multiprocessing.active_children():
        child.kill()
