"""Predict a table's column from its others, judged by Spearman's rank correlation."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tasks.base import Rows, Task, pick_split
from tasks.tabular.data import make_up_table, read_table
from utils.errors import UsageError
from utils.files import short_hash


class Scaler(nn.Module):
    """The training split's means and deviations. They are buffers, and so travel with the model."""

    mean: Tensor
    std: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        std = values.std(0)
        self.register_buffer("mean", values.mean(0))
        self.register_buffer("std", torch.where(std > 0, std, 1))


class Network(nn.Module):
    """Takes and gives numbers in the table's own units."""

    def __init__(self, inputs: Tensor, targets: Tensor, width: int) -> None:
        super().__init__()
        self.inputs, self.targets = Scaler(inputs), Scaler(targets)
        self.layers = nn.Sequential(
            nn.Linear(inputs.shape[1], width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, 1),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.layers((inputs - self.inputs.mean) / self.inputs.std)
        return outputs.float().squeeze(1) * self.targets.std + self.targets.mean


class Tabular(Task):
    @cached_property
    def splits(self) -> dict[str, TensorDataset]:
        path = self.settings.table
        inputs, targets = read_table(Path(path), self.settings.target) if path else make_up_table()
        # By each row's inputs, so that copies stay together, and new rows move no old ones.
        val = torch.tensor([int(short_hash(row), 16) % 5 == 0 for row in inputs.tolist()])
        train = ~val
        if val.sum() < 2 or train.sum() < 2:
            raise UsageError(f"{path} has {len(inputs)} rows, too few to train and validate on.")
        return {
            "train": TensorDataset(inputs[train], targets[train]),
            "val": TensorDataset(inputs[val], targets[val]),
        }

    def build_dataset(self, split: str) -> TensorDataset:
        return pick_split(self.splits, split)

    def fingerprint(self, dataset: TensorDataset) -> str:
        checksums = [zlib.crc32(tensor.numpy().tobytes()) for tensor in dataset.tensors]
        return f"{len(dataset)} rows with the checksums {checksums}"

    def build_model(self) -> nn.Module:
        inputs, targets = self.splits["train"].tensors
        self.target_variance = float(targets.var()) or 1.0
        return Network(inputs, targets, self.settings.width)

    def loss(self, model: nn.Module, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, targets = batch
        return (model(inputs) - targets).square().sum() / self.target_variance, {}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor | Rows]:
        inputs, targets = batch
        predictions = model(inputs)
        return {
            "squared_error": (predictions - targets).square().sum(),
            "predictions": Rows(predictions),
            "targets": Rows(targets),
        }

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ranks = torch.stack([rank(totals["predictions"]), rank(totals["targets"])])
        return {
            "spearman": ranks.corrcoef()[0, 1],
            "rmse": (totals["squared_error"] / totals["count"]).sqrt(),
        }

    def directions(self) -> dict[str, str]:
        return {"spearman": "max", "rmse": "min"}

    def example_input(self) -> Tensor:
        inputs, _ = self.splits["train"].tensors
        return inputs[:1]


def rank(values: Tensor) -> Tensor:
    """From 1 up. Equal values share the mean of their ranks."""
    _, group, sizes = values.unique(return_inverse=True, return_counts=True)
    return (sizes.cumsum(0) - (sizes.double() - 1) / 2)[group]
