"""A table of numbers, as inputs and targets."""

import csv
import math
from pathlib import Path

import torch
from torch import Tensor

from utils.errors import UsageError, check_choice
from utils.textfiles import read_blocks, split_lines


def read_table(path: Path, target: str) -> tuple[Tensor, Tensor]:
    """The inputs keep the order of their columns."""
    lines = list(split_lines(path, read_blocks(path)))
    reader = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    rows = (row for row in reader if "".join(row).strip())
    header = [name.strip() for name in next(rows, [])]
    check_choice(f"column of {path}:", target, header)
    if header.count(target) > 1 or len(header) < 2:
        raise UsageError(f"{path} needs one column {target!r}, and others beside it.")
    numbers = [_parse(row, header, f"{path}, line {reader.line_num}") for row in rows]
    table = torch.tensor(numbers).view(-1, len(header))
    is_input = torch.tensor([name != target for name in header])
    return table[:, is_input], table[:, header.index(target)]


def _parse(row: list[str], header: list[str], where: str) -> list[float]:
    if len(row) != len(header):
        raise UsageError(f"{where} has {len(row)} cells, and the header {len(header)}.")
    numbers = []
    for name, cell in zip(header, row, strict=True):
        try:
            number = float(cell)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise UsageError(f"{where}: {name} is {cell!r}, which is no finite number.")
        numbers.append(number)
    return numbers


def make_up_table() -> tuple[Tensor, Tensor]:
    """Friedman's first function (1991), with its targets rounded so that ranks have ties."""
    generator = torch.Generator().manual_seed(0)  # its own, so that --seed leaves the data alone
    inputs = torch.rand(2000, 10, generator=generator)
    a, b, c, d, e = inputs.T[:5]
    targets = 10 * torch.sin(math.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return inputs, (targets + torch.randn(2000, generator=generator)).round()
