"""Augmentation: of each image in the loader, and of each batch on the device."""

from collections.abc import Callable
from typing import Any

import torch
from timm.data import Mixup, create_transform, rand_augment_transform, str_to_pil_interp
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torch import Tensor
from torchvision import transforms

from tasks.classification.inputs import Inputs
from tasks.classification.settings import Settings
from utils.errors import UsageError

LARGEST_SIZE_FOR_PADDING = 64


def image_transform(
    settings: Settings, inputs: Inputs, facts: dict[str, Any], training: bool
) -> Callable[[Any], Tensor]:
    """From a PIL image to a uint8 tensor. Add steps of your own to the list."""
    crop, interpolation = settings.crop, facts["interpolation"]
    if crop == "auto":
        crop = "padded" if inputs.size <= LARGEST_SIZE_FOR_PADDING else "resized"
    *resize_and_crop_centre, to_tensor = create_transform(
        inputs.size,
        interpolation=interpolation,
        crop_pct=facts["crop_pct"] if crop == "resized" else 1.0,
        crop_mode=facts["crop_mode"],
        mean=tuple(inputs.mean),
        normalize=False,
    ).transforms
    if not training:
        return transforms.Compose([*resize_and_crop_centre, to_tensor])

    steps = resize_and_crop_centre
    if crop == "resized":
        area = (settings.min_crop_area, 1.0)
        steps = [RandomResizedCropAndInterpolation(inputs.size, area, interpolation=interpolation)]
    elif crop == "padded":
        steps.append(transforms.RandomCrop(inputs.size, inputs.size // 8, padding_mode="edge"))
    hflip = settings.hflip
    if hflip is None:
        hflip = 0.0 if settings.data == "mnist" else 0.5  # a mirrored digit is no digit
    if hflip:
        steps.append(transforms.RandomHorizontalFlip(hflip))
    if settings.randaugment:
        steps.append(_rand_augment(settings.randaugment, inputs, interpolation))
    return transforms.Compose([*steps, to_tensor])


def _rand_augment(policy: str, inputs: Inputs, interpolation: str) -> Callable[[Any], Any]:
    options = {
        "translate_const": int(inputs.size * 0.45),
        "img_mean": tuple(round(255 * value) for value in inputs.mean),
        "interpolation": str_to_pil_interp(interpolation),
    }
    try:
        return rand_augment_transform(policy, options)
    except (AssertionError, ValueError) as error:
        raise UsageError(
            f"task.randaugment {policy!r} is not a policy such as rand-m9-mstd0.5."
        ) from error


class BatchAugment:
    """Erasing, then mixup or cutmix, on normalised images."""

    def __init__(self, settings: Settings, classes: int) -> None:
        self.erasing = settings.erasing
        self.mixup = None
        if settings.mixup or settings.cutmix:
            # The loss does the label smoothing, with or without mixup.
            self.mixup = Mixup(
                settings.mixup, settings.cutmix, label_smoothing=0.0, num_classes=classes
            )

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The images, changed in place, and their labels or, if mixed, class probabilities."""
        if self.erasing:
            images = RandomErasing(self.erasing, mode="pixel", device=images.device)(images)
        if self.mixup is None:
            return images, labels
        count = len(images)
        if count % 2:  # timm mixes pairs
            images, labels = torch.cat([images, images[:1]]), torch.cat([labels, labels[:1]])
        images, targets = self.mixup(images, labels)
        return images[:count], targets[:count]
