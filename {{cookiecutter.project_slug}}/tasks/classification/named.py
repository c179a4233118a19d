"""The classic data sets by name, through torchvision: from a local copy, or else downloaded."""

import gzip
import logging
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torchvision import datasets

from tasks.classification.images import Split
from utils.errors import UsageError

log = logging.getLogger(__name__)

DATASETS: dict[str, Any] = {
    "fashion_mnist": datasets.FashionMNIST,
    "mnist": datasets.MNIST,
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
}
SYSTEM_COPIES = {"fashion_mnist": Path("/usr/share/datasets/fashion-mnist")}  # Debian's package


def read_named(name: str, data_dir: Path) -> tuple[list[str], dict[str, Split]]:
    """The class names, and the official training and test splits."""
    try:
        return _read(name, data_dir, download=False)  # takes no lock, so read-only copies work
    except Exception:  # missing, or half written by another process
        log.info("Preparing %s in %s", name, data_dir)
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(data_dir / f".{name}.lock"):
            _unpack_local_archives(name, data_dir)
            return _read(name, data_dir, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"{name} is not in {data_dir} and could not be fetched ({' '.join(str(error).split())})"
            ". Point --task.data_dir at torchvision's copy, or run once while online."
        ) from error


def _read(name: str, data_dir: Path, download: bool) -> tuple[list[str], dict[str, Split]]:
    splits = {}
    for split in ("train", "test"):
        dataset = DATASETS[name](data_dir, train=split == "train", download=download)
        splits[split] = Split(np.asarray(dataset.data), np.asarray(dataset.targets))
    return list(dataset.classes), splits


def _unpack_local_archives(name: str, data_dir: Path) -> None:
    """torchvision would download again any MNIST archive that was compressed anew."""
    raw = data_dir / DATASETS[name].__name__ / "raw"
    for archive in [*raw.glob("*-ubyte.gz"), *SYSTEM_COPIES.get(name, raw).glob("*-ubyte.gz")]:
        if not (raw / archive.stem).exists():
            raw.mkdir(parents=True, exist_ok=True)
            (raw / ".unpacking").write_bytes(gzip.decompress(archive.read_bytes()))
            (raw / ".unpacking").replace(raw / archive.stem)
