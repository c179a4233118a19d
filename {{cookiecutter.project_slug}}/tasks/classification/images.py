"""Labelled images, as files or in memory, and the data set that serves them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from utils.errors import UsageError
from utils.seeding import derive_seed


@dataclass(frozen=True)
class Split:
    """Arrays rather than lists, because every loader worker ends up with its own copy of a list."""

    images: np.ndarray
    """Paths below `root`, as bytes; or, without a root, the pixels."""
    labels: np.ndarray
    root: Path | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def open(self, index: int) -> Image.Image:
        if self.root is None:
            return Image.fromarray(self.images[index])
        return read_image(self._path(index))

    def spread(self, most: int) -> list[int]:
        """Up to `most` indices, evenly spaced."""
        return np.linspace(0, len(self) - 1, min(most, len(self)), dtype=int).tolist()

    def fingerprint(self) -> str:
        """All labels and relative paths and the content of a few images, but not the location."""
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        if self.root is None:
            digest.update(self.images[self.spread(32)].tobytes())
        else:
            digest.update(self.images.tobytes())
            for index in self.spread(32):
                with self._path(index).open("rb") as file:
                    digest.update(file.read(1 << 16))
        return f"{len(self)} images, {digest.hexdigest()[:12]}"

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """The rest, and `fraction` of each class. A class of two or more is in both."""
        held = np.zeros(len(self), dtype=bool)
        # Unlike default_rng, RandomState promises the same numbers in every NumPy version.
        generator = np.random.RandomState(derive_seed(seed, "split") >> 31)
        for label in np.unique(self.labels):
            members = generator.permutation(np.flatnonzero(self.labels == label))
            held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
        if not held.any():
            raise UsageError("no class has two images, so none can be held out for validation.")
        return (
            replace(self, images=self.images[~held], labels=self.labels[~held]),
            replace(self, images=self.images[held], labels=self.labels[held]),
        )

    def _path(self, index: int) -> Path:
        return Path(self.root or "", self.images[index].decode(errors="surrogateescape"))


def read_image(path: Path) -> Image.Image:
    """The image the right way up, as 8-bit grey (mode L) or colour (mode RGB)."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {error}. Mend or remove it.") from error
    if image.mode.startswith("I;16"):  # `convert` would clip nearly all of it to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":  # a palette with transparency warns unless it goes through RGBA
        image = image.convert("RGBA")
    mode = "L" if image.mode in ("1", "L", "LA", "I", "F") else "RGB"
    return image if image.mode == mode else image.convert(mode)


@dataclass
class ImageDataset(Dataset[tuple[Tensor, int]]):
    split: Split
    channels: int
    transform: Callable[[Image.Image], Tensor]

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, mode = self.split.open(index), "L" if self.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        return self.transform(image), int(self.split.labels[index])
