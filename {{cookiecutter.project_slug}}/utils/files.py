"""Write files so that a crash at any moment leaves the old one or the new one, whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from utils.errors import UsageError


@contextlib.contextmanager
def synced_file(path: Path) -> Iterator[BinaryIO]:
    """A new file whose content is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Put the folder's entries on the disk, where the file system offers that."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.unlink(missing_ok=True)
    with synced_file(temporary) as file:
        file.write(text.encode())
    temporary.replace(path)
    sync_folder(path.parent)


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
