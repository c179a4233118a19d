"""Records from a JSON Lines file that fits into memory, and a tenth of them to validate on."""

from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import short_hash
from ..textfiles import parse_json_lines, read_blocks

Record = dict[str, Any]


def read_records(path: Path | str, **kinds: Any) -> list[Record]:
    """The named fields of each line, as in `read_records(path, text=str, label=str | int)`."""
    path, records = Path(path).expanduser(), []
    for number, record in parse_json_lines(path, read_blocks(path)):
        for name, kind in kinds.items():
            if not isinstance(record.get(name), kind) or record[name] == "":
                wanted = getattr(kind, "__name__", kind)
                raise UsageError(f"{path}, line {number}: it needs a `{name}` ({wanted}).")
        records.append({name: record[name] for name in kinds})
    return records


def hold_out(records: list[Record], field: str) -> dict[str, list[Record]]:
    """By a hash of `field`, so that copies stay together, and new records move no old ones."""
    splits: dict[str, list[Record]] = {"train": [], "val": []}
    for record in records:
        splits["train" if int(short_hash(record[field]), 16) % 10 else "val"].append(record)
    if not all(splits.values()):
        raise UsageError(f"{len(records)} record(s) are too few to train and to validate on.")
    return splits
