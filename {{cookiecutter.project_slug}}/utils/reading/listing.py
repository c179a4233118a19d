"""List a user's folders: in one order on any file system, and without what systems leave there."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from ..errors import UsageError
from .missing import missing_path

T = TypeVar("T")

log = logging.getLogger(__name__)

LITTER = {
    *("__macosx", "icon\r"),
    *("thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("@eadir", "lost+found", "__pycache__"),
}
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def normal_name(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def split_in_name(name: str) -> str | None:
    """The one split that a name such as `valid_0.csv` or `TestImages.txt` speaks of."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {SPLIT_NAMES[word.lower()] for word in words if word.lower() in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def split_in_any_name(name: str) -> str | None:
    """Also for `devset.csv`, `eval.jsonl` and `heldout-00000`."""
    name = re.sub("(?i)(?<=[a-z]{3})(set|data|split)s?(?![a-z])", "", name)
    is_held_out = re.search("(?i)(?<![a-z])(eval(uation)?|h[eo]ld.?out)(?![a-z])", name)
    return split_in_name(name) or ("val" if is_held_out else None)


def list_entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if e.name[0] != "." and e.name.lower() not in LITTER]
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder}: {error.strerror}.") from error
    return sorted(shown, key=lambda entry: (normal_name(entry.name), entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    """A link to nowhere may have been a class or half of a corpus, so it is not passed over."""
    if entry.is_symlink() and not os.path.exists(entry) and not Path(entry).suffix:
        raise UsageError(f"{entry.path} is a link to {os.readlink(entry)}, which is not there.")
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def walk_files(folder: Path | str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The paths below a folder, with `/` between their parts.

    Links are followed, unless they lead back to a folder that holds them.
    """
    real = os.path.realpath(folder)
    if real in above:
        return
    above |= {real, *map(str, Path(real).parents)}
    for entry in list_entries(folder):
        if is_folder(entry):
            yield from (f"{entry.name}/{path}" for path in walk_files(entry.path, above))
        else:
            yield entry.name


def existing_path(key: str, given: str) -> str:
    """That of the setting `key`. It is absolute, so that a resume works from any folder."""
    path = os.path.abspath(os.path.expanduser(given))
    if not os.path.exists(path):
        raise missing_path(key, Path(path))
    return path


def pick_split_to_score(splits: Mapping[str, T]) -> T:
    """Of data that the run never saw. Data that is not split is all under `train`."""
    for name in ("val", "test"):
        if name in splits:
            log.info("Scoring the data's %s split.", name)
            return splits[name]
    log.info("Scoring all of the data.")
    return splits["train"]
