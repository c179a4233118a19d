"""Image classification with any timm model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.base import Recipe, Task
from tasks.classification.audit import audit_images
from tasks.classification.images import ImageDataset
from tasks.classification.inputs import resolve_inputs
from tasks.classification.models import (
    create_model,
    describe_model,
    find_heads,
    suits_channels_last,
)
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits
from tasks.classification.transforms import BatchAugment, image_transform
from utils.errors import check_choice
from utils.modules import get_params

Batch = tuple[Tensor, Tensor]


class Classification(Task):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.facts = describe_model(settings)
        self.classes, self.splits = load_splits(settings)
        self.inputs = resolve_inputs(settings, self.facts, self.splits["train"])
        self.augment = BatchAugment(settings, len(self.classes))
        self.has_top5 = len(self.classes) > 5
        self.layout = torch.contiguous_format
        self.setup(torch.device("cpu"))

    def setup(self, device: torch.device) -> None:
        self.device = device
        self.mean = 255 * torch.tensor(self.inputs.mean, device=device).view(-1, 1, 1)
        self.std = 255 * torch.tensor(self.inputs.std, device=device).view(-1, 1, 1)

    def build_model(self) -> nn.Module:
        model = create_model(self.settings, self.facts, self.inputs.size, len(self.classes))
        if self.settings.channels_last and suits_channels_last(model, self.device):
            self.layout = torch.channels_last
            model.to(memory_format=self.layout)  # type: ignore[call-overload]
        for parameter in get_params(model, self.new_heads(model)):
            nn.init.zeros_(parameter)  # a random head would send noise into the pretrained layers
        return model

    def new_heads(self, model: nn.Module) -> list[str]:
        """Of a pretrained model. timm keeps a head that happens to have the right size."""
        replaced = self.settings.pretrained and len(self.classes) != self.facts["num_classes"]
        return find_heads(model, len(self.classes)) if replaced else []

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        if not self.settings.pretrained:
            return super().recipe(model, optimizer)
        heads = self.new_heads(model)
        lr, head_lr = {"adamw": (5e-5, 5e-3), "sgd": (3e-3, 0.09)}[optimizer]
        return Recipe(
            lr,
            fast_parts=dict.fromkeys(heads, head_lr),
            batch_norm="frozen",  # a few small batches would spoil statistics drawn from millions
            untrained_parts=heads,
        )

    def build_dataset(self, split: str) -> ImageDataset:
        check_choice("split", split, self.splits)
        transform, side = image_transform(self.settings, self.inputs, self.facts, split == "train")
        return ImageDataset(self.splits[split], self.inputs.channels, transform, side)

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        return audit_images(settings)

    def fingerprint(self, dataset: ImageDataset) -> str:
        return dataset.split.fingerprint()

    def epoch_indices(self, dataset: ImageDataset, generator: torch.Generator) -> Tensor:
        if not self.settings.balanced_sampling:
            return torch.randperm(len(dataset), generator=generator)
        labels = torch.from_numpy(dataset.split.labels).long()
        weights = 1 / labels.bincount().double()[labels]
        return torch.multinomial(weights, len(dataset), replacement=True, generator=generator)

    def example_input(self) -> Tensor:
        return torch.zeros(1, self.inputs.channels, self.inputs.size, self.inputs.size)

    def state_dict(self) -> dict[str, Any]:
        """Nothing to resume from, but whoever uses the weights needs the outputs' names."""
        return {"classes": self.classes}

    def normalize(self, images: Tensor) -> Tensor:
        """Images travel as uint8, a quarter of the bytes, and become floats on the device."""
        return (images.to(memory_format=self.layout) - self.mean) / self.std

    def loss(self, model: nn.Module, batch: Batch, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        images, targets = self.augment(self.normalize(batch[0]), batch[1])
        smoothing = self.settings.label_smoothing
        logits = model(images).float()
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing), {}

    def evaluate(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(self.normalize(images)).float()
        is_class = F.one_hot(labels, len(self.classes))
        sums = {
            "loss": F.cross_entropy(logits, labels, reduction="none").sum(),
            "seen": is_class.sum(0),
            "correct": (is_class * (logits.argmax(1) == labels)[:, None]).sum(0),
        }
        if self.has_top5:
            sums["top5"] = (logits.topk(5).indices == labels[:, None]).sum()
        return sums

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        samples, seen, correct = int(totals["samples"]), totals["seen"], totals["correct"]
        metrics = {
            "loss": float(totals["loss"]) / samples,
            "top1": int(correct.sum()) / samples,
            "balanced_accuracy": float((correct.double() / seen)[seen > 0].mean()),
        }
        if self.has_top5:
            metrics["top5"] = int(totals["top5"]) / samples
        return metrics

    def directions(self) -> dict[str, str]:
        top5 = {"top5": "max"} if self.has_top5 else {}
        return {"top1": "max", "balanced_accuracy": "max", **top5, "loss": "min"}
