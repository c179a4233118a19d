"""The smallest complete task: a regression on made-up numbers. Overwrite it with your own.

docs/tasks.md walks through that, and tasks/base.py lists all that a task can do.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from tasks.base import Request, Task
from utils.errors import UsageError

FEATURES = 8


class Regression(Task):
    def build_model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
        )

    def build_dataset(self, split: str) -> Dataset[Any]:
        size, seed = {"train": (4096, 0), "val": (512, 1), "test": (512, 2)}[split]
        # Its own seed, so that the data stays the same whatever --seed is.
        inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
        targets = inputs[:, 0].sin() + inputs[:, 1] * inputs[:, 2] + inputs[:, 3].abs()
        return TensorDataset(inputs, targets)

    def loss(self, model: nn.Module, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, targets = batch  # already on the device
        errors = model(inputs).squeeze(1) - targets
        return errors.square().sum(), {}  # a sum, which the loop divides; or a Mean

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        inputs, targets = batch
        errors = model(inputs).squeeze(1) - targets
        return {"loss": errors.square().sum(), "absolute_error": errors.abs().sum()}

    # The rest is optional: export.py needs the first, and predict.py the second.

    def example_input(self) -> Tensor:
        return torch.zeros(1, FEATURES)

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        for text in request.inputs:
            try:
                inputs = torch.tensor([float(n) for n in text.split(",")]).view(1, FEATURES)
            except (ValueError, RuntimeError):
                yield UsageError(f"{text!r}, which is not {FEATURES} numbers with commas between")
            else:
                yield {"input": text, "prediction": model(inputs.to(request.device)).item()}
