"""Find training images that are copies of held-out ones: identical, encoded anew, or mirrored."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from tasks.classification.images import Split
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.files import short_hash, write_atomically
from utils.reading.caching import build_once
from utils.reading.leaks import KEEP_OVERLAP, are_many, check_copies
from utils.reading.scanning import scan

log = logging.getLogger(__name__)

IMAGES_COMPARED = 2000  # of each split, beside those whose files are identical
SIDE = 16
# A copy's thumbnail differs by less than these shares: of the image's own contrast, and of the
# distance to its eighth nearest image, which is small where all images look alike.
OF_THE_CONTRAST, OF_THE_NEIGHBOURS, NEIGHBOUR = 0.2, 0.2, 8
BRIGHTNESS_CHANGE = 2
AT_ONCE = 256


class Copies(NamedTuple):
    pairs: list[list[int]]
    """A held-out image, and a training image."""
    estimate: int
    """Of the held-out images that have a copy, also among those that were not compared."""


def mark_copies(splits: dict[str, Split], settings: Settings) -> np.ndarray:
    """A mask of the training images to leave out. A new run stops if they are many."""
    train, drops_all = splits["train"], settings.overlap == "drop"
    is_copy = np.zeros(len(train), bool)
    for name, copies in find_copies(splits, settings, everywhere=drops_all).items():
        held, count = splits[name], len({index for index, _ in copies.pairs})
        is_copy[[index for _, index in copies.pairs]] = True
        keeps_classes = set(train.strata()[~is_copy]) == set(train.strata())
        may_drop = settings.reading_rules > 1 and keeps_classes and copies.estimate < len(train)
        is_many = are_many(copies.estimate, len(held)) and count >= min(3, len(held))
        finding = describe_copies(splits, name, copies)
        if settings.is_new_run:
            check_copies(finding, is_many, may_drop, settings.overlap)
        log.info("%s. Training leaves those copies out.", finding)
    return is_copy


def check_val_and_test(splits: dict[str, Split], settings: Settings) -> None:
    val, test = splits["val"], splits.get("test")
    if test and test is not val and not settings.val_data and settings.reading_rules > 1:
        assert val.ids is not None and test.ids is not None
        shared = len(np.intersect1d(val.ids, test.ids))
        if are_many(shared, len(test)):
            raise UsageError(
                f"{shared:,} of the {len(test):,} test images are in val too, and so would pick "
                f"the best checkpoint. Take them out of either. {KEEP_OVERLAP}"
            )


def describe_copies(splits: dict[str, Split], name: str, copies: Copies) -> str:
    (index, twin), held = copies.pairs[0], splits[name]
    about = "about " * (copies.estimate > len({index for index, _ in copies.pairs}))
    return (
        f"{about}{copies.estimate:,} of the {len(held):,} {name} images have a copy in training, "
        f"such as {held.describe(index)} in {splits['train'].describe(twin)}"
    )


def find_copies(
    splits: dict[str, Split], settings: Settings, everywhere: bool
) -> dict[str, Copies]:
    """For each held-out split that has some. The search is made once for the same images."""
    train = splits["train"]
    held_out = {name: split for name, split in splits.items() if name != "train"}
    most = max(map(len, splits.values()))
    most = most if everywhere else min(most, IMAGES_COMPARED)

    def search(folder: Path) -> str:
        chosen, sampled = _choose(train, list(held_out.values()), most)
        thumbnails, found = _read_thumbnails(train, chosen, "train"), {}
        for name, held in held_out.items():
            own, own_sampled = _choose(held, [train], most)
            kept = []
            for row, column, is_mirrored in _match(_read_thumbnails(held, own, name), thumbnails):
                index, twin = int(own[row]), int(chosen[column])
                # The mirror image of `left` is no copy, but a `right`.
                if not is_mirrored or np.array_equal(held.labels[index], train.labels[twin]):
                    kept.append([index, twin])
            if kept:
                found[name] = (kept, _estimate(kept, held, train, sampled * own_sampled))
        write_atomically(folder / "copies.json", json.dumps(found))
        return short_hash(found)

    key = short_hash([most, train.pixel_range, {n: s.fingerprint() for n, s in splits.items()}])
    home = Path(settings.data_dir).expanduser().absolute() / "copies" / key
    found = json.loads((build_once(home, key, search) / "copies.json").read_text())
    return {name: Copies(*copies) for name, copies in found.items()}


def _choose(split: Split, others: list[Split], most: int) -> tuple[np.ndarray, float]:
    """A random sample, and all whose files the others have too. Also the sample's share."""
    is_chosen = np.random.RandomState(0).permutation(len(split)) < most
    for other in others:
        if split.ids is not None and other.ids is not None:
            is_chosen |= np.isin(split.ids, other.ids)
    return np.flatnonzero(is_chosen), min(1, most / len(split))


def _estimate(pairs: list[list[int]], held: Split, train: Split, share_compared: float) -> int:
    with_copy, identical = {first for first, _ in pairs}, set()
    if held.ids is not None and train.ids is not None:
        identical = {first for first, second in pairs if held.ids[first] == train.ids[second]}
    return min(len(held), round(len(identical) + len(with_copy - identical) / share_compared))


def _read_thumbnails(split: Split, indices: np.ndarray, name: str) -> torch.Tensor:
    """An unreadable image is black."""
    read = partial(_thumbnail, split.select(indices))
    found = scan(read, len(indices), f"Looking for copies in {name}")
    black = np.zeros((SIDE, SIDE), np.uint8)
    return torch.from_numpy(np.stack([black if isinstance(t, Exception) else t for t in found]))


def _thumbnail(split: Split, index: int) -> np.ndarray:
    pixels = split.decode(index, least_side=8 * SIDE)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def _match(held: torch.Tensor, train: torch.Tensor) -> list[tuple[int, int, bool]]:
    """Each pair, and whether it is mirrored. Only those of about one brightness are compared."""
    levels, order = (train.sum((1, 2)) / SIDE**2).sort(stable=True)
    own_levels, own_order = (held.sum((1, 2)) / SIDE**2).sort(stable=True)
    pairs = []
    for places, block in zip(own_order.split(AT_ONCE), own_levels.split(AT_ONCE), strict=True):
        bounds = torch.stack([block[0] - BRIGHTNESS_CHANGE, block[-1] + BRIGHTNESS_CHANGE])
        start, end = torch.searchsorted(levels, bounds).tolist()
        near = order[max(0, start - AT_ONCE) : end + AT_ONCE]
        # Sums of whole numbers are exact in 64 bits, so any machine finds the same pairs.
        own, others = held[places].double(), train[near].double().flatten(1)
        plain = torch.cdist(own.flatten(1), others)
        distances = torch.minimum(plain, torch.cdist(own.flip(2).flatten(1), others))
        contrast = own.flatten(1).std(1) * SIDE
        neighbour = distances.kthvalue(min(NEIGHBOUR, len(near)), 1).values
        limit = torch.minimum(OF_THE_CONTRAST * contrast, OF_THE_NEIGHBOURS * neighbour)[:, None]
        for row, column in ((distances <= limit) & (contrast[:, None] > 0)).nonzero().tolist():
            is_mirrored = bool(plain[row, column] > limit[row])
            pairs.append((int(places[row]), int(near[column]), is_mirrored))
    return sorted(pairs)
