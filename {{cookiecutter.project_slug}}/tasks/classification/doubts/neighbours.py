"""Warn of a table or a folder beside the data that looks like its official split, and is unused."""

import contextlib
import difflib
import logging
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tasks.classification.folders import subfolders
from tasks.classification.reading.discovery import table_files
from tasks.classification.reading.layouts import list_validation
from tasks.classification.reading.listings import Listing
from tasks.classification.reading.shards import TAR_NAME
from tasks.classification.settings import Settings
from tasks.classification.tables import ImageTable
from utils.errors import UsageError
from utils.listing import SPLIT_NAMES, list_entries, split_in_name

log = logging.getLogger(__name__)

MOST_TRIED = 6
PART_OF_A_DATA_SET = re.compile("im(g|age)|jpe?g|photos|pic(s|tures)|frames|^data$", re.IGNORECASE)


def doubt_neighbours(data: Path, listings: dict[str, Listing], settings: Settings) -> None:
    """Each is read as its remedy would read it, and counts only if it fits the training split."""
    if "val" in listings:
        return
    train = listings["train"]
    used = {listing.source for listing in listings.values()}
    wanted = ["val"] if "test" in listings else ["val", "test"]
    near = [path for path in _list_neighbours(data) if path not in used]

    def likeness(path: Path) -> float:
        return difflib.SequenceMatcher(None, data.name, path.name).ratio()

    splits = [
        path
        for split in wanted
        for path in sorted(near, key=likeness, reverse=True)
        if split_in_name(path.name) == split
    ]
    for path in splits[:MOST_TRIED]:
        if facts := _try_as_validation(path, data, train, settings):
            log.warning(
                "%s looks like an official split (%s), and is unused. To validate on it, add "
                "--task.val_data %s",
                *(path, facts, shlex.quote(str(path))),
            )
            return
    if train.label_column is None and train.lines is None:
        tables = [path for path in near if path.is_file() and path not in splits]
        for path in tables[:MOST_TRIED]:
            if facts := _try_as_labels(path, train, settings):
                log.warning(
                    "%s is unused, though it gives these images %s. To follow it, give "
                    "--task.data %s",
                    *(path, facts, shlex.quote(str(path))),
                )
                return


def _list_neighbours(data: Path) -> list[Path]:
    """Above the data, only as far as the folders' names say that they are parts of one data set."""
    home = data if data.is_dir() else data.parent
    found: list[Path] = []
    with contextlib.suppress(UsageError):
        found += _list_files(home)
        if not data.is_dir():
            found += [folder for folder in subfolders(home) if split_in_name(folder.name)]
        if split_in_name(home.name) or PART_OF_A_DATA_SET.search(home.name):
            found += _list_files(home.parent)
            for folder in subfolders(home.parent):
                if folder.name.lower() in SPLIT_NAMES or _is_twin(folder, home):
                    found.append(folder)
                elif data.is_dir() and folder != home and not split_in_name(folder.name):
                    found += [file for file in table_files(folder) if split_in_name(file.name)]
    return [path for path in found if path not in (data, home)]


def _list_files(folder: Path) -> list[Path]:
    tars = [Path(entry) for entry in list_entries(folder) if TAR_NAME.search(entry.name)]
    return table_files(folder) + tars


def _is_twin(folder: Path, other: Path) -> bool:
    """As seg_test is of seg_train."""
    words = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))
    return re.sub(words, "", folder.name.lower()) == re.sub(words, "", other.name.lower())


def _try_as_validation(path: Path, data: Path, train: Listing, settings: Settings) -> str | None:
    if TAR_NAME.search(path.name) and not TAR_NAME.search(data.name):  # the data's own download
        return None
    with _quietly():
        found = list_validation(path, data, settings, train.labels)
        shared = int(found.is_among(train).sum())
        if 0 < shared < len(train):
            return f"{len(found):,} images, of which {shared:,} are among those to train on"
        known = set(found.labels) & set(train.labels)
        if not shared and len(known) >= 2:
            return f"{len(found):,} images of the same classes"
    return None


def _try_as_labels(path: Path, train: Listing, settings: Settings) -> str | None:
    with _quietly():
        listings = ImageTable(path, settings).list_splits()
        listed = listings.get("train")
        if listed is None or not listed.label_column or not listed.is_among(train).any():
            return None
        if len(listings) > 1:
            return "splits"
        if listed.groups is not None:
            return "groups"
        folders = dict(zip(train.split.places(), train.split.labels, strict=True))
        pairs = set(zip(map(folders.get, listed.split.places()), listed.split.labels, strict=True))
        if len(pairs) > min(len({folder for folder, _ in pairs}), len(listed.labels)):
            return "other labels than their folders do"
    return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What a file that is not used has to say is of no interest."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.suppress(UsageError):
            yield
    finally:
        logging.disable(logging.NOTSET)
