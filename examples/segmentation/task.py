"""Give each pixel its class. The loss is averaged over labelled pixels, and mIoU over classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from tasks.base import Task, pick_split

CLASSES = ("background", "disc", "square")
UNLABELLED = 255
SIDE = 24


@dataclass
class Shapes(Dataset[tuple[Tensor, Tensor]]):
    """Noisy pictures of a disc and a square. Put your own images and masks in its place."""

    seeds: range
    augment: bool

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(self.seeds[index])  # stands in for a file
        y, x = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        disc_x, disc_y, square_x, square_y, margin = torch.randint(SIDE, (5,), generator=generator)
        mask = torch.zeros(SIDE, SIDE, dtype=torch.long)
        mask[(x - disc_x) ** 2 + (y - disc_y) ** 2 < 40] = 1
        mask[((x - square_x).abs() < 5) & ((y - square_y).abs() < 5)] = 2
        colours = F.one_hot(mask, len(CLASSES)).permute(2, 0, 1)
        image = colours + torch.randn(colours.shape, generator=generator)
        mask[: margin // 2] = UNLABELLED
        if self.augment and torch.rand(()) < 0.5:  # augmentation draws from the global generator
            image, mask = image.flip(-1), mask.flip(-1)
        return image, mask


class Segmentation(Task):
    unit = "pixels"

    def build_model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.GroupNorm(4, 16),
            nn.GELU(),
            nn.Conv2d(16, 16, 3, padding=2, dilation=2),
            nn.GELU(),
            nn.Conv2d(16, len(CLASSES), 1),
        )

    def build_dataset(self, split: str) -> Shapes:
        seeds = {"train": range(500), "val": range(500, 600), "test": range(600, 700)}
        return Shapes(pick_split(seeds, split), augment=split == "train")

    def count(self, batch: Any) -> int:
        _, masks = batch
        return int((masks != UNLABELLED).sum())

    def loss(self, model: nn.Module, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        images, masks = batch
        return summed_loss(model(images), masks), {}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """An IoU does not add up across batches, but its intersection and its union do."""
        images, masks = batch
        logits = model(images)
        is_labelled = masks != UNLABELLED
        truth = F.one_hot(masks[is_labelled], len(CLASSES))
        guess = F.one_hot(logits.argmax(1)[is_labelled], len(CLASSES))
        return {
            "loss": summed_loss(logits, masks),
            "intersection": (truth & guess).sum(0),
            "union": (truth | guess).sum(0),
        }

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        iou = totals["intersection"].double() / totals["union"]  # NaN for a class that is absent
        by_class = {f"iou_{name}": value for name, value in zip(CLASSES, iou, strict=True)}
        return {"loss": totals["loss"] / totals["count"], "miou": iou.nanmean(), **by_class}

    def directions(self) -> dict[str, str]:
        return {"miou": "max", "loss": "min"}

    def example_input(self) -> Tensor:
        return torch.zeros(1, 3, SIDE, SIDE)


def summed_loss(logits: Tensor, masks: Tensor) -> Tensor:
    # On a GPU, reduction="sum" has no deterministic kernel for images.
    losses = F.cross_entropy(logits.float(), masks, ignore_index=UNLABELLED, reduction="none")
    return losses.sum()
