"""Look at a few images as the model gets them."""

import re

import numpy as np

from tasks.classification.images import ImageDataset, Split
from tasks.classification.settings import Settings
from utils.errors import UnreadableSample, UsageError

IMAGES_LOOKED_AT = 64
MANY = 0.25
OPPOSITES = {"left": "right", "east": "west", "(counter|anti).?(?=clockwise)": "", "ccw": "cw"}


def check_samples(dataset: ImageDataset, settings: Settings) -> None:
    """`dataset` has no augmentation."""
    split = dataset.split
    indices = split.spread(IMAGES_LOOKED_AT)
    faults: dict[str, list[str]] = {"blank": [], "unreadable": []}
    for index in indices:
        try:
            image = dataset[index][0]
        except UnreadableSample as error:
            faults["unreadable"].append(str(error))
        else:
            if image.max() - image.min() <= 2:
                faults["blank"].append(split.describe(index))
    for fault, found in faults.items():
        if len(found) > max(2, MANY * len(indices)) and fault not in settings.as_is:
            hint = " If they have more than 8 bits, check --task.pixel_range." * (fault == "blank")
            raise UsageError(
                f"{len(found)} of {len(indices)} images that were tried are {fault}, such as "
                f"{found[0]}.{hint}\n{_as_it_is(settings, fault)}"
            )


def check_classes(splits: dict[str, Split], classes: list[str], settings: Settings) -> None:
    if settings.hflip is None and (pair := _find_mirrored(classes)):
        raise UsageError(
            f"the classes {pair[0]!r} and {pair[1]!r} may be each other's mirror images, and "
            "training flips half of the images.\n  To train without flips: --task.hflip 0\n"
            "  To train on it as it is: --task.hflip 0.5"
        )
    for name in () if "unreadable" in settings.as_is else ("train", "val"):
        split, strata = splits[name], splits[name].strata()
        order = np.argsort(strata, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
            if not any(_is_readable(split, index) for index in members):
                label = split.labels[members[0]]
                label = classes[label.argmax() if label.ndim else label]
                raise UsageError(
                    f"none of the {len(members)} {name} images of the class {label!r} can be read, "
                    f"such as {split.describe(members[0])}.\n{_as_it_is(settings, 'unreadable')}"
                )


def _is_readable(split: Split, index: int) -> bool:
    try:
        return split.read(index, least_side=32).size > 0
    except UnreadableSample:
        return False


def _find_mirrored(classes: list[str]) -> tuple[str, str] | None:
    plain = {name.lower(): name for name in classes}
    for name in plain:
        for word, opposite in OPPOSITES.items():
            mirrored = re.sub(word, opposite, name)
            if mirrored != name and mirrored in plain:
                return plain[name], plain[mirrored]
    return None


def _as_it_is(settings: Settings, name: str) -> str:
    return f"  To train on it as it is: --task.as_is {','.join([*settings.as_is, name])}"
