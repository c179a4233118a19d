"""Write results over no file of the user's, and CSV without formulas. Imports no torch."""

import contextlib
import csv
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from utils.errors import UsageError

# A plain negative number is no formula.
FORMULA = re.compile(r"(?!-\d+(\.\d+)?$)(\s*[=+\-@]|[\t\r])")


@contextlib.contextmanager
def new_output(path: Path) -> Iterator[Path]:
    """Where to write a user's file or folder, which takes its real name if the block ends well."""
    path = Path(os.path.expanduser(path))
    if os.path.lexists(path):
        raise UsageError(f"{path} exists already. Remove it, or choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".writing-", dir=path.parent, ignore_cleanup_errors=True
        ) as folder:
            yield Path(folder, path.name)
            for written in Path(folder).iterdir():
                written.rename(path.with_name(written.name))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}.") from error


def write_csv(rows: Iterable[Mapping[str, Any]], file: TextIO) -> None:
    """The first row names the columns. Text that would be run as a formula gets an apostrophe."""
    writer = csv.writer(file, lineterminator="\n")
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(row)
        writer.writerow(
            f"'{v}" if isinstance(v, str) and FORMULA.match(v) else v for v in row.values()
        )
