"""Types and defaults for settings. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class Bounds:
    """Annotates a number with the range that it must lie in."""

    low: float
    high: float
    wording: str

    def __contains__(self, number: float) -> bool:
        return self.low <= number <= self.high and number != math.inf


TINY = math.ulp(0)
Count = Annotated[int, Bounds(1, math.inf, "a whole number from 1 up")]
Index = Annotated[int, Bounds(0, math.inf, "a whole number from 0 up")]
Positive = Annotated[float, Bounds(TINY, math.inf, "a number above 0")]
NonNegative = Annotated[float, Bounds(0, math.inf, "a number from 0 up")]
Share = Annotated[float, Bounds(0, 1, "a number from 0 to 1")]
BelowOne = Annotated[float, Bounds(0, math.nextafter(1, 0), "a number from 0 to below 1")]
AboveZero = Annotated[float, Bounds(TINY, 1, "a number above 0, up to 1")]

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {  # each of timm's optimizers has its own
    "adamw": {**_ADAM, "momentum": 0.9, "weight_decay": 0.05},
    "sgd": {**_ADAM, "momentum": 0.9, "weight_decay": 5e-4},
    "muon": {**_ADAM, "momentum": 0.85, "weight_decay": 0.05},
}
# AGC's threshold is a gradient's norm as a share of its weight's, so it is far smaller.
CLIP_THRESHOLDS = {"norm": 1.0, "value": 1.0, "agc": 0.02, "none": 0.0}


def usual_weight_decay(optimizer: str) -> float:
    return OPTIMIZER_DEFAULTS.get(optimizer, {}).get("weight_decay", 0.0)
