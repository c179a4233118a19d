"""Find checkpoints on disk, and test their checksums. Imports no torch."""

import contextlib
import errno
import hashlib
import json
import os
import re
import time
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..errors import UsageError, flag

T = TypeVar("T")

FORMAT_VERSION = 1
PARTIAL_FORMAT_VERSION = 2
"""Of a checkpoint whose model.pt lacks a frozen base, or that has shards in place of model.pt."""
SHARD_INDEX = ".metadata"
SHARD_NAME = re.compile(r"__\d+_\d+\.distcp|\.metadata")  # torch.distributed.checkpoint's
LINKS = ("latest", "best")
STEP_NAME = re.compile(r"step_\d{8,}")
LONGEST_LINK = 4096
SECONDS_BEFORE_RETRIES = (1, 4)
# Any other number speaks of the disk, not of the file. A broken offset gives EINVAL.
ERRORS_OF_THE_FILE = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)


class Damaged(UsageError):
    """A checkpoint's file is missing, or is not as it was written."""

    cause = ""


def damaged(file: Path, cause: object) -> Damaged:
    cure = "Restore it, or name another checkpoint."
    error = Damaged(f"{file} is missing, damaged or only half copied ({cause}). {cure}")
    error.cause = f"{file.name}: {cause}"
    return error


def step_folder(directory: Path, step: int) -> Path:
    return directory / f"step_{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def list_checkpoints(directory: Path) -> list[Path]:
    """Oldest first."""
    names = filter(STEP_NAME.fullmatch, os.listdir(directory) if directory.is_dir() else [])
    return [directory / name for name in sorted(names, key=lambda name: (len(name), name))]


def is_link(path: Path) -> bool:
    """Where the file system has no links, `latest` and `best` are text files with a path."""
    return path.is_symlink() or _text_of_link(path) is not None


def resolve_checkpoint(path: Path | str) -> Path:
    """The folder that a checkpoint's path or a link to it stands for."""
    path = Path(path)
    target = _text_of_link(path)
    return (path.parent / target if target else path).resolve()


def _text_of_link(path: Path) -> str | None:
    if path.name not in LINKS or not path.is_file() or path.stat().st_size > LONGEST_LINK:
        return None
    text = path.read_text(errors="replace").strip()
    is_path = STEP_NAME.fullmatch(text) or (text and os.path.isdir(path.parent / text))
    return text if is_path else None


def read_meta(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise UsageError(f"there is no checkpoint at {folder}.")
    file = folder / "meta.json"
    meta = _read_patiently(file, lambda: json.loads(file.read_bytes()))
    try:
        if meta["format_version"] <= PARTIAL_FORMAT_VERSION:
            int(meta["step"])
            for name in [SHARD_INDEX, *meta["shards"].keys()] if "shards" in meta else []:
                if name not in meta["shards"] or not SHARD_NAME.fullmatch(name):
                    raise ValueError(f"the list of shards is wrong about {name}")
            if "sha256" in meta and meta.pop("sha256") != _digest(meta):
                raise ValueError("wrong checksum")
            return meta
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(file, repr(error)) from error
    raise UsageError(
        f"{folder} has checkpoint format {meta['format_version']}, but this code reads up to "
        f"{PARTIAL_FORMAT_VERSION}. Use the newer code that wrote it."
    )


def format_meta(meta: Mapping[str, Any]) -> bytes:
    """The content of a meta.json, with its format's version and a checksum of all else in it."""
    version = PARTIAL_FORMAT_VERSION if "base" in meta or "shards" in meta else FORMAT_VERSION
    meta = {"format_version": version, **meta}
    return json.dumps({**meta, "sha256": _digest(meta)}, indent=2).encode()


def _digest(meta: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(meta).encode()).hexdigest()


def own_files(folder: Path) -> list[str]:
    """The names of those that the save has written."""
    with contextlib.suppress(UsageError):
        if shards := read_meta(folder).get("shards"):
            return ["meta.json", "trainer.pt", *shards]
    return ["meta.json", "model.pt", "trainer.pt"]


def sha256_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def check_checksums(file: Path, read_from: Path | None = None, sha256: str | None = None) -> None:
    """torch.save writes checksums, but torch.load does not test them. A shard has a `sha256`."""

    def is_broken() -> bool:
        if sha256:
            return sha256_of(read_from or file) != sha256
        with zipfile.ZipFile(read_from or file) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can omit them
            return has_checksums and archive.testzip() is not None

    if _read_patiently(file, is_broken):
        raise damaged(file, "wrong checksum")


def read_file(file: Path, check: bool = False, read_from: Path | None = None) -> dict[str, Any]:
    """Mapped, so that the ranks of a host share one copy, and each reads only what it needs."""
    import torch  # only here, as a run's settings are read before it

    if check:
        check_checksums(file, read_from)
    try:
        return torch.load(read_from or file, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError) as error:
        raise damaged(file, error) from error


def _read_patiently(file: Path, read: Callable[[], T]) -> T:
    """An error of the disk, such as NFS's ESTALE, may pass, and never counts as damage."""
    pauses = list(SECONDS_BEFORE_RETRIES)
    while True:
        try:
            return read()
        except Exception as error:  # a broken archive can raise nearly anything
            # zipfile calls a file that it could not read "not a zip file".
            cause = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
            if not isinstance(cause, OSError) or cause.errno in ERRORS_OF_THE_FILE:
                raise damaged(file, getattr(error, "strerror", None) or error) from error
            if isinstance(cause, PermissionError):
                raise UsageError(f"cannot read {file}: {cause.strerror}.") from error
            if not pauses:
                raise UsageError(
                    f"cannot read {file}: {cause.strerror}. The disk may recover, so try again. "
                    "If it does not, move that checkpoint away."
                ) from error
        time.sleep(pauses.pop(0))


def find_damage(folder: Path) -> str | None:
    try:
        shards = read_meta(folder).get("shards", {})
        files = [folder / name for name in own_files(folder) if name != "meta.json"]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda file: check_checksums(file, sha256=shards.get(file.name)), files))
    except Damaged as damage:
        return damage.cause
    return None


def pick_newest_sound(
    folders: list[Path], test: Callable[[Path], str | None] = find_damage
) -> tuple[Path | None, dict[Path, str]]:
    """Of checkpoints from old to new. It also gives the newer ones, with the damage of each."""
    faults: dict[Path, str] = {}
    for folder in reversed(folders):
        if not (damage := test(folder)):
            return folder, faults
        faults[folder] = damage
    if faults:
        directory = folders[0].parent
        found = "; ".join(f"{folder.name}: {damage}" for folder, damage in faults.items())
        raise UsageError(
            f"every checkpoint in {directory} is damaged ({found}). Restore one, or train anew "
            f"with {flag('config', directory.with_name('config.yaml'))} and another --output_dir."
        )
    return None, {}
