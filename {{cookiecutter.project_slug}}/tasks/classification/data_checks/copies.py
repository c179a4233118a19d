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
from utils.distributed import run_on_rank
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
    """Of the images of one held-out split."""

    in_training: list[int]
    estimate: int
    """The held-out images that have a copy, also among those that were not compared."""
    are_many: bool
    message: str


def looks_for_copies(settings: Settings) -> bool:
    is_asked = settings.is_new_run or settings.reading_rules > 1
    return is_asked and settings.overlap != "keep" and not settings.is_overfitting


def drop_copies(splits: dict[str, Split], settings: Settings) -> Split:
    """The training split without them. A new run stops if they are many."""
    if settings.is_new_run and not settings.val_data:
        _check_val_and_test(splits)
    train, drops_all = splits["train"], settings.overlap == "drop"
    is_kept = np.ones(len(train), bool)
    for copies in run_on_rank(0, lambda: find_copies(splits, settings, everywhere=drops_all)):
        is_kept[copies.in_training] = False
        keeps_classes = set(train.strata()[is_kept]) == set(train.strata())
        may_drop = settings.reading_rules > 1 and keeps_classes and copies.estimate < len(train)
        if settings.is_new_run:
            check_copies(copies.message, copies.are_many, may_drop, settings.overlap)
        log.info("%s. Training leaves those copies out.", copies.message)
    return train.select(is_kept)


def _check_val_and_test(splits: dict[str, Split]) -> None:
    val, test = splits["val"], splits.get("test")
    if test and test is not val and val.ids is not None and test.ids is not None:
        shared = len(np.intersect1d(val.ids, test.ids))
        if are_many(shared, len(test)):
            raise UsageError(
                f"{shared:,} of the {len(test):,} test images are in val too, and so would pick "
                f"the best checkpoint. Take them out of either. {KEEP_OVERLAP}"
            )


def find_copies(splits: dict[str, Split], settings: Settings, everywhere: bool) -> list[Copies]:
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
                found[name] = (kept, sampled * own_sampled)
        write_atomically(folder / "pairs.json", json.dumps(found))
        return short_hash(found)

    key = short_hash([{n: s.fingerprint() for n, s in splits.items()}, most, train.pixel_range])
    folder = build_once(settings.cache_dir / "copies" / key, key, search)
    found = json.loads((folder / "pairs.json").read_text())
    return [_sum_up(name, splits[name], train, *result) for name, result in found.items()]


def _choose(split: Split, others: list[Split], most: int) -> tuple[np.ndarray, float]:
    """A random sample, and all whose files the others have too. Also the sample's share."""
    is_chosen = np.random.RandomState(0).permutation(len(split)) < most
    for other in others:
        if split.ids is not None and other.ids is not None:
            is_chosen |= np.isin(split.ids, other.ids)
    return np.flatnonzero(is_chosen), min(1, most / len(split))


def _sum_up(name: str, held: Split, train: Split, pairs: list[list[int]], share: float) -> Copies:
    """Each pair is a held-out image and a training image. `share` of all pairs were compared."""
    with_copy, identical = {first for first, _ in pairs}, set()
    if held.ids is not None and train.ids is not None:
        identical = {first for first, second in pairs if held.ids[first] == train.ids[second]}
    estimate = min(len(held), round(len(identical) + len(with_copy - identical) / share))
    is_many = are_many(estimate, len(held)) and len(with_copy) >= min(3, len(held))
    about = "about " if estimate > len(with_copy) else ""
    message = (
        f"{about}{estimate:,} of the {len(held):,} {name} images have a copy in training, such as "
        f"{held.describe(pairs[0][0])} in {train.describe(pairs[0][1])}"
    )
    return Copies([twin for _, twin in pairs], estimate, is_many, message)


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
