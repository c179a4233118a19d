"""For predict.py: find the images among the inputs, load them, and name their classes."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasks.classification.decoding import is_image
from tasks.classification.images import ImageDataset, Split
from utils.errors import UsageError
from utils.reading.listing import walk_files
from utils.reading.scanning import scan


def find_images(inputs: list[str]) -> Split:
    """A file that was named counts whatever it is, so that it is reported if it is no image."""
    paths: list[str] = []
    for given in map(os.path.expanduser, inputs):
        if os.path.isdir(given):
            paths += filter(_may_be_image, (os.path.join(given, n) for n in walk_files(given)))
        else:
            paths.append(given)
    if not paths:
        raise UsageError(f"there are no images in {', '.join(inputs)}.")
    return Split.of_files(paths, Path())


def _may_be_image(path: str) -> bool:
    try:
        return is_image(path)
    except UsageError:  # reading it will say why not
        return True


def load_batches(dataset: ImageDataset, size: int) -> Iterator[dict[int, Tensor] | Exception]:
    """Images by their index, and an error for each that cannot be read."""
    batch: dict[int, Tensor] = {}
    for index, pixels in enumerate(scan(partial(_load, dataset), len(dataset), "Predicting")):
        if isinstance(pixels, Exception):
            yield pixels
        else:
            batch[index] = torch.from_numpy(pixels)
        if batch and (len(batch) == size or index == len(dataset) - 1):
            yield batch
            batch = {}


def name_likeliest(logits: Tensor, classes: list[str], most: int) -> list[dict[str, Any]]:
    best = logits.softmax(1).topk(min(most, len(classes)))
    rows = []
    for chances, labels in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        top = [
            {"label": classes[label], "probability": round(chance, 6)}
            for label, chance in zip(labels, chances, strict=True)
        ]
        rows.append({**top[0], "top": top})
    return rows


def _load(dataset: ImageDataset, index: int) -> np.ndarray:
    return dataset[index][0].numpy()  # each tensor from a worker would hold a file descriptor
