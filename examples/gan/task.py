"""A GAN. The model is the generator; train.patch adds the critic's update to train.py."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tasks.base import Rows, Task, pick_split
from utils.errors import UsageError

SIZE = 2


def two_layers(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(SIZE, 32), nn.Tanh(), nn.Linear(32, outputs))


class Gan(Task):
    _critic_has_trained = False

    def setup(self, device: torch.device) -> None:
        self.critic = two_layers(1).to(device)

    def extra_state(self) -> dict[str, nn.Module]:
        return {"critic": self.critic}

    def build_model(self) -> nn.Module:
        return two_layers(SIZE)

    def build_dataset(self, split: str) -> TensorDataset:
        size, seed = pick_split({"train": (2048, 0), "val": (256, 1)}, split)
        points = torch.randn(size, SIZE, generator=torch.Generator().manual_seed(seed))
        return TensorDataset(0.3 * points + 1)

    def critic_loss(self, critic: nn.Module, model: nn.Module, batch: Any) -> Tensor:
        (real,) = batch
        fake = model(torch.randn_like(real)).detach()
        real_scores, fake_scores = critic(torch.cat([real, fake])).chunk(2)
        self._critic_has_trained = True
        return (F.softplus(-real_scores) + F.softplus(fake_scores)).sum()

    def loss(self, model: nn.Module, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        (real,) = batch
        return F.softplus(-self.critic(model(torch.randn_like(real)))).sum(), {}

    def after_update(self, model: nn.Module, step: int) -> None:
        if not self._critic_has_trained:
            raise UsageError("nothing trains the critic. Run `git apply tasks/gan/train.patch`.")

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Rows]:
        (real,) = batch
        return {"real": Rows(real), "fake": Rows(model(torch.randn_like(real)))}

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        real, fake = totals["real"], totals["fake"]
        between = torch.cdist(real, fake).mean()
        within = torch.cdist(real, real).mean() + torch.cdist(fake, fake).mean()
        return {"energy_distance": 2 * between - within}

    def directions(self) -> dict[str, str]:
        return {"energy_distance": "min"}
