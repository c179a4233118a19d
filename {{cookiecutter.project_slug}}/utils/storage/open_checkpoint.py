"""Read a checkpoint of a run that may be live. Imports no torch."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .checkpoint_files import check_checksums, own_files, read_meta

HUB_FILES = ("model.safetensors", "pytorch_model.bin")
HUB_INDEX = "model.safetensors.index.json"  # of weights in several files
MOST_OPEN_FILES = 512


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
        if check:
            check_checksums(self.folder / name, self.path(name, check=False), self.shards.get(name))
        if (descriptor := self._descriptors.get(name)) is None:
            return self.folder / name
        os.lseek(descriptor, 0, os.SEEK_SET)  # on macOS, all its readers share one position
        return Path(f"/dev/fd/{descriptor}")

    def check(self, names: Iterable[str] | None = None) -> None:
        """Test the checksums of these files, or of all."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.path, self.files if names is None else names))

    def __del__(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)
