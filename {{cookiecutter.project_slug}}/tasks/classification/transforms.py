"""Augmentation: of each image in the loader, and of each batch on the device."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import Mixup, create_transform, rand_augment_transform, str_to_pil_interp
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torch import Tensor
from torchvision.transforms import RandomHorizontalFlip, Resize, v2

from tasks.classification.inputs import Inputs
from tasks.classification.settings import Settings
from utils.errors import UsageError

INTERPOLATIONS = {
    "bilinear": v2.InterpolationMode.BILINEAR,
    "nearest": v2.InterpolationMode.NEAREST_EXACT,
}


def image_transform(
    settings: Settings, inputs: Inputs, training: bool
) -> tuple[Callable[[Tensor], Tensor], int]:
    """From a uint8 tensor to a uint8 tensor of the input's size, not yet normalised.

    Also gives the short side that the steps need, so that a large photo is decoded no larger.
    """
    interpolation = INTERPOLATIONS.get(inputs.interpolation, v2.InterpolationMode.BICUBIC)
    steps = _resize_and_crop_centre(inputs, interpolation)
    height, width = inputs.shape
    # Twice, or it would differ from a full decode.
    side = 2 * round(max(height, width) / inputs.crop_pct)
    if not training:
        return v2.Compose(steps), side

    if inputs.crop == "resized":
        area, ratio = (settings.min_crop_area, 1), (3 / 4 * width / height, 4 / 3 * width / height)
        steps = [RandomResizedCrop(inputs.shape, area, ratio, interpolation)]
        side = round(max(height, width) / math.sqrt(settings.min_crop_area * 3 / 4))
    elif inputs.crop == "padded":
        steps.append(v2.RandomCrop(inputs.shape, [width // 8, height // 8], padding_mode="edge"))
    hflip = settings.hflip
    if hflip is None:
        hflip = 0.0 if settings.data == "mnist" else 0.5  # a mirrored digit is no digit
    if hflip:
        steps.append(RandomHorizontalFlip(hflip))  # quicker than v2's
    # Add augmentation of your own here, such as steps.append(v2.ColorJitter(0.4, 0.4, 0.4)).
    if settings.randaugment:
        augment = _rand_augment(settings.randaugment, inputs, interpolation.value)
        steps += [v2.ToPILImage(), augment, v2.PILToTensor()]
    return v2.Compose(steps), side


def _resize_and_crop_centre(inputs: Inputs, interpolation: v2.InterpolationMode) -> list[Any]:
    """timm's own steps, with the resize that works on uint8 as it is."""
    arguments = inputs.for_timm() | {"interpolation": interpolation.value}
    *steps, to_tensor = create_transform(**arguments, normalize=False).transforms
    # timm pads with a colour, and fits an oblong, on PIL images alone.
    if inputs.crop_mode == "border" or not isinstance(inputs.size, int):
        return [v2.ToPILImage(), *steps, to_tensor]
    return [v2.Resize(s.size, interpolation) if isinstance(s, Resize) else s for s in steps]


class RandomResizedCrop(v2.RandomResizedCrop):
    """The same in half the time: timm draws the box, and the resize gets a dense array."""

    def forward(self, image: Tensor) -> Tensor:
        box = RandomResizedCropAndInterpolation.get_params(image, self.scale, self.ratio)
        top, left, height, width = box
        crop = image[None, :, top : top + height, left : left + width]
        crop, mode = crop.contiguous(memory_format=torch.channels_last), self.interpolation.value
        return F.interpolate(crop, self.size, mode=mode, antialias=mode != "nearest-exact")[0]


def _rand_augment(policy: str, inputs: Inputs, interpolation: str) -> Callable[[Any], Any]:
    options = {
        "translate_const": int(min(inputs.shape) * 0.45),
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
        if not self.erasing and self.mixup is None:
            return images, labels
        return self._augment(images, labels)

    @torch.compiler.disable  # timm draws its boxes and shares in Python
    def _augment(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self.erasing:
            images = RandomErasing(self.erasing, mode="pixel", device=images.device)(images)
        if self.mixup is None:
            return images, labels
        count = len(images)
        if count % 2:  # timm mixes pairs
            images, labels = torch.cat([images, images[:1]]), torch.cat([labels, labels[:1]])
        if labels.ndim == 1:
            images, targets = self.mixup(images, labels)
        else:  # with each image as a class of its own, timm gives the share of each in each
            mixup = copy.copy(self.mixup)
            mixup.num_classes = len(images)
            images, shares = mixup(images, torch.arange(len(images), device=images.device))
            with torch.autocast(images.device.type, enabled=False):
                targets = shares @ labels
        return images[:count], targets[:count]
