"""What a check of the data has found, and the ways to read it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from utils.errors import UsageError

Changes = dict[str, Any]
"""New values for some of the task's settings."""


@dataclass
class Doubt:
    finding: str
    readings: list[Changes]
    """Each is tried before it is taken or named."""
    as_is: str | Changes
    """What trains on the data as it is: a name in `task.as_is`, or other settings."""
    is_safe: bool = False
    """Whether the first reading can do no harm, and so is taken without asking."""


@contextlib.contextmanager
def trying() -> Iterator[None]:
    """A mistake ends the block, and nothing in it is logged."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.suppress(UsageError):
            yield
    finally:
        logging.disable(before)
