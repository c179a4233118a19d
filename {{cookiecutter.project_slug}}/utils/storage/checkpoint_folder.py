"""Write a checkpoint's folder under a temporary name, so that it appears whole or not at all."""

import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import RunError
from ..files import discard, sync_folder, synced_file
from .links import merge_into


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
            file.write(json.dumps(meta, indent=2).encode())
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
