"""Find segmentation masks that would count as images."""

import contextlib
import glob
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tasks.classification.data_checks.finding import Finding
from tasks.classification.data_checks.unused_files import other_data_paths
from tasks.classification.decoding import is_image_name, read_image
from tasks.classification.folders import subfolders
from tasks.classification.images import Split
from tasks.classification.reading.listings import Listing
from tasks.classification.settings import Settings
from utils.errors import UsageError

NAMES_SURVEYED = 2000
IMAGES_COMPARED = 6
WORD = re.compile(r"[^a-z/]?[a-z]+/?")  # with what sets it off, as in _mask, masks/ and .png
NAME_OF_MASKS = re.compile("mask|seg|label|annot|trimap|truth|gt")


def check_masks(train: Listing, settings: Settings) -> Iterator[Finding]:
    """Masks share a word, are flat where the others are not, and each has a partner."""
    split = train.split
    if split.images.ndim > 1:  # pixels or shards, which have no names
        return
    yield from _check_masks_as_images(train)
    step = len(split) // NAMES_SURVEYED | 1  # odd, as a mask may follow each image
    few = list(split.select(np.arange(0, len(split), step)).names())
    counts = Counter(word for name in few for word in set(WORD.findall(name.lower())))
    of_classes = set(re.findall("[a-z]+", " ".join(train.labels).lower()))
    for word in sorted(counts, key=lambda word: (not NAME_OF_MASKS.search(word), word)):
        is_a_class = word.strip("_-. /") in of_classes and not NAME_OF_MASKS.search(word)
        if is_a_class or not 0.1 <= counts[word] / len(few) <= 0.8:
            continue
        with contextlib.suppress(UsageError):  # the loader names an unreadable image
            if masks := _find_masks(split, word):
                message = (
                    f"{train.source}: {len(masks):,} of the {len(split):,} images look like masks "
                    f"of others, such as {split.path(masks[0])}."
                )
                pattern = "|".join(filter(None, [settings.exclude, re.escape(word)]))
                others = other_data_paths(Path(settings.data or ""), folders=False)
                yield Finding(message, [{"exclude": pattern}, *others], "masks")
                return


def _check_masks_as_images(train: Listing) -> Iterator[Finding]:
    """A table's bare ids may lead to the masks, if those lie nearer to it than the images."""
    split = train.split
    if train.lines is None or split.root is None:
        return
    few = split.select(np.array(split.spread(IMAGES_COMPARED)))
    patterns = [f"{glob.escape(Path(name).stem)}.*" for name in few.names()]
    with contextlib.suppress(UsageError):
        if not all(_is_flat(few.read(place)) for place in range(len(few))):
            return
        for folder in [*subfolders(split.root), *subfolders(split.root.parent)]:
            found = (filter(is_image_name, map(str, folder.glob(each))) for each in patterns)
            twins = (next(files, None) for files in found)
            if all(twin and not _is_flat(read_image(Path(twin))) for twin in twins):
                message = f"{train.source}: its rows lead to what look like masks: {few.path(0)}."
                yield Finding(message, [{"image_dir": str(folder)}], "masks")
                return


def _find_masks(split: Split, word: str) -> list[int]:
    """The images whose paths have this word, if those are masks."""
    first = next(place for place, name in enumerate(split.names()) if word in name.lower())
    if not _is_flat(split.read(first)):  # which spares a pass over all names
        return []
    names = [name.lower() for name in split.names()]
    marked = [place for place, name in enumerate(names) if word in name]
    others = {_without_words(name, word): n for n, name in enumerate(names) if word not in name}
    few, pairs = marked[:: max(1, len(marked) // IMAGES_COMPARED)], 0
    for place in few:
        partner = others.get(_without_words(names[place], word))
        if partner is not None:
            pairs += _is_flat(split.read(place)) and not _is_flat(split.read(partner))
    return marked if pairs > len(few) / 2 else []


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
