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
from tasks.classification.reading.layouts import list_named_split
from tasks.classification.reading.listings import Listing, NoLabels
from tasks.classification.reading.shards import TAR_NAME
from tasks.classification.reading.table_files import TABLE_NAME
from tasks.classification.settings import Settings
from tasks.classification.tables import ImageTable
from utils.errors import UsageError
from utils.reading.listing import SPLIT_NAMES, list_entries, split_in_name

log = logging.getLogger(__name__)

MOST_TRIED = 6
PART_OF_A_DATA_SET = re.compile("im(g|age)|jpe?g|photos|pic(s|tures)|frames|^data$", re.IGNORECASE)
PART_OF_A_DOWNLOAD = re.compile("im(g|age)|photo|part|batch|chunk|fold|shard|set", re.IGNORECASE)
FILE_OF_SPLITS = re.compile("split|partition", re.IGNORECASE)
ARRAY_FILES = (".mat", ".npy", ".npz", ".pkl")


def doubt_neighbours(data: Path, listings: dict[str, Listing], settings: Settings) -> None:
    """Each is read as its remedy would read it, and counts only if it fits the training split."""
    if "val" in listings and "test" in listings:
        return
    train = listings["train"]
    used = {listing.source for listing in listings.values()}
    near = [path for path in _list_neighbours(data) if path not in used]

    val = listings["val"].source if "val" in listings else None
    if val is None:
        candidates = _named_for("val", near, like=data)
        candidates += [] if "test" in listings else _named_for("test", near, like=data)
        val = _doubt_split("val", candidates, data, train, settings)
    if val and "test" not in listings:
        others = [path for path in _named_for("test", near, like=val) if path != val]
        _doubt_split("test", others[:1], data, train, settings)

    files = [path for path in near if path.is_file()]
    if train.label_column is None and train.lines is None and not settings.named_columns:
        tables = [file for file in files if TABLE_NAME.search(file.name)]
        tables = [file for file in tables if split_in_name(file.name) in (None, "train")]
        if _doubt_tables_of_labels(tables, train, settings):
            return
    if val is None and "test" not in listings and not settings.split_column:
        _doubt_by_name(files)


def _named_for(split: str, near: list[Path], like: Path) -> list[Path]:
    """val_1.csv goes with train_1.csv, and so comes first."""
    named = [path for path in near if split_in_name(path.name) == split]
    return sorted(named, key=lambda p: -difflib.SequenceMatcher(None, like.name, p.name).ratio())


def _doubt_split(
    split: str, candidates: list[Path], data: Path, train: Listing, settings: Settings
) -> Path | None:
    for path in candidates[:MOST_TRIED]:
        if facts := _try_as_split(path, split, data, train, settings):
            log.warning(
                "%s looks like an official split (%s), and is unused. To %s, add --task.%s_data %s",
                *(path, facts, "validate on it" if split == "val" else "keep it for the test"),
                *(split, shlex.quote(str(path))),
            )
            return path
    return None


def _doubt_tables_of_labels(tables: list[Path], train: Listing, settings: Settings) -> bool:
    for path in tables[:MOST_TRIED]:
        if facts := _try_as_labels(path, train, settings):
            log.warning(
                "%s is unused, though it gives these images %s. To follow it, give --task.data %s",
                *(path, facts, shlex.quote(str(path))),
            )
            return True
    return False


def _doubt_by_name(files: list[Path]) -> None:
    """For a split that cannot be read as it stands."""
    for file in files:
        is_an_array = file.suffix in ARRAY_FILES and split_in_name(file.name) in ("val", "test")
        if is_an_array or FILE_OF_SPLITS.search(file.stem):
            log.warning(
                "%s looks, by its name, like an official split, and is unused. If it names each "
                "image and its split, give it as --task.val_data and --task.test_data, with a "
                "--task.split_map for numbers. Or else write those splits' images into two lists.",
                file,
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
        # Unpacking an archive often gives train/train.
        outer = home.parent if home.parent.name == home.name else home
        if split_in_name(home.name) or PART_OF_A_DATA_SET.search(home.name):
            found += _list_files(outer.parent)
            for folder in subfolders(outer.parent):
                if folder.name.lower() in SPLIT_NAMES or _is_twin(folder, home):
                    found.append(
                        folder / folder.name if (folder / folder.name).is_dir() else folder
                    )
                elif data.is_dir() and folder != outer and not split_in_name(folder.name):
                    found += [file for file in table_files(folder) if split_in_name(file.name)]
    return [path for path in found if path not in (data, home)]


def _list_files(folder: Path) -> list[Path]:
    names = [entry.name for entry in list_entries(folder)]
    others = [name for name in names if TAR_NAME.search(name) or name.endswith(ARRAY_FILES)]
    return table_files(folder) + [folder / name for name in others]


def _is_twin(folder: Path, other: Path) -> bool:
    """As seg_test is of seg_train."""
    words = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))
    return re.sub(words, "", folder.name.lower()) == re.sub(words, "", other.name.lower())


def _try_as_split(
    path: Path, split: str, data: Path, train: Listing, settings: Settings
) -> str | None:
    if path.suffix in ARRAY_FILES:
        return None
    if TAR_NAME.search(path.name) and not TAR_NAME.search(data.name):  # the data's own download
        return None
    with _quietly():
        found = list_named_split(path, split, data, settings, train.labels)
        shared = int(found.is_among(train).sum())
        if 0 < shared < len(train):
            return f"{len(found):,} images, of which {shared:,} are among those to train on"
        known = set(found.labels) & set(train.labels)
        if not shared and len(known) >= 2 and split == "val":
            return f"{len(found):,} images of the same classes"
    return None


def _try_as_labels(path: Path, train: Listing, settings: Settings) -> str | None:
    with _quietly():
        table = ImageTable(path, settings)
        try:
            listings = table.list_splits()
        except NoLabels:
            return _try_as_columns(table, train)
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


def _try_as_columns(table: ImageTable, train: Listing) -> str | None:
    """No column is known as the label. That matters if the folders are only numbered parts."""
    words = {re.sub(r"\d+", "", label) for label in train.labels}
    if len(words) > 1 or not table.names_images():
        return None
    if not PART_OF_A_DOWNLOAD.search(words.pop()):
        return None
    names = ", ".join(name for name in table.table.names if name != table.path_column)
    return f"columns ({names}), of which --task.label_column could name one as the label"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What a file that is not used has to say is of no interest."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.suppress(UsageError):
            yield
    finally:
        logging.disable(logging.NOTSET)
