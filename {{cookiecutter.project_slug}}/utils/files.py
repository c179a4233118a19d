"""Write files so that a crash at any moment leaves the old one or the new one, whole."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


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


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.unlink(missing_ok=True)
    with synced_file(temporary) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    temporary.replace(path)
    sync_folder(path.parent)


def discard(folder: Path) -> None:
    """Free the folder's name at once, so that a half-deleted one never passes for whole.

    NFS keeps a deleted file as `.nfsXXXX` while it is open. A later call clears such remains.
    """
    with contextlib.suppress(OSError):
        folder.rename(folder.with_name(f".pruning-{uuid.uuid4().hex}"))
    for trash in folder.parent.glob(".pruning*"):
        shutil.rmtree(trash, ignore_errors=True)


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
