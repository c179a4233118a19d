"""Show how far the reading of files has come: as a bar on a terminal, and as lines in a log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from utils.reading.stopping import raise_if_stopped

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def reading_progress(purpose: str, files: list[Path]) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of bytes that were just read."""
    total = sum(file.stat().st_size for file in files if file.exists())
    more = f" and {len(files) - 1:,} more" if files[1:] else ""
    log.info("%s %s%s (%s)", purpose, files[0], more, tqdm.format_sizeof(total, "B"))
    started = last_line = time.monotonic()
    done = 0

    def advance(size: int) -> None:
        nonlocal done, last_line
        done += size
        bar.update(size)
        now = time.monotonic()
        if now - started > 1:  # a short reading is finished, and its run saved
            raise_if_stopped()
        # The lines grow rarer, so that a day of reading does not fill the log.
        if bar.disable and now - last_line > max(SECONDS_BETWEEN_LINES, (now - started) / 10):
            last_line = now
            left = tqdm.format_interval((now - started) * (total - done) / max(1, done))
            log.info("%d%% is read, and %s is left.", 100 * done / max(1, total), left)

    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        yield advance
