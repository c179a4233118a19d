"""Shuffle a corpus of any size without a list of its windows."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from utils.seeding import derive_seed


class Shuffled(Sequence[int]):
    """A range in random order, at no cost for its length: each item is worked out on demand."""

    def __init__(self, items: range, generator: torch.Generator) -> None:
        self.items = items
        self.side = math.isqrt(len(items)) + 1  # of a square that holds all places
        self.keys = torch.randint(2**62, (4,), generator=generator).tolist()

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, place: Any) -> Any:
        place = range(len(self))[place]  # checks the bounds, and turns a slice into a range
        return list(map(self.item_at, place)) if isinstance(place, range) else self.item_at(place)

    def item_at(self, place: int) -> int:
        while True:  # a Feistel cipher permutes a square; go on until the result is in range
            row, column = divmod(place, self.side)
            for key in self.keys:
                row, column = column, (row + derive_seed(key, column)) % self.side
            place = row * self.side + column
            if place < len(self):
                return self.items[place]
