"""Shift and flip a whole batch at once, on the device. Image by image, that takes far longer.

The loader only draws the moves, under the batch's seed, so they are the same on any device.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import v2

from tasks.classification.images import ImageDataset, stack_images
from utils.reading.transfer import to_device


class UnmovedImages(NamedTuple):
    """Images with the moves that `to` makes: for each new row and column, the old one."""

    images: Tensor
    rows: Tensor
    columns: Tensor

    def to(self, device: torch.device) -> Tensor:
        images, rows, columns = to_device([*self], device)
        count, channels, height, width = images.shape
        lines = images.permute(0, 2, 3, 1).reshape(count * height, width * channels)
        first_lines = torch.arange(0, count * height, height, device=device)
        lines = lines.index_select(0, (first_lines[:, None] + rows).flatten())
        places = columns[:, :, None] * channels + torch.arange(channels, device=device)
        places = places.view(count, 1, -1).expand(-1, height, -1)
        moved = lines.view(count, height, -1).gather(2, places)
        return moved.view(count, height, width, channels).permute(0, 3, 1, 2)


class BatchedImages(ImageDataset):
    stands_in_for = staticmethod(stack_images)

    def load_batch(self, indices: list[int]) -> tuple[UnmovedImages | Tensor, Tensor]:
        steps = list(getattr(self.transform, "transforms", []))
        flip = steps.pop() if steps and type(steps[-1]) is transforms.RandomHorizontalFlip else None
        shift = steps.pop() if len(steps) == 3 and _is_a_shift(steps[2], steps[1]) else None
        if [type(step) for step in steps] != [v2.Resize, transforms.CenterCrop]:
            return stack_images([self[index] for index in indices])  # other steps keep their order

        unmoved = replace(self, transform=partial(_fit, *steps))
        images, labels = stack_images([unmoved[index] for index in indices])
        if not (shift or flip):
            return images, labels
        count, _, height, width = images.shape
        left, top, right, bottom = shift.padding if shift else (0, 0, 0, 0)
        rows = _draw_shifts(count, height, top, bottom)
        columns = _draw_shifts(count, width, left, right)
        if flip:
            columns = torch.where(torch.rand(count, 1) < flip.p, columns.flip(1), columns)
        return UnmovedImages(images, rows, columns), labels


def _is_a_shift(step: Any, crop_before: Any) -> bool:
    if type(step) is not v2.RandomCrop or not step.padding:
        return False
    return step.padding_mode == "edge" and step.size == getattr(crop_before, "size", None)


def _fit(resize: Any, crop: Any, image: Tensor) -> Tensor:
    """Both would take time to find that an image has the right size already."""
    _, height, width = image.shape
    if height == width == resize.size[0] == resize.size[-1] == crop.size[0] == crop.size[1]:
        return image
    return crop(resize(image))


def _draw_shifts(count: int, size: int, before: int, after: int) -> Tensor:
    """What comes in at the border repeats the edge."""
    shifts = torch.randint(-before, after + 1, (count, 1))
    return (torch.arange(size) + shifts).clamp(0, size - 1)
