"""Generate pictures by flow matching (Lipman et al., 2023). Train it with --ema_decay."""

import random
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.datasets.folder import is_image_file
from torchvision.transforms.functional import pil_to_tensor

from tasks.base import Loss, Mean, Recipe, Shown, Task, pick_split
from utils.errors import UsageError
from utils.files import short_hash
from utils.reading.records import hold_out


def draw_disc(seed: int) -> Image.Image:
    draws, picture = random.Random(seed), Image.new("RGB", (64, 64))
    centre = draws.uniform(20, 44), draws.uniform(20, 44)
    colour = draws.choice(["red", "lime", "blue"])
    ImageDraw.Draw(picture).circle(centre, draws.uniform(12, 20), colour)
    return picture


def read_picture(file: Path) -> Image.Image:
    try:
        with Image.open(file) as picture:
            if picture.mode.startswith(("I", "F")):
                raise OSError("it has more than 8 bits")
            return ImageOps.exif_transpose(picture).convert("RGB")
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error}. Mend or remove it.") from error


class Velocity(nn.Module):
    """Where a noisy picture should move. Dilations let it see far without changing its size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 1)
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, reach, reach)
            )
            for reach in (1, 2, 4, 8, 1)
        )

    def forward(self, pictures: Tensor, times: Tensor) -> Tensor:
        features, time = self.first(pictures), self.time(times[:, None])[..., None, None]
        for block in self.blocks:
            features = features + block(features + time)
        return self.last(features)


class Diffusion(Task):
    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """All in memory, at their final size."""
        pictures = map(draw_disc, range(1000))
        if self.settings.data:
            files = sorted(Path(self.settings.data).expanduser().rglob("[!.]*"))
            pictures = map(read_picture, (file for file in files if is_image_file(file.name)))
        small = (ImageOps.fit(picture, (self.settings.size,) * 2) for picture in pictures)
        return [{"pixels": pil_to_tensor(p), "id": short_hash(p.tobytes())} for p in small]

    def build_dataset(self, split: str) -> TensorDataset:
        records = pick_split(hold_out(self.records, "id"), split)
        return TensorDataset(torch.stack([record["pixels"] for record in records]))

    def build_other_dataset(self) -> TensorDataset:
        return TensorDataset(torch.stack([record["pixels"] for record in self.records]))

    def build_model(self) -> nn.Module:
        return Velocity(self.settings.width)

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        return Recipe(lr={"adamw": 3e-3, "sgd": 0.05}[optimizer])

    def loss(self, model: nn.Module, batch: Any, step: int) -> Loss:
        """On the straight way from noise, at time 0, to the picture, at time 1."""
        pictures = batch[0] / 127.5 - 1
        noise, times = torch.randn_like(pictures), torch.rand(len(pictures), device=pictures.device)
        between = noise.lerp(pictures, times.view(-1, 1, 1, 1))
        return Mean(F.mse_loss(model(between, times), pictures - noise)), {}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        return {"loss": self.loss(model, batch, 0)[0]}  # with the same noise at every evaluation

    def preview(self, model: nn.Module) -> Shown:
        """Euler's method, from noise."""
        device, steps = next(model.parameters()).device, self.settings.sampling_steps
        pictures = torch.randn(16, 3, self.settings.size, self.settings.size, device=device)
        for step in range(steps):
            pictures += model(pictures, torch.full([16], step / steps, device=device)) / steps
        return {"samples": (pictures / 2 + 0.5).clamp(0, 1)}
