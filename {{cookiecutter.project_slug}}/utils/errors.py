"""Errors that end a run with one message instead of a traceback."""

import difflib
import shlex
from collections.abc import Iterable

MOST_CHOICES_LISTED = 16


class UsageError(ValueError):
    """A mistake that the user can mend: a wrong flag, name or path. Exit status 2."""


class UnreadableSample(UsageError):
    """Raised by a data set for a sample that is broken for good. A run can skip it."""


class RunError(RuntimeError):
    """A run that cannot go on, for a reason that the message gives in full. Exit status 1."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among the choices. It suggests the nearest one."""
    choices = list(choices)
    listed = len(choices) <= MOST_CHOICES_LISTED
    message = f"unknown {kind} {name!r}."
    # A list too long to print is stood in for by its nearest entry, however far that is.
    if nearest := difflib.get_close_matches(str(name).lower(), choices, 1, 0.5 if listed else 0):
        message += f" Did you mean {nearest[0]!r}?"
    if listed:
        message += f" Choose from: {', '.join(choices)}."
    return UsageError(message)


def check_choice(kind: str, name: str, choices: Iterable[str]) -> None:
    choices = list(choices)
    if name not in choices:
        raise unknown(kind, name, choices)


def flag(name: str, value: object) -> str:
    """For a message, as a shell takes it."""
    return f"--{name} {shlex.quote(str(value))}"
