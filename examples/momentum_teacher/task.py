"""Learn without labels from a momentum teacher and a queue, as MoCo does (He et al., 2020).

The labels serve only the probe, which classifies each validation image by its nearest others.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.base import JointTask, Rows, pick_split
from tasks.momentum_teacher.data import SIDE, Stripes, augment
from utils.sharding import whole_tensor

WIDTH = 32
ROWS_AT_ONCE = 1024


class Queue(nn.Module):
    """The teacher's latest outputs. As a module with a buffer, it has a state dict."""

    keys: Tensor

    def __init__(self, length: int) -> None:
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(length, WIDTH), dim=1))

    def push(self, keys: Tensor) -> None:
        self.keys = torch.cat([keys.detach(), self.keys])[: len(self.keys)]


class MomentumTeacher(JointTask):
    def setup(self, device: torch.device) -> None:
        self.device = device
        self.queue = Queue(self.settings.queue_length).to(device)

    def build_model(self) -> nn.Module:
        student = nn.Sequential(
            nn.Conv2d(3, WIDTH, 5),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.teacher = copy.deepcopy(student).to(self.device).requires_grad_(False).eval()
        return student

    def extra_state(self) -> dict[str, nn.Module]:
        return {"teacher": self.teacher, "queue": self.queue}

    def build_dataset(self, split: str) -> Stripes:
        seeds = {"train": range(1024), "val": range(1024, 1280), "test": range(1280, 1536)}
        return Stripes(pick_split(seeds, split))

    def encode(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        images, _ = batch
        return {
            "queries": F.normalize(model(augment(images)), dim=1),
            "keys": F.normalize(self.teacher(augment(images)), dim=1),
        }

    def joint_loss(
        self, encoded: Mapping[str, Tensor], step: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        queries, keys = encoded["queries"], encoded["keys"]
        logits = queries @ torch.cat([keys, self.queue.keys]).T / self.settings.temperature
        own_keys = torch.arange(len(queries), device=queries.device)
        self.queue.push(keys)  # here, every process has the whole step's keys
        return F.cross_entropy(logits, own_keys, reduction="sum"), {}

    @torch.no_grad()
    def after_update(self, model: nn.Module, step: int) -> None:
        # It starts at 0, so that the teacher also takes over weights from --init_from.
        momentum = min(self.settings.momentum, 1 - 1 / step)
        for own, students in zip(self.teacher.parameters(), model.parameters(), strict=True):
            own.lerp_(whole_tensor(students), 1 - momentum)  # under fsdp, it is a shard

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Rows]:
        images, labels = batch
        return {
            "student": Rows(model(images)),
            "teacher": Rows(self.teacher(images)),
            "labels": Rows(labels),
        }

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        labels, k = totals["labels"], self.settings.neighbours
        return {
            "knn": knn_accuracy(totals["teacher"], labels, k),
            "student_knn": knn_accuracy(totals["student"], labels, k),
        }

    def directions(self) -> dict[str, str]:
        return {"knn": "max", "student_knn": "max"}

    def example_input(self) -> Tensor:
        return torch.zeros(1, 3, SIDE, SIDE)


def knn_accuracy(features: Tensor, labels: Tensor, k: int) -> Tensor:
    """Each sample gets the commonest label of the k others that are nearest by cosine."""
    features = F.normalize(features.double(), dim=1)
    k = min(k, len(features) - 1)
    guesses = []
    for places in torch.arange(len(features)).split(ROWS_AT_ONCE):
        similarity = features[places] @ features.T
        similarity[torch.arange(len(places)), places] = -torch.inf  # no sample votes for itself
        votes = labels[similarity.topk(k).indices]
        guesses.append(F.one_hot(votes).sum(1).argmax(1))
    return (torch.cat(guesses) == labels).double().mean()
