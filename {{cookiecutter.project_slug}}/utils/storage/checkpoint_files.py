"""Find checkpoints on disk, open them, and test their checksums. Imports no torch."""

import contextlib
import errno
import hashlib
import json
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..errors import UsageError

T = TypeVar("T")

FORMAT_VERSION = 1
PARTIAL_FORMAT_VERSION = 2
"""Of a checkpoint whose model.pt lacks a frozen base, or that has shards in place of model.pt."""
FILES = ("meta.json", "model.pt", "trainer.pt")
SHARD_INDEX = ".metadata"
SHARD_NAME = re.compile(r"__\d+_\d+\.distcp|\.metadata")  # torch.distributed.checkpoint's
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
HUB_INDEX = "model.safetensors.index.json"  # of weights in several files
MOST_OPEN_FILES = 512
LINKS = ("latest", "best")
STEP_NAME = re.compile(r"step_\d{8,}")
LONGEST_LINK = 4096
SECONDS_BEFORE_RETRIES = (1, 4)
# Any other number speaks of the disk, not of the file. A broken offset gives EINVAL.
ERRORS_OF_THE_FILE = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)


class Damaged(UsageError):
    """A checkpoint's file is missing, or is not as it was written."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def damaged(file: Path, cause: object) -> Damaged:
    message = f"{file} is missing, damaged or only half copied ({cause})."
    return Damaged(f"{message} Restore it, or name another checkpoint.", f"{file.name}: {cause}")


def step_folder(directory: Path, step: int) -> Path:
    return directory / f"step_{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def list_checkpoints(directory: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in directory.glob("step_*") if STEP_NAME.fullmatch(path.name)]
    return sorted(found, key=step_of)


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
        is_too_new = meta["format_version"] > PARTIAL_FORMAT_VERSION
        if not is_too_new:
            int(meta["step"])
            _check_names_of_shards(meta)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(file, repr(error)) from error
    if is_too_new:
        raise UsageError(
            f"{folder} has checkpoint format {meta['format_version']}, but this code reads up to "
            f"{PARTIAL_FORMAT_VERSION}. Use the newer code that wrote it."
        )
    return meta


def _check_names_of_shards(meta: dict[str, Any]) -> None:
    if "shards" in meta:
        for name in [SHARD_INDEX, *meta["shards"].keys()]:
            if name not in meta["shards"] or not SHARD_NAME.fullmatch(name):
                raise ValueError(f"the list of shards is wrong about {name}")


def own_files(folder: Path) -> list[str]:
    """The names of those that the save has written."""
    with contextlib.suppress(UsageError):
        if shards := read_meta(folder).get("shards"):
            return ["meta.json", "trainer.pt", *shards]
    return list(FILES)


def sha256_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def check_checksums(file: Path, read_from: Path | None = None) -> None:
    """torch.save writes checksums, but torch.load does not test them."""

    def find_broken_member() -> str | None:
        with zipfile.ZipFile(read_from or file) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can omit them
            return archive.testzip() if has_checksums else None

    if _read_patiently(file, find_broken_member):
        raise damaged(file, "wrong checksum")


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
        OpenCheckpoint(folder).check()
    except Damaged as damage:
        return damage.cause
    return None


class OpenCheckpoint:
    """Holds a checkpoint's files open, so that a live run cannot prune them from under a reader."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptors: dict[str, int] = {}
        self.files = [name for name in own_files(folder) if name != "meta.json"]
        for name in self.files[:MOST_OPEN_FILES]:
            with contextlib.suppress(OSError):  # `path` says what is wrong, if the file is needed
                self._descriptors[name] = os.open(folder / name, os.O_RDONLY)
        self.meta = read_meta(folder)
        self.shards: dict[str, str] = self.meta.get("shards", {})
        """The SHA-256 of each of their files. Empty if the checkpoint is whole."""

    def path(self, name: str, check: bool = True) -> Path:
        """Where to read one of the `files`, after a test of its checksums."""
        file = self.folder / name
        descriptor = self._descriptors.get(name)
        path = file if descriptor is None else Path(f"/dev/fd/{descriptor}")
        if check and name in self.shards:
            if (
                _read_patiently(file, lambda: sha256_of(self.path(name, False)))
                != self.shards[name]
            ):
                raise damaged(file, "wrong checksum")
        elif check:
            check_checksums(file, path)
        if descriptor is not None:
            os.lseek(descriptor, 0, os.SEEK_SET)  # on macOS, all its readers share one position
        return path

    def check(self, names: Iterable[str] | None = None) -> None:
        """Test the checksums of these files, or of all."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.path, self.files if names is None else names))

    def __del__(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)
