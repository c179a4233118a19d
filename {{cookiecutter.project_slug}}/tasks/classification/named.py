"""The classic data sets by name, through torchvision: from a local copy, or else downloaded."""

import gzip
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from tasks.classification.images import Data, Split
from utils.errors import UsageError
from utils.reading.caching import publish
from utils.storage.shared_disks import private_folder, take_turns

log = logging.getLogger(__name__)

DATASETS: dict[str, Any] = {
    "fashion_mnist": datasets.FashionMNIST,
    "mnist": datasets.MNIST,
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
}
SYSTEM_COPIES = {"fashion_mnist": Path("/usr/share/datasets/fashion-mnist")}  # Debian's package


def read_named(name: str, data_dir: Path) -> Data:
    """The class names, and the official training and test splits."""
    if found := _find(name, data_dir):  # without a lock, so that read-only copies work
        return found
    log.info("Preparing %s in %s", name, data_dir)
    home = data_dir / f".{name}"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with take_turns(home / "lock", work=home):
            return _find(name, data_dir) or _fetch(name, data_dir, home)
    except (OSError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"{name} is not in {data_dir} and could not be fetched ({' '.join(str(error).split())})"
            ". Point --task.data_dir at torchvision's copy, or run once while online."
        ) from error


def _find(name: str, data_dir: Path) -> Data | None:
    try:
        return _read(name, data_dir, download=False)
    except Exception:  # missing, or half there
        return None


def _fetch(name: str, data_dir: Path, home: Path) -> Data:
    with private_folder(home) as private:
        _bring_local_archives(name, data_dir, private)
        found = _read(name, private, download=True)
        publish(private, data_dir)
    return found


def _read(name: str, data_dir: Path, download: bool) -> Data:
    splits = {}
    for split in ("train", "test"):
        dataset = DATASETS[name](data_dir, train=split == "train", download=download)
        splits[split] = Split(np.asarray(dataset.data), np.asarray(dataset.targets))
    return list(dataset.classes), splits


def _bring_local_archives(name: str, data_dir: Path, private: Path) -> None:
    """MNIST's are unpacked, as torchvision would download again any that was compressed anew."""
    cifar = getattr(DATASETS[name], "filename", None)
    if cifar and (data_dir / cifar).is_file():
        shutil.copyfile(data_dir / cifar, private / cifar)
    raw = Path(DATASETS[name].__name__, "raw")
    for folder in (SYSTEM_COPIES.get(name, data_dir / raw), data_dir / raw):
        for archive in folder.glob("*-ubyte.gz"):
            (private / raw).mkdir(parents=True, exist_ok=True)
            (private / raw / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
