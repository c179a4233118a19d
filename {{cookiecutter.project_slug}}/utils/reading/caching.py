"""Build files once, however many processes start together, and again when the source changes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..files import discard, sync_folder, write_atomically
from ..storage.shared_disks import private_folder, take_turns


def stamp_files(paths: Iterable[Path]) -> str:
    """Changes when any of the files does. ctime also tells of a copy that kept size and mtime."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            facts = path.stat()
        except FileNotFoundError:  # its reader names it
            continue
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from error
        digest.update(repr((path, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)).encode())
    return digest.hexdigest()


def build_once(home: Path, stamp: str, build: Callable[[Path], str]) -> Path:
    """The folder, inside `home`, that `build` filled when the source had this `stamp`.

    `build` writes synced files into the folder that it is given, and returns a digest of them,
    which becomes the folder's name. A source that was only touched so leaves the files in place,
    under the runs that have them open.
    """
    if folder := _find(home, stamp):  # without a lock, so that a read-only cache works
        return folder
    try:
        home.mkdir(parents=True, exist_ok=True)
        with take_turns(home / "lock", work=home):
            return _find(home, stamp) or _build(home, stamp, build)
    except OSError as error:
        raise UsageError(
            f"cannot write the cache {home}: {error.strerror}. Set --task.data_dir."
        ) from error


def _find(home: Path, stamp: str) -> Path | None:
    try:
        index = json.loads((home / "index.json").read_text())
        folder = home / index["folder"]
        # Clusters purge old files from scratch disks, one at a time.
        return folder if index["stamp"] == stamp and index["sizes"] == _sizes(folder) else None
    except (OSError, ValueError):
        return None


def _build(home: Path, stamp: str, build: Callable[[Path], str]) -> Path:
    with private_folder(home) as private:
        files = private / "files"
        files.mkdir()
        folder = home / build(files)
        index = {"stamp": stamp, "folder": folder.name, "sizes": _sizes(files)}
        sync_folder(files)
        publish(files, folder)
        write_atomically(private / "index.json", json.dumps(index))
        (private / "index.json").replace(home / "index.json")
    for stale in home.glob("[!.]*/"):
        if stale != folder:
            discard(stale)
    return folder


def publish(private: Path, folder: Path) -> None:
    """Give `private` the name `folder`. If that exists, move over only the files that it lacks.

    Nothing that another process has published is taken away from under its readers.
    """
    try:
        private.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        for path in private.iterdir():
            target = folder / path.name
            if path.is_dir():
                publish(path, target)
            elif not target.exists() or target.stat().st_size != path.stat().st_size:
                path.replace(target)


def _sizes(folder: Path) -> dict[str, int]:
    return {name: os.path.getsize(folder / name) for name in os.listdir(folder) if name[0] != "."}


class MappedArray:
    """A file as a flat, read-only array. Pickled for a loader worker, it is a path, not a copy."""

    def __init__(self, path: Path, dtype: Any) -> None:
        self.path = path
        is_empty = not path.stat().st_size  # which cannot be mapped
        self.values = np.empty(0, dtype) if is_empty else np.asarray(np.memmap(path, dtype, "r"))

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.path, self.values.dtype)
