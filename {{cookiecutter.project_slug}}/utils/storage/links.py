"""`latest` and `best`, and pruning that spares the user's files. Imports no torch."""

import filecmp
import logging
import os
import tempfile
from collections.abc import Container
from pathlib import Path

from ..files import discard, write_atomically
from .checkpoint_files import (
    is_link,
    list_checkpoints,
    own_files,
    resolve_checkpoint,
    step_folder,
    step_of,
)

log = logging.getLogger(__name__)

NONE_YET = ".none_yet"
"""In checkpoints/ until the first save. It tells an early kill from deleted checkpoints."""


def update_links(latest: Path, best_step: int | None) -> None:
    directory = latest.parent
    best = None if best_step is None else step_folder(directory, best_step)
    for link, target in [(directory / "latest", latest), (directory / "best", best)]:
        if link.exists() and not is_link(link):
            set_aside(link, "kept", "is no link")
        if target is None or not target.is_dir():
            link.unlink(missing_ok=True)
        elif resolve_checkpoint(link) != target.resolve():
            symlink_force(target.name, link)
    (directory / NONE_YET).unlink(missing_ok=True)


def symlink_force(target: Path | str, link: Path | str) -> None:
    """Point `link` at `target`, atomically. `target` is absolute, or relative to the link's folder.

    The link is relative, so the two can move together. Where the file system has no links, it is
    a text file that holds the target's path; `resolve_checkpoint` follows both kinds.
    """
    link = Path(link)
    relative = os.path.relpath(link.parent / target, link.parent)
    temporary = link.with_name(f".{link.name}.tmp")
    temporary.unlink(missing_ok=True)
    try:
        temporary.symlink_to(relative, target_is_directory=True)
    except OSError:
        write_atomically(link, relative)
    else:
        temporary.replace(link)


def prune(newest: Path, keep: int, spared: Container[int] = ()) -> None:
    """Delete all but the last `keep`, the best, the `spared` steps, and any with a user's file."""
    best = resolve_checkpoint(newest.with_name("best"))
    for folder in list_checkpoints(newest.parent)[: -keep or None]:
        is_wanted = folder == newest or folder.resolve() == best or step_of(folder) in spared
        is_only_ours = folder.is_dir() and not folder.is_symlink() and not users_files(folder)
        if is_only_ours and not is_wanted:
            discard(folder)


def users_files(checkpoint: Path) -> list[Path]:
    """Such as an export or a note. What a file manager or NFS leaves behind does not count."""
    ours = own_files(checkpoint)
    others = [path for path in checkpoint.iterdir() if path.name not in ours]
    return [path for path in others if not path.name.startswith((".DS_Store", "._", ".nfs"))]


def merge_into(checkpoint: Path, twin: Path) -> None:
    """Delete another folder of the same step. The user's files in it move to `checkpoint`."""
    for path in users_files(twin):
        if not os.path.lexists(checkpoint / path.name):
            path.rename(checkpoint / path.name)
    if all(have_same_bytes(path, checkpoint / path.name) for path in users_files(twin)):
        discard(twin)
    else:
        set_aside(twin, "kept", "has files of yours")


def have_same_bytes(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def set_aside(path: Path, label: str, reason: str) -> None:
    """Under a name that no run reads or prunes."""
    new_name = Path(tempfile.mkdtemp(prefix=f"{path.name}.{label}-", dir=path.parent))
    new_name.rmdir()
    path.rename(new_name)
    log.warning("%s %s; moved it to %s.", path, reason, new_name.name)
