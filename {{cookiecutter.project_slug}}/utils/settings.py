"""Numbers with bounds, as types for settings. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class Bounds:
    """Annotates a number with the range that it must lie in."""

    low: float
    high: float
    wording: str


TINY = math.ulp(0)
Count = Annotated[int, Bounds(1, math.inf, "a whole number from 1 up")]
Index = Annotated[int, Bounds(0, math.inf, "a whole number from 0 up")]
Positive = Annotated[float, Bounds(TINY, math.inf, "a number above 0")]
NonNegative = Annotated[float, Bounds(0, math.inf, "a number from 0 up")]
Share = Annotated[float, Bounds(0, 1, "a number from 0 to 1")]
BelowOne = Annotated[float, Bounds(0, math.nextafter(1, 0), "a number from 0 to below 1")]
AboveZero = Annotated[float, Bounds(TINY, 1, "a number above 0, up to 1")]
