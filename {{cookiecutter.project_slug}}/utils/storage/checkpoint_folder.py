"""Write a checkpoint's folder whole or not at all, link to it, and prune the older ones."""

import contextlib
import filecmp
import logging
import os
import uuid
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..files import discard, sync_folder, synced_file, write_atomically
from .checkpoint_files import (
    format_meta,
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


def create_temporary(folder: Path) -> Path:
    """Where to write what will be `folder`. What a killed save has left is removed."""
    for remains in list(folder.parent.glob(".saving-*")):
        discard(remains)
    # A new name each time: on NFS, another node may take an old one for the folder that it became.
    temporary = folder.with_name(f".saving-{uuid.uuid4().hex}")
    with explaining_failure(folder):
        temporary.mkdir(parents=True)
    return temporary


def write_folder(
    folder: Path, files: Mapping[str, Any], meta: Mapping[str, Any], temporary: Path | None = None
) -> None:
    """Save each of `files` with torch.save, beside whatever `temporary` already holds."""
    import torch  # only here, as a run's settings are read before it

    temporary = temporary or create_temporary(folder)
    replaced = folder.with_suffix(".replaced")
    with explaining_failure(folder, temporary):
        for name, content in files.items():
            with synced_file(temporary / name) as file:
                torch.save(content, file)
            # Better now than on the day of the resume.
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(temporary / name):
                raise RuntimeError(
                    f"a state_dict() holds {unsafe[0]}; use tensors and plain values"
                )
        with synced_file(temporary / "meta.json") as file:
            file.write(format_meta(meta))
        sync_folder(temporary)
        if folder.exists():  # a rename cannot replace a folder; a resume mends a crash in between
            if replaced.exists():
                merge_into(folder, replaced)
            folder.rename(replaced)
        temporary.rename(folder)
        sync_folder(folder.parent)
    if replaced.exists():
        merge_into(folder, replaced)


@contextlib.contextmanager
def explaining_failure(folder: Path, temporary: Path | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if temporary:
            discard(temporary)
        raise RunError(
            f"could not save {folder}: {first_cause(error)}. Earlier checkpoints are intact."
        ) from error


def first_cause(error: BaseException) -> BaseException:
    """torch buries "No space left on device" under errors of its own."""
    if isinstance(error, OSError) or error.__context__ is None:
        return error
    return first_cause(error.__context__)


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
        if step_of(folder) in spared or folder == newest or folder.resolve() == best:
            continue
        if folder.is_dir() and not folder.is_symlink() and not users_files(folder):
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
    moved = path.rename(f"{path}.{label}-{uuid.uuid4().hex[:12]}")
    log.warning("%s %s; moved it to %s.", path, reason, moved.name)
