"""A table of numbers, as inputs and targets."""

import math
from pathlib import Path

import torch
from torch import Tensor

from utils.errors import UsageError, check_choice
from utils.reading.records import stream_records


def read_table(path: Path, target: str) -> tuple[Tensor, Tensor]:
    """The inputs keep the order of their columns."""
    records = list(stream_records(path, [target]))
    if not records:
        raise UsageError(f"{path} has no rows.")
    check_choice(f"column of {path}:", target, records[0][1])
    names = [name for name in records[0][1] if name and name != target]
    if not names:
        raise UsageError(f"{path} needs other columns beside {target!r}.")
    table = torch.tensor(
        [[_parse(row, name, where) for name in [target, *names]] for where, row in records]
    )
    return table[:, 1:], table[:, 0]


def _parse(row: dict[str, str], name: str, where: str) -> float:
    try:
        number = float(row.get(name, ""))
    except (ValueError, TypeError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{where}: {name} is {row.get(name)!r}, which is no finite number.")
    return number


def make_up_table() -> tuple[Tensor, Tensor]:
    """Friedman's first function (1991), with its targets rounded so that ranks have ties."""
    generator = torch.Generator().manual_seed(0)  # its own, so that --seed leaves the data alone
    inputs = torch.rand(2000, 10, generator=generator)
    a, b, c, d, e = inputs.T[:5]
    targets = 10 * torch.sin(math.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return inputs, (targets + torch.randn(2000, generator=generator)).round()
