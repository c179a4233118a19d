"""Image classification with any timm model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.base import Export, Recipe, Request, Rows, Task, pick_split
from tasks.classification import multi_label
from tasks.classification.audit import audit_images
from tasks.classification.class_weights import weigh_classes
from tasks.classification.data_checks.samples import check_classes, check_samples
from tasks.classification.images import Data, ImageDataset, Split, stack_images
from tasks.classification.inputs import resolve_inputs
from tasks.classification.loaded_weights import check_class_order, fit_head, fit_position_embedding
from tasks.classification.models import (
    create_model,
    describe_model,
    find_heads,
    save_to_folder,
    suits_channels_last,
)
from tasks.classification.pictures import draw_confusion, draw_grid
from tasks.classification.prediction import find_images, load_batches, name_likeliest
from tasks.classification.report import log_augmentation
from tasks.classification.settings import Settings
from tasks.classification.splits import add_validation, load_splits, read_data, sketch_training
from tasks.classification.transforms import BatchAugment, image_transform
from tasks.classification.whole_batches import BatchedImages
from utils.distributed import run_on_rank
from utils.errors import UsageError
from utils.modules import get_params
from utils.reading import leaks
from utils.reading.listing import pick_split_to_score

Batch = tuple[Tensor, Tensor]
MOST_CLASSES_IN_A_MATRIX = 1000
AUXILIARY_WEIGHT = 0.4  # as Inception's authors had it


class Classification(Task):
    settings: Settings
    collate = staticmethod(stack_images)

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.facts = describe_model(settings)
        self.trained_classes: list[str] | None = None
        self.trained_on = leaks.sketch()
        """The ids of the images that the weights have seen, in this run or before it."""
        self.inputs = resolve_inputs(settings, self.facts, lambda: self.splits["train"])
        self.layout = torch.contiguous_format
        self.class_weights: Tensor | None = None
        self.setup(torch.device("cpu"))

    # ---- Data: read on demand, so that a trained model can do without ----

    @cached_property
    def data(self) -> Data:
        if self.trained_classes:
            return read_data(self.settings, self.trained_classes)
        return load_splits(self.settings)

    @cached_property
    def splits(self) -> dict[str, Split]:
        return add_validation(self.data[1], self.settings) if self.trained_classes else self.data[1]

    @property
    def classes(self) -> list[str]:
        return self.trained_classes or self.data[0]

    def build_dataset(self, split: str) -> ImageDataset:
        dataset = self.serve(pick_split(self.splits, split), training=split == "train")
        if self.trained_classes and split != "train":
            self.check_unseen(dataset.split, self.trained_on, split)
        elif split == "train" and self.settings.is_new_run:
            run_on_rank(0, partial(self.check_images, dataset))
            self.trained_on = sketch_training(self.splits)
        return dataset

    def build_other_dataset(self) -> ImageDataset:
        dataset = self.serve(pick_split_to_score(self.data[1]))
        self.check_unseen(dataset.split, self.trained_on, "scored")
        check_samples(dataset, self.settings)
        return dataset

    def check_images(self, train: ImageDataset) -> None:
        plain = self.serve(train.split)
        usual = set(map(type, getattr(plain.transform, "transforms", [])))
        steps = getattr(train.transform, "transforms", [])
        log_augmentation([step for step in steps if type(step) not in usual], self.settings)
        check_classes(self.splits, self.classes, self.settings)
        check_samples(plain, self.settings)

    def check_unseen(self, split: Split, trained_on: np.ndarray, what: str) -> None:
        if split.ids is not None:
            counts = leaks.count_seen(split.ids, trained_on)
            leaks.check_unseen(*counts, f"{what} images", self.settings.overlap)

    def serve(self, split: Split, training: bool = False) -> ImageDataset:
        transform, side = image_transform(self.settings, self.inputs, training)
        # These two get a batch before it reaches the device, where its images are not yet a tensor.
        own = type(self)
        sees_batches = (
            own.count is not Task.count or own.show_batch is not Classification.show_batch
        )
        kind = BatchedImages if self.settings.whole_batches and not sees_batches else ImageDataset
        return kind(split, self.inputs.channels, transform, side)

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        return audit_images(settings)

    def fingerprint(self, dataset: ImageDataset) -> str:
        return dataset.split.fingerprint()

    def fingerprint_before_folds(self) -> str | None:
        return self.splits["train"].fingerprint_before_folds

    def locate_samples(self, dataset: ImageDataset, indices: list[int]) -> list[str]:
        are_files = dataset.split.root is not None
        return [str(dataset.split.path(index)) for index in indices] if are_files else []

    def epoch_indices(self, dataset: ImageDataset, generator: torch.Generator) -> Tensor:
        if not self.settings.balanced_sampling:
            return torch.randperm(len(dataset), generator=generator)
        labels = torch.from_numpy(dataset.split.strata()).long()
        weights = 1 / labels.bincount().double()[labels]
        return torch.multinomial(weights, len(dataset), replacement=True, generator=generator)

    def cure_for_waiting(self) -> str:
        if self.settings.cache_side or self.splits["train"].root is None:
            return ""
        side = round(max(self.inputs.shape) / self.inputs.crop_pct)
        return f"With --task.cache_side {side}, each image is decoded only once."

    # ---- Model ----

    def setup(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(True)  # as all images have one size
        self.mean = 255 * torch.tensor(self.inputs.mean, device=device).view(-1, 1, 1)
        self.std = 255 * torch.tensor(self.inputs.std, device=device).view(-1, 1, 1)

    def build_model(self) -> nn.Module:
        has_checkpoint = self.is_restoring or self.trained_classes
        pretrained = self.settings.pretrained and not has_checkpoint
        model = create_model(
            self.settings, self.facts, self.inputs.size, len(self.classes), pretrained
        )
        _ = self.augment  # now, as torch.compile cannot trace the first use of a cached property
        if self.settings.class_weights and not self.trained_classes:
            weights = weigh_classes(self.settings, self.classes, self.splits["train"])
            self.class_weights = torch.tensor(weights, device=self.device)
        if pretrained and len(self.classes) == self.facts["num_classes"]:
            check_class_order(self.classes, self.settings, self.settings.model)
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

    def adapt_weights(
        self, model: nn.Module, weights: dict[str, Tensor], file: Path
    ) -> dict[str, Tensor]:
        if not self.settings.is_overfitting:
            self.check_first_weights(file)
        weights = fit_position_embedding(model, weights, file)
        return fit_head(model, weights, file, self.classes, self.settings)

    def check_first_weights(self, file: Path) -> None:
        state, val = leaks.read_task_state(file), self.splits["val"]
        theirs = leaks.from_text(state.get("trained_on", ""))
        for name in sorted(self.splits.keys() - {"train"}):
            self.check_unseen(self.splits[name], theirs, name)
        self.trained_on = leaks.sketch(self.trained_on, theirs)
        cannot_tell = not len(theirs) or val.ids is None
        if cannot_tell and state.get("classes") == self.classes and val.is_held_out:
            leaks.check_same_hold_out(file, [val.fingerprint()], self.settings.overlap)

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

    def example_input(self) -> Tensor:
        return torch.zeros(1, self.inputs.channels, *self.inputs.shape)

    # ---- Loss and metrics ----

    @cached_property
    def augment(self) -> BatchAugment:
        return BatchAugment(self.settings, len(self.classes))

    @property
    def has_top5(self) -> bool:
        return len(self.classes) > 5

    def normalize(self, images: Tensor) -> Tensor:
        """Images travel as uint8, a quarter of the bytes, and become floats on the device."""
        return (images.to(memory_format=self.layout) - self.mean) / self.std

    def loss(self, model: nn.Module, batch: Batch, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        images, targets = self.augment(self.normalize(batch[0]), batch[1])
        outputs = model(images)
        logits, *auxiliary = outputs if isinstance(outputs, tuple) else [outputs]
        loss = self.cross_entropy(logits, targets)
        if not (auxiliary := [each for each in auxiliary if each is not None]):
            return loss, {}
        extra = torch.stack([self.cross_entropy(each, targets) for each in auxiliary]).sum()
        return loss + AUXILIARY_WEIGHT * extra, {"auxiliary_loss": extra}

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights, smoothing = self.class_weights, self.settings.label_smoothing
        if self.settings.is_multi_label:
            return multi_label.loss(logits.float(), targets, weights, smoothing)
        return F.cross_entropy(
            logits.float(), targets, weights, reduction="sum", label_smoothing=smoothing
        )

    def evaluate(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor | Rows]:
        images, labels = batch
        logits = model(self.normalize(images)).float()
        if self.settings.is_multi_label:
            return multi_label.evaluate(logits, labels)
        guesses, classes = logits.argmax(1), len(self.classes)
        sums = {
            "loss": F.cross_entropy(logits, labels, reduction="none").sum(),
            "seen": labels.bincount(minlength=classes),
            "guessed": guesses.bincount(minlength=classes),
            "correct": labels[guesses == labels].bincount(minlength=classes),
        }
        if classes <= MOST_CLASSES_IN_A_MATRIX:
            cells = labels * classes + guesses
            sums["confusion"] = cells.bincount(minlength=classes**2).view(classes, -1)
        if self.has_top5:
            sums["top5"] = (logits.topk(5).indices == labels[:, None]).sum()
        return sums

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        if self.settings.is_multi_label:
            return multi_label.summarize(totals)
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
        if self.settings.is_multi_label:
            return dict(multi_label.DIRECTIONS)
        top5 = {"top5": "max"} if self.has_top5 else {}
        return {"top1": "max", "balanced_accuracy": "max", **top5, "loss": "min"}

    def details(self, totals: Mapping[str, Tensor]) -> dict[str, Any]:
        """A share of nothing is None."""
        if self.settings.is_multi_label:
            tags = multi_label.describe_tags(totals)
            return {"classes": dict(zip(self.classes, tags, strict=True))}
        counts = (totals[key].tolist() for key in ("correct", "guessed", "seen"))
        per_class = {
            name: {
                "precision": right / guessed if guessed else None,
                "recall": right / seen if seen else None,
                "samples": seen,
            }
            for name, right, guessed, seen in zip(self.classes, *counts, strict=True)
        }
        if "confusion" not in totals:
            return {"classes": per_class}
        picture = draw_confusion(totals["confusion"], self.classes)
        return {"classes": per_class, "confusion": picture}

    def show_batch(self, batch: Batch) -> dict[str, Any]:
        images, _ = self.augment(self.normalize(batch[0].to(self.device)), batch[1].to(self.device))
        return {"augmented_images": draw_grid(images * self.std + self.mean)}

    # ---- After training ----

    def state_dict(self) -> dict[str, Any]:
        return {"classes": self.classes, "trained_on": leaks.as_text(self.trained_on)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The fingerprint knows the labels only by their numbers."""
        self.trained_on = leaks.from_text(state.get("trained_on", ""))
        for trained, today in zip(state.get("classes", []), self.classes, strict=False):
            if trained != today:
                raise UsageError(
                    f"the class {trained!r} of this run is {today!r} in today's data. Undo that, "
                    "or start a new run from these weights with --init_from and another "
                    "--output_dir."
                )

    def reopen(self, state: dict[str, Any]) -> None:
        self.trained_classes = state["classes"]

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        images = replace(find_images(request.inputs), pixel_range=self.settings.pixel_range)
        dataset = self.serve(images)
        for batch in load_batches(dataset, request.batch_size):
            if isinstance(batch, Exception):
                yield batch
                continue
            logits = model(self.normalize(torch.stack([*batch.values()]).to(self.device)))
            if self.settings.is_multi_label:
                separator = self.settings.label_separator
                rows = multi_label.predict(logits.float(), self.classes, separator)
            else:
                rows = name_likeliest(logits.float(), self.classes, request.top_k)
            for index, row in zip(batch, rows, strict=True):
                yield {"path": str(dataset.split.path(index)), **row}

    def describe_export(self, model: nn.Module) -> Export:
        facts = {
            "model": self.settings.model,
            "classes": self.classes,
            "multi_label": self.settings.is_multi_label,
            "preprocessing": self.inputs.for_timm(),
            "pixel_range": self.settings.pixel_range,
        }
        return Export(model, lambda size: torch.randn(size, *self.example_input().shape[1:]), facts)

    def save_for_hub(self, model: nn.Module, folder: Path) -> nn.Module:
        return save_to_folder(model, self.settings, self.classes, self.inputs.for_timm(), folder)
