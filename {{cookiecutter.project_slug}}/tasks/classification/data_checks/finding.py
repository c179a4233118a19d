"""What a check of the data has found, and the settings that would deal with it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from utils.errors import UsageError

Changes = dict[str, Any]
"""New values for some of the task's settings."""


@dataclass
class Finding:
    message: str
    options: list[Changes]
    """Each is tried before it is taken or named."""
    as_is: str | Changes
    """What trains on the data as it is: a name in `task.as_is`, or other settings."""
    is_safe: bool = False
    """Whether the first option can do no harm, and so is taken without asking."""


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """A mistake ends the block, and nothing in it is logged."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.suppress(UsageError):
            yield
    finally:
        logging.disable(before)
