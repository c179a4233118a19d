"""Find segmentation masks that would count as images."""

import contextlib
import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from tasks.classification.data_checks.doubt import Doubt
from tasks.classification.data_checks.neighbours import other_readings
from tasks.classification.decoding import is_image_name
from tasks.classification.folders import subfolders
from tasks.classification.images import Split
from tasks.classification.reading.listings import Listing
from tasks.classification.settings import Settings
from utils.errors import UsageError

NAMES_SURVEYED = 2000
IMAGES_COMPARED = 6
WORD = re.compile(r"[^a-z/]?[a-z]+/?")  # with what sets it off, as in _mask, masks/ and .png
NAME_OF_MASKS = re.compile("mask|seg|label|annot|trimap|truth|gt")


def doubt_masks(train: Listing, settings: Settings) -> Iterator[Doubt]:
    """Masks share a word, are flat where the others are not, and each has a partner."""
    split = train.split
    if split.images.ndim > 1:  # pixels or shards, which have no names
        return
    yield from _doubt_masks_as_images(train)
    step = len(split) // NAMES_SURVEYED | 1  # odd, as a mask may follow each image
    few = list(split.select(np.arange(0, len(split), step)).names())
    counts = Counter(word for name in few for word in set(WORD.findall(name.lower())))
    of_classes = {
        word.strip("_-. /") for label in train.labels for word in WORD.findall(label.lower())
    }
    words = [
        word
        for word, count in sorted(counts.items())
        if 0.1 <= count / len(few) <= 0.8
        and (word.strip("_-. /") not in of_classes or NAME_OF_MASKS.search(word))
    ]
    for word in sorted(words, key=lambda word: not NAME_OF_MASKS.search(word)):
        try:
            example = next(step * place for place, name in enumerate(few) if word in name.lower())
            count = _count_masks(split, word) if _is_flat(split.read(example)) else 0
        except UsageError:  # the loader names an unreadable image
            continue
        if count:
            pattern = "|".join(filter(None, [settings.exclude, re.escape(word)]))
            yield Doubt(
                f"{train.source}: {count:,} of the {len(split):,} images look like masks of "
                f"others, such as {split.path(example)}.",
                [{"exclude": pattern}, *other_readings(Path(settings.data or ""), folders=False)],
                "masks",
            )
            return


def _doubt_masks_as_images(train: Listing) -> Iterator[Doubt]:
    """A table's bare ids may lead to the masks, if those lie nearer to it than the images."""
    split = train.split
    if train.lines is None or split.root is None:
        return
    few = split.select(np.arange(0, len(split), max(1, len(split) // IMAGES_COMPARED)))
    with contextlib.suppress(UsageError):
        if not all(_is_flat(few.read(place)) for place in range(len(few))):
            return
        for folder in [*subfolders(split.root), *subfolders(split.root.parent)]:
            twins = _with_same_names(few, folder)
            if twins and not any(_is_flat(twins.read(place)) for place in range(len(twins))):
                finding = f"{train.source}: its rows lead to what look like masks: {few.path(0)}."
                yield Doubt(finding, [{"image_dir": str(folder)}], "masks")
                return


def _with_same_names(split: Split, folder: Path) -> Split | None:
    names = []
    for name in split.names():
        found = folder.glob(f"{glob.escape(Path(name).stem)}.*")
        twin = next((file for file in found if is_image_name(file.name)), None)
        if twin is None:
            return None
        names.append(os.fsencode(twin.name))
    return replace(split, images=np.array(names), root=folder)


def _count_masks(split: Split, word: str) -> int:
    names = [name.lower() for name in split.names()]
    marked = [place for place, name in enumerate(names) if word in name]
    others = {
        _without_words(name, word): place for place, name in enumerate(names) if word not in name
    }
    few = marked[:: max(1, len(marked) // IMAGES_COMPARED)]
    pairs = 0
    for place in few:
        partner = others.get(_without_words(names[place], word))
        if partner is not None:
            mask, image = split.read(place), split.read(partner)
            pairs += _is_flat(mask) and not _is_flat(image)
    return len(marked) if pairs > len(few) / 2 else 0


def _without_words(name: str, word: str) -> str:
    """What a mask's name shares with its image's: the numbers, or else the rest of the name."""
    stem = name.rpartition("/")[2].rpartition(".")[0].replace(word, "")
    return " ".join(re.findall(r"\d+", stem)) or stem


def _is_flat(pixels: np.ndarray) -> bool:
    """A few colours cover nearly all of it, even with JPEG's noise at the edges."""
    step = max(1, min(pixels.shape[:2]) // 64)
    colours = pixels[::step, ::step].reshape(-1, pixels.shape[2])
    counts = np.sort(np.unique(colours, axis=0, return_counts=True)[1])
    return bool(counts[-8:].sum() >= max(32, 0.85 * len(colours)))
