"""Collect what a task's `evaluate` returns, over batches and ranks: sums, and rows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tasks.base import Rows, as_sum
from utils.errors import UsageError
from utils.metrics import widen

ROWS_ADVICE = "If it has a row for each sample, return Rows(tensor), and summarize() gets them all."


def is_list_of_rows(value: Any) -> bool:
    return isinstance(value, Rows) and isinstance(value.tensor, list | tuple)


def _copy_rows(value: Rows, key: str, samples: int) -> Any:
    rows: Any = list(value.tensor) if is_list_of_rows(value) else torch.as_tensor(value.tensor)
    shape = (len(rows),) if isinstance(rows, list) else tuple(rows.shape)
    if shape[:1] != (samples,):
        raise UsageError(
            f"evaluate() gave Rows of the shape {shape} for {key!r}, in a batch of {samples} "
            "samples. They need one row for each sample. In a list, each may have its own shape."
        )
    return tree_map_only(Tensor, _copy_to_cpu, rows)


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    """16-bit floats become 32-bit ones, which NumPy can take."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)


class Totals:
    """With `in_order`, floats are kept, and added up in the data set's order at the end."""

    def __init__(self, in_order: bool = False) -> None:
        self.in_order = in_order
        self.sums: dict[str, Tensor] = {}
        self.kept: dict[tuple[int, str], Tensor] = {}  # by position and key
        self.rows: dict[str, dict[int, Any]] = defaultdict(dict)  # by key, then by position
        self.first_seen: dict[str, tuple[int, int]] = {}  # the batch, and the place in it
        self.skipped = 0

    def add_batch(
        self, values: Mapping[str, Any], position: int, samples: int, count: float
    ) -> None:
        counts = {"count": torch.tensor(count, dtype=torch.float64), "samples": samples}
        for place, (key, value) in enumerate({**values, **counts}.items()):
            self.first_seen.setdefault(key, (position, place))
            value = as_sum(value, count)
            if isinstance(value, Rows):
                self.rows[key][position] = _copy_rows(value, key, samples)
            elif self.in_order and torch.as_tensor(value).is_floating_point():
                self.kept[position, key] = torch.as_tensor(value).to("cpu", copy=True)
            else:
                self._add(key, torch.as_tensor(value))

    def to_cpu(self) -> Self:
        self.sums = {key: value.cpu() for key, value in self.sums.items()}
        return self

    def merge(self, other: "Totals") -> None:
        for key, value in other.sums.items():
            self._add(key, value)
        for key, batches in other.rows.items():
            self.rows[key] |= batches
        for key, seen in other.first_seen.items():
            self.first_seen[key] = min(seen, self.first_seen.get(key, seen))
        self.kept |= other.kept
        self.skipped += other.skipped

    def tensors(self) -> dict[str, Any]:
        for position, key in sorted(self.kept):
            self._add(key, self.kept.pop((position, key)))
        keys = sorted(self.first_seen, key=lambda key: self.first_seen[key])
        tensors: dict[str, Any] = {key: self.sums[key] for key in keys if key in self.sums}
        for key in filter(self.rows.get, keys):
            tensors[key] = _join(key, [rows for _, rows in sorted(self.rows[key].items())])
            if len(tensors[key]) != tensors["samples"]:
                raise UsageError(f"evaluate() must give {key!r} as Rows in every batch or in none.")
        return tensors

    def _add(self, key: str, value: Tensor) -> None:
        value = torch.as_tensor(widen(value)) if value.is_floating_point() else value.long()
        total = self.sums.get(key, torch.tensor(0))
        if total.ndim and value.ndim and total.shape != value.shape:
            raise UsageError(
                f"evaluate() gave {key!r} the shapes {tuple(total.shape)} and "
                f"{tuple(value.shape)}, which do not add up across batches. {ROWS_ADVICE}"
            )
        self.sums[key] = total + value


def _join(key: str, batches: list[Any]) -> Tensor | list[Any]:
    if isinstance(batches[0], list):
        return [row for rows in batches for row in rows]
    if len(shapes := {tuple(rows.shape[1:]) for rows in batches}) > 1:
        raise UsageError(
            f"evaluate() gave rows of several shapes for {key!r}: {sorted(shapes)[:2]}. "
            "Give Rows a list, or pad them to one fixed length."
        )
    return torch.cat(batches)
