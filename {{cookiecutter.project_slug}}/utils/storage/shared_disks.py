"""Work on disks that many nodes share, where locks may lie and reads may fail for a moment.

Files are built in a private folder and published by renames, so a lock only saves work.
Imports no torch.
"""

import contextlib
import fcntl
import logging
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..files import discard

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 600
ABANDONED_AFTER_SECONDS = 3600


@contextlib.contextmanager
def take_turns(lock: Path, work: Path | None = None) -> Iterator[None]:
    """Wait for the lock, but not for a holder that has long written nothing below `work`."""
    with lock.open("a") as file:
        seen, seen_at = None, time.monotonic()
        while _is_taken(file.fileno()) and time.monotonic() < seen_at + PATIENCE_SECONDS:
            if work and (change := _last_change(work)) != seen:
                if seen is None:
                    log.info("Waiting for another process, which prepares %s", work)
                seen, seen_at = change, time.monotonic()
            time.sleep(0.2)
        yield


def _is_taken(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error says that this file system has no locks
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def private_folder(home: Path) -> Iterator[Path]:
    """A hidden one in `home`, for this block. Those that killed processes have left are removed."""
    for other in home.glob(".building-*"):
        if time.time() - _last_change(other) > ABANDONED_AFTER_SECONDS:
            discard(other)
    folder = home / f".building-{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        discard(folder)


def _last_change(folder: Path) -> float:
    times = [0.0]
    for parent, _, names in os.walk(folder):
        for name in [".", *names]:
            with contextlib.suppress(OSError):  # its owner has just moved it
                times.append(os.path.getmtime(Path(parent, name)))
    return max(times)
