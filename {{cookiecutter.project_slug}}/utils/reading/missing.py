"""Errors for a path or a library that is not there. Imports no torch."""

import difflib
import importlib
import os
from pathlib import Path
from typing import Any

from ..errors import UsageError


def missing_path(what: str, path: Path) -> UsageError:
    """The error for a path that is not there. It suggests the nearest that is."""
    message, nearest = f"{what} {path} does not exist.", Path()
    for part in path.parts:
        if not os.path.exists(nearest / part):
            _, folders, files = next(os.walk(nearest), ("", [], []))
            if not (matches := difflib.get_close_matches(part, folders + files, 1)):
                return UsageError(message)
            part = matches[0]
        nearest /= part
    return UsageError(f"{message} Did you mean {nearest}?" if nearest != path else message)


def import_optional(module: str, purpose: str) -> Any:
    """A library that only some settings or files need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{purpose}, run `pip install {module.partition('.')[0]}`.") from error
