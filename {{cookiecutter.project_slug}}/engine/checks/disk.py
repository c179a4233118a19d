"""For `--check`: whether the run's disk has room for its checkpoints, and how fast it writes."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from config import Config
from utils.files import synced_file
from utils.storage.checkpoint_files import list_checkpoints

log = logging.getLogger(__name__)

MOST_BYTES_TO_TIME = 2**28


def check_room(cfg: Config, size: int) -> Iterator[str]:
    """For checkpoints of so many bytes."""
    disk = find_disk(cfg)
    if not is_writable(disk):
        yield f"cannot write the run to {disk}."
        return
    earlier = list_checkpoints(Path(cfg.output_dir or "runs", "checkpoints"))
    # Beside those that are kept: the best, and the one that is being written.
    milestones = (cfg.steps or 0) // cfg.keep_every if cfg.keep_every else 0
    needed = size * max(1, cfg.keep_checkpoints + milestones + 2 - len(earlier))
    free = shutil.disk_usage(disk).free
    room = f"checkpoints of {size / 1e6:,.1f} MB need {needed / 1e6:,.1f} MB"
    room += f", and the disk of {disk} has {free / 1e6:,.0f} MB free (your quota was not measured)"
    if needed > free:
        yield f"{room}. Lower --keep_checkpoints, or use another --output_dir."
    else:
        log.info("There is room: %s.", room)


def find_disk(cfg: Config) -> Path:
    """The run's folder, or the nearest above it that exists."""
    run_dir = Path(cfg.output_dir or "runs").absolute()
    return next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())


def is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def time_the_disk(folder: Path, checkpoint_bytes: int) -> float:
    """Bytes a second, for one writer."""
    content = os.urandom(min(max(checkpoint_bytes, 2**20), MOST_BYTES_TO_TIME))
    with tempfile.TemporaryDirectory(prefix=".check-", dir=folder) as temporary:
        began = time.perf_counter()
        with synced_file(Path(temporary, "trial")) as file:
            file.write(content)
        return len(content) / (time.perf_counter() - began)
