"""Tinted, noisy stripes, whose direction is their class. Put your own images in their place."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Dataset

CLASSES = 8
SIDE = 12


@dataclass
class Stripes(Dataset[tuple[Tensor, int]]):
    seeds: range

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator = torch.Generator().manual_seed(self.seeds[index])  # stands in for a file
        label = index % CLASSES
        angle = math.pi * label / CLASSES
        y, x = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        phase = 2 * math.pi * torch.rand((), generator=generator)
        stripes = torch.sin(x * math.cos(angle) + y * math.sin(angle) + phase)
        tint = torch.randn(3, 1, 1, generator=generator)
        noise = 0.2 * torch.randn(3, SIDE, SIDE, generator=generator)
        return stripes + tint + noise, label


def augment(images: Tensor) -> Tensor:
    """Another tint, sign and noise, all drawn from the global generator."""
    untinted = images - images.mean((2, 3), keepdim=True)
    sign = torch.randn_like(images[:, :1, :1, :1]).sign()
    tint = torch.randn_like(images[:, :, :1, :1])
    return sign * untinted + tint + 0.5 * torch.randn_like(images)
