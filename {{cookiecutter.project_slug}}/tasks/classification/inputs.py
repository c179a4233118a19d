"""Decide the input's size, crop and normalisation from the settings, the model and the data."""

import contextlib
import logging
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tasks.classification.decoding import read_deep_image
from tasks.classification.images import Split
from tasks.classification.models import Size, takes_size
from tasks.classification.settings import Settings
from utils.errors import UnreadableSample, UsageError

log = logging.getLogger(__name__)

IMAGES_SURVEYED = 128
HOT_PIXELS = 1e-4  # the share of an image that may be brighter than white
LARGEST_SIZE_FOR_PADDING = 64


@dataclass(frozen=True)
class Inputs:
    size: Size
    channels: int
    mean: list[float]
    std: list[float]
    crop: str
    """Of training."""
    crop_pct: float
    """The share of the short side that the evaluation crop keeps."""
    crop_mode: str
    interpolation: str

    @property
    def shape(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def for_timm(self) -> dict[str, Any]:
        """The arguments of its `create_transform`."""
        names = ("crop_pct", "interpolation", "crop_mode", "mean", "std")
        return {"input_size": (self.channels, *self.shape)} | {n: getattr(self, n) for n in names}


def resolve_inputs(settings: Settings, facts: dict[str, Any], train: Callable[[], Split]) -> Inputs:
    """Also writes the outcome into `settings`, so that the run keeps it and needs no data."""
    channels, _, own_size = facts["input_size"]
    size, mean, std = own_size, list(facts["mean"]), list(facts["std"])
    stated = settings.image_size and settings.channels and settings.mean and settings.std
    if not settings.pretrained and not stated:
        side, channels, mean, std = _survey(train())
        if not settings.image_size and side < own_size and not facts.get("fixed_input_size"):
            sizes = [side, *(size for size in (32, 64, 128) if side < size < own_size)]
            size = next((size for size in sizes if takes_size(settings, facts, size)), own_size)

    settings.channels = settings.channels or channels
    if settings.image_size and takes_size(settings, facts, _as_size(settings.image_size)) is False:
        raise UsageError(
            f"{settings.model} cannot take task.image_size {settings.image_size}. "
            f"Its own size is {own_size}."
        )
    settings.image_size = settings.image_size or size
    if settings.cache_side and settings.cache_side < np.min(settings.image_size):
        log.warning(
            "task.cache_side %d is below the input's size of %s, so images will be blurred.",
            *(settings.cache_side, settings.image_size),
        )
    for name, stated_values in [("mean", settings.mean), ("std", settings.std)]:
        if stated_values and len(stated_values) not in (1, settings.channels):
            raise UsageError(
                f"task.{name} has {len(stated_values)} values for {settings.channels} channel(s)."
            )
    settings.mean = _for_channels(settings.mean or mean, settings.channels)
    settings.std = _for_channels(settings.std or std, settings.channels)
    crop = settings.crop
    if crop == "auto":
        crop = "padded" if np.max(settings.image_size) <= LARGEST_SIZE_FOR_PADDING else "resized"
    return Inputs(
        *(_as_size(settings.image_size), settings.channels, settings.mean, settings.std, crop),
        crop_pct=settings.crop_pct or (facts["crop_pct"] if crop == "resized" else 1.0),
        crop_mode=settings.crop_mode or facts["crop_mode"],
        interpolation=settings.interpolation or facts["interpolation"],
    )


def find_pixel_range(split: Split) -> list[float] | None:
    """The values that images of more than 8 bits really use, such as 0 to 4095 of a scan.

    None if they use most of 0 to 65535, or as floats of 0 to 1, which is the usual scale.
    """
    lows, highs, top = [], [], 65535
    for index in split.spread(2 * IMAGES_SURVEYED):
        with contextlib.suppress(UnreadableSample):
            values = read_deep_image(split.path(index), split.content(index))
            if values is not None and (values := values[np.isfinite(values)]).size:
                lows.append(float(values.min()))
                highs.append(float(np.quantile(values, 1 - HOT_PIXELS, method="lower")))
                top = 1 if values.dtype.kind == "f" else 65535
    low, high = min(lows, default=0), max(highs, default=0)
    is_usual = low >= 0 and high <= top and high - low > top / 2
    return None if is_usual or low == high else [low, high]


def _as_size(stated: int | list[int]) -> Size:
    if isinstance(stated, int):
        return stated
    height, width = stated
    return height if height == width else (height, width)


def _survey(split: Split) -> tuple[int, int, list[float], list[float]]:
    """The usual short side, the channels, and each colour's mean and standard deviation."""
    sides, samples = [], []
    for index in split.spread(IMAGES_SURVEYED):
        try:
            image = split.read(index, least_side=640)
        except UnreadableSample as error:  # the loader names it when its turn comes
            reason = error
            continue
        sides.append(min(image.shape[:2]))
        stride = max(1, sides[-1] // 32)  # not a resize, which would smooth the spread away
        few = image[::stride, ::stride]
        samples.append(few.repeat(3 // few.shape[2], 2).reshape(-1, 3) / 255)
    if not samples:
        raise UsageError(f"none of the training images that were tried can be read. {reason}")
    pixels = np.concatenate(samples)
    grey = bool((pixels == pixels[:, :1]).all())
    mean, std = pixels.mean(0).round(3), pixels.std(0).round(3).clip(min=0.01)
    return statistics.median_low(sides), 1 if grey else 3, mean.tolist(), std.tolist()


def _for_channels(values: list[float], channels: int) -> list[float]:
    return values if len(values) == channels else [round(statistics.fmean(values), 6)] * channels
