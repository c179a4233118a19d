"""Labelled images, as files or in memory, and the data set that serves them."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torchvision.transforms.v2.functional import rgb_to_grayscale

from tasks.classification.decoding import read_image
from utils.errors import UsageError
from utils.reading.caching import MappedArray
from utils.reading.listing import normal_name

EXCERPT_BYTES = 4096


@dataclass(frozen=True)
class Split:
    """Arrays rather than lists, because every loader worker ends up with its own copy of a list."""

    images: np.ndarray
    """Paths below `root`, as bytes; or, without a root, the pixels."""
    labels: np.ndarray
    """For each image its class's number or, if multi-label, a row of 0 and 1."""
    root: Path | None = None
    groups: np.ndarray | None = None
    """A number for each image. Those with the same one stay in one split."""
    ids: np.ndarray | None = None
    """For each image, a hash of its file."""
    pixel_range: list[float] | None = None
    cache: MappedArray | None = None
    slots: np.ndarray | None = None
    """For each image, its offset in the cache and its shape."""
    fingerprint_before_folds: str | None = None
    is_held_out: bool = False
    """Whether it was cut out of the training split."""

    @classmethod
    def of_files(cls, paths: list[str], root: Path) -> Self:
        """Without labels."""
        return cls(np.array(list(map(os.fsencode, paths))), np.zeros(len(paths), int), root)

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        return Path(self.root or "", os.fsdecode(self.images[index]))

    def describe(self, index: int) -> str:
        return str(self.path(index)) if self.root else f"number {index}"

    def read(self, index: int, least_side: int | None = None) -> np.ndarray:
        """As `read_image` gives it. The caller may change it."""
        if self.cache is not None and self.slots is not None and self.slots[index, 1]:
            start, *shape = self.slots[index].tolist()
            return self.cache.values[start : start + math.prod(shape)].reshape(shape).copy()
        return self.decode(index, least_side)

    def decode(self, index: int, least_side: int | None) -> np.ndarray:
        """As `read`, but never from the cache."""
        if self.root is None:
            return np.atleast_3d(self.images[index].copy())
        return read_image(self.path(index), least_side, self.content(index), self.pixel_range)

    def content(self, index: int) -> bytes | None:
        """None if the image is a file of its own."""
        return None

    def excerpt(self, index: int) -> bytes:
        """Enough of its file to tell it from others."""
        return read_excerpt(self.path(index)) if self.root else self.images[index].tobytes()

    def names(self) -> Iterator[str]:
        """Each image's path below the root."""
        return map(os.fsdecode, self.images)

    def places(self) -> Iterator[str]:
        """The same for one image, whichever table or folder has led to it."""
        root = os.path.realpath(self.root or "")
        return (os.path.normpath(f"{root}/{name}") for name in self.names())

    def files(self) -> Iterator[Path]:
        return map(self.path, range(len(self)))

    def strata(self) -> np.ndarray:
        """What a split or a sampler balances: each image's class, or else its rarest tag."""
        if self.labels.ndim == 1:
            return self.labels
        rarest_first = np.argsort(self.labels.sum(0), kind="stable")
        strata = np.where(self.labels.any(1), self.labels[:, rarest_first].argmax(1), -1)
        return np.unique(strata, return_inverse=True)[1]

    def count_by_class(self, classes: int) -> np.ndarray:
        if self.labels.ndim == 2:
            return self.labels.sum(0, dtype=int)
        return np.bincount(self.labels, minlength=classes)

    def select(self, chosen: np.ndarray) -> Self:
        arrays = {name: a for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **{name: array[chosen] for name, array in arrays.items()})  # type: ignore[arg-type]

    def spread(self, most: int) -> list[int]:
        """Up to `most` indices, evenly spaced."""
        return np.linspace(0, len(self) - 1, min(most, len(self)), dtype=int).tolist()

    def labels_and_ids(self) -> bytes:
        labels = self.labels.astype("<i8") if self.labels.ndim == 1 else self.labels
        return labels.tobytes() + (b"" if self.ids is None else self.ids.tobytes())

    def fingerprint(self) -> str:
        """All labels, relative paths and ids, or for want of ids the start of a few images."""
        digest = hashlib.sha256(self.labels_and_ids())
        if self.root is None:
            digest.update(self.images[self.spread(32)].tobytes())
            return f"{len(self)} images, {digest.hexdigest()[:12]}"
        names = self.images
        if names.view(np.uint8).max() > 127:  # a copy from another system may spell them otherwise
            names = np.array([os.fsencode(normal_name(name)) for name in self.names()])
        digest.update(names.data)
        for index in self.spread(32) if self.ids is None else []:
            try:
                with self.path(index).open("rb") as file:
                    digest.update(file.read(1 << 16))
            except OSError as error:
                raise UsageError(f"cannot read {self.path(index)}: {error.strerror}.") from error
        return f"{len(self)} images, {digest.hexdigest()[:12]}"


Data = tuple[list[str], dict[str, Split]]
"""The class names, and the splits."""


def read_excerpt(file: Path, start: int = 0, size: int | None = None) -> bytes:
    """The size, and the bytes at the start, the middle and the end. A small file is all there."""
    try:
        with open(file, "rb", buffering=0) as opened:
            size = os.fstat(opened.fileno()).st_size if size is None else size
            length = min(size, EXCERPT_BYTES)
            offsets = np.linspace(start, start + size - length, 3, dtype=int).tolist()
            return b"%d" % size + b"".join(os.pread(opened.fileno(), length, at) for at in offsets)
    except FileNotFoundError:  # the loader names it, and --check beside all other problems
        return b""
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error


@dataclass
class ImageDataset(Dataset[tuple[Tensor, Any]]):
    split: Split
    channels: int
    transform: Callable[[Tensor], Tensor]
    least_side: int
    """The short side below which `transform` would lose detail."""

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        # Channels stay last in memory, which is what torch's vectorised resize wants.
        image = torch.from_numpy(self.split.read(index, self.least_side)).permute(2, 0, 1)
        if len(image) != self.channels:
            image = rgb_to_grayscale(image) if self.channels == 1 else image.repeat(3, 1, 1)
        image = self.transform(image)
        if image.dtype != torch.uint8:  # floats from 0 to 1 would train as black, unnoticed
            raise UsageError(
                f"the steps in transforms.py must give uint8 images, not {image.dtype}, as they "
                "are normalised on the device. End with v2.ToDtype(torch.uint8, scale=True)."
            )
        label = self.split.labels[index]
        return image, torch.tensor(label, dtype=torch.float32) if label.ndim else int(label)


def stack_images(samples: list[tuple[Tensor, Any]]) -> tuple[Tensor, Tensor]:
    """With channels still last in memory: reordering them would take as long as a resize."""
    images, labels = default_collate([(image.permute(1, 2, 0), label) for image, label in samples])
    return images.permute(0, 3, 1, 2), labels
