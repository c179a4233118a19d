"""Find the values that images of more than 8 bits really use, such as 0 to 4095 of a scan."""

import contextlib

import numpy as np

from tasks.classification.decoding import read_deep_image
from tasks.classification.images import Split
from utils.errors import UnreadableSample

IMAGES_SURVEYED = 256
HOT_PIXELS = 1e-4  # the share of an image that may be brighter than white


def find_pixel_range(split: Split) -> list[float] | None:
    """None if they use most of 0 to 65535, or as floats of 0 to 1, which is the usual scale."""
    lows, highs, top = [], [], 65535
    for index in split.spread(IMAGES_SURVEYED):
        with contextlib.suppress(UnreadableSample):
            values = read_deep_image(split.path(index), split.content(index))
            if values is not None and (values := values[np.isfinite(values)]).size:
                lows.append(float(values.min()))
                highs.append(float(np.quantile(values, 1 - HOT_PIXELS, method="lower")))
                top = 1 if values.dtype.kind == "f" else 65535
    low, high = min(lows, default=0), max(highs, default=0)
    is_usual = low >= 0 and high <= top and high - low > top / 2
    return None if is_usual or low == high else [low, high]
