"""End a long reading on a stop signal, before there is anything to save. Imports no torch."""

from contextvars import ContextVar

from ..runs.signals import EXIT_STATUS, StopRequest

current_stop: ContextVar[StopRequest | None] = ContextVar("current_stop", default=None)


class Stopped(BaseException):
    """Its argument is the exit status."""


def raise_if_stopped() -> None:
    if stop := current_stop.get():
        raise Stopped(next(status for n, status in EXIT_STATUS.items() if n in stop.received))
