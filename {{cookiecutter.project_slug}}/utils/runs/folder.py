"""A run's folder: its name, its lock and its metrics.jsonl. Imports no torch."""

import contextlib
import errno
import fcntl
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import sync_folder, synced_file

log = logging.getLogger(__name__)

Row = dict[str, Any]

_locks: dict[Path, int] = {}


def make_folder(path: Path | None, root: Path = Path("runs")) -> Path:
    """`path`, or else the next free `root/run_N`."""
    try:
        (path or root).mkdir(parents=True, exist_ok=True)
        return path or _create_numbered(root)
    except OSError as error:
        raise UsageError(f"cannot create {path or root}: {error.strerror}.") from error


def _create_numbered(root: Path) -> Path:
    taken = [folder.name.removeprefix("run_") for folder in root.glob("run_*")]
    number = max((int(n) for n in taken if n.isdecimal()), default=0)
    while True:
        number += 1
        with contextlib.suppress(FileExistsError):  # of runs that start together, one succeeds
            (root / f"run_{number}").mkdir()
            return root / f"run_{number}"


def lock_run_dir(run_dir: Path) -> None:
    """Hold the folder until `unlock_run_dirs`, or until this process ends, however it ends."""
    if run_dir.resolve() in _locks:
        return
    try:
        descriptor = os.open(run_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UsageError(f"cannot write to {run_dir}: {error.strerror}.") from error
    try:
        # Unlike flock, lockf is not inherited by loader workers, which might outlive this process.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            os.close(descriptor)
            raise UsageError(
                f"{run_dir} is in use by a live run. Stop that one, or use another --output_dir."
            ) from error
        log.warning("This file system has no locks: do not start a second run in %s.", run_dir)
    _locks[run_dir.resolve()] = descriptor


def unlock_run_dirs() -> None:
    while _locks:
        os.close(_locks.popitem()[1])


def format_row(step: int, epoch: float, metrics: Mapping[str, float]) -> str:
    """A line of metrics.jsonl. JSON has no NaN or infinity, so both become null."""
    finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    return json.dumps({"step": step, "epoch": epoch, **finite})


def read_rows(run_dir: Path) -> list[Row]:
    return list(stream_rows(run_dir))


def stream_rows(run_dir: Path) -> Iterator[Row]:
    """Those of metrics.jsonl, without a line that a kill has cut short."""
    rows = map(parse_row, read_lines(run_dir / "metrics.jsonl"))
    return (row for row in rows if isinstance(row.get("step"), int))


def drop_rows_after(step: int, run_dir: Path) -> None:
    """Move them to dropped_metrics.jsonl: after a rollback they may never be made again."""
    file, draft = run_dir / "metrics.jsonl", run_dir / ".metrics.jsonl.tmp"
    with synced_file(draft) as kept:
        for line in read_lines(file):
            row_step = parse_row(line).get("step")
            if isinstance(row_step, int) and row_step <= step:
                kept.write(f"{line}\n".encode())
            else:
                with (run_dir / "dropped_metrics.jsonl").open("a", encoding="utf-8") as dropped:
                    print(line, file=dropped)
    draft.replace(file)
    sync_folder(run_dir)


def read_lines(path: Path) -> Iterator[str]:
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            yield from (line.removesuffix("\n") for line in file)


def parse_row(line: str) -> Row:
    try:
        row = json.loads(line)
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}
