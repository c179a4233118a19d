"""Turn stop signals into a flag that the loop reads between steps. Imports no torch."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

# When ranks got different signals the earliest here wins, so a cancelled job is not requeued.
EXIT_STATUS = {signal.SIGTERM: 143, signal.SIGINT: 130, signal.SIGHUP: 129, signal.SIGUSR1: 75}


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in EXIT_STATUS if not (under_nohup and number == signal.SIGHUP)]


class StopRequest:
    """Creating one installs the handlers, if it is to `listen`. `received` has what came."""

    def __init__(self, listen: bool = True) -> None:
        self.received: set[signal.Signals] = set()
        if not listen:
            return
        for number in stop_signals():
            signal.signal(number, self._handle)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()

    def __bool__(self) -> bool:
        return bool(self.received)

    def _handle(self, number: int, frame: object) -> None:
        self.received.add(signal.Signals(number))
        if number == signal.SIGINT:
            # No Python handler can run inside a stuck collective, but the default action can.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if os.environ.get("LOCAL_RANK", "0") == "0":
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving, then stopping. Press Ctrl-C again to quit at once.\n")


def _exit_with_parent(parent: int) -> None:
    """torchrun's workers have their own sessions, and would train on unseen if it were killed."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


@contextlib.contextmanager
def shield_children() -> Iterator[None]:
    """Processes started in this block never see a stop signal, because they inherit its mask.

    Ctrl-C and SLURM signal every process. A loader worker that died of it would take the main
    process down before that could save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, EXIT_STATUS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
