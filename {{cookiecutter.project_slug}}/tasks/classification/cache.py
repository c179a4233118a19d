"""What is worked out once for all of a split's images: their ids, and their pixels if asked."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from tasks.classification.images import Split
from tasks.classification.settings import Settings
from utils.distributed import run_on_rank
from utils.errors import UnreadableSample
from utils.files import short_hash, synced_file, write_atomically
from utils.reading.caching import MappedArray, build_once, stamp_files
from utils.reading.leaks import identify
from utils.reading.scanning import scan

CACHE_VERSION = 1  # raise it when you change how images are decoded


def with_ids(split: Split, settings: Settings) -> Split:
    """Call it on one rank."""
    if settings.reading_rules == 1:
        return split
    if split.root is None:
        return replace(split, ids=identify(map(split.excerpt, range(len(split)))))

    def write(folder: Path) -> str:
        found = list(scan(partial(_identify, split), len(split), "Identifying", unit="images"))
        if errors := [each for each in found if isinstance(each, Exception)]:
            raise errors[0]
        write_atomically(folder / "ids", ids := np.array(found, "<u8").tobytes())
        return hashlib.sha256(ids).hexdigest()[:12]

    key = short_hash([split.root, hashlib.sha256(split.images.tobytes()).hexdigest()])
    folder = build_once(settings.cache_dir / "ids" / key, stamp_files(split.files()), write)
    return replace(split, ids=np.fromfile(folder / "ids", "<u8"))


def _identify(split: Split, index: int) -> int:
    return int(identify([split.excerpt(index)])[0])


def with_cache(split: Split, name: str, settings: Settings, source: Path) -> Split:
    """The same split, reading from the cache. Only one rank asks the disk what has changed."""
    side = settings.cache_side
    if not side:
        return split
    stamp = run_on_rank(0, lambda: stamp_files(split.files()))
    stamp += hashlib.sha256(split.images.tobytes()).hexdigest() if split.images.ndim > 1 else ""
    key = short_hash([CACHE_VERSION, source, *(split.pixel_range or [])])
    home = settings.cache_dir / "images" / f"{name}-{side}-{key}"
    folder = build_once(home, stamp, partial(_write, split, name, side))
    slots = np.fromfile(folder / "slots", np.int64).reshape(-1, 4)
    return replace(split, cache=MappedArray(folder / "pixels", np.uint8), slots=slots)


def _write(split: Split, name: str, side: int, folder: Path) -> str:
    digest, slots = hashlib.sha256(), np.zeros((len(split), 4), np.int64)
    with synced_file(folder / "pixels") as file:
        shrunk = scan(partial(_shrink, split, side), len(split), f"Caching {name}")
        for index, pixels in enumerate(shrunk):
            if isinstance(pixels, UnreadableSample):
                continue  # its slot stays empty, so the loader goes to the file and names it
            if isinstance(pixels, Exception):
                raise pixels
            slots[index] = (file.tell(), *pixels.shape)
            file.write(pixels.data)
            digest.update(pixels.data)
    with synced_file(folder / "slots") as file:
        file.write(slots.data)
    digest.update(slots.data)
    return digest.hexdigest()[:12]


def _shrink(split: Split, side: int, index: int) -> np.ndarray:
    pixels = split.read(index, least_side=2 * side)
    height, width, channels = pixels.shape
    if (short := min(height, width)) <= side:
        return pixels
    image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    size = (width * side // short, height * side // short)
    return np.atleast_3d(np.array(image.resize(size, Image.Resampling.BICUBIC)))
