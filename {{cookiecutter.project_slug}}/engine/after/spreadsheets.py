"""Write CSV that a spreadsheet shows as it is. Imports no torch."""

import csv
import re
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

# A plain negative number is no formula.
FORMULA = re.compile(r"(?!-\d+(\.\d+)?$)(\s*[=+\-@]|[\t\r])")


def write_csv(rows: Iterable[Mapping[str, Any]], file: TextIO) -> None:
    """The first row names the columns. Text that would be run as a formula gets an apostrophe."""
    writer = csv.writer(file, lineterminator="\n")
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(row)
        writer.writerow(
            f"'{v}" if isinstance(v, str) and FORMULA.match(v) else v for v in row.values()
        )
