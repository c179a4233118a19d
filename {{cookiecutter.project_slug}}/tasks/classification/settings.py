"""The settings of image classification. Imports no torch."""

import difflib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tasks.settings import TaskSettings
from utils.errors import UsageError, missing_path
from utils.settings import AboveZero, BelowOne, Count, Index, NonNegative, Positive, Share

NAMED_DATASETS = ("fashion_mnist", "mnist", "cifar10", "cifar100")


@dataclass
class Settings(TaskSettings):
    """Image classification"""

    INHERITED = ("image_size", "channels", "mean", "std")
    TRAINING_ONLY = (
        *("balanced_sampling", "min_crop_area", "hflip", "randaugment", "erasing"),
        *("mixup", "cutmix", "label_smoothing"),
    )

    model: str = "compact_cnn"
    """Any timm model, such as resnet18.a1_in1k, or compact_cnn for small images."""
    pretrained: bool = False
    """Start from the model's published weights, with a new head."""
    model_args: dict[str, Any] = field(default_factory=dict)
    """More arguments for timm.create_model, such as '{drop_rate: 0.1, drop_path_rate: 0.1}'."""
    channels_last: bool = True
    """Lay tensors out as most convolution kernels prefer."""

    data: str | None = None
    """A folder with train/, val/ and perhaps test/; a folder of class folders; a table of images
    and labels (CSV, TSV or JSON Lines); or fashion_mnist, mnist, cifar10 or cifar100. null: a
    small sample of drawn shapes."""
    data_dir: str = "data"
    """Where the sample and the cache are written, and data sets by name are kept."""
    cache_side: Count | None = None
    """Decode the images once into a cache with this short side, such as 256 for an input of 224.
    Loading is then several times faster, but crops are cut from fewer pixels. null: off."""
    val_fraction: BelowOne | None = None
    """For data without val/: the share of each class to hold out. null: the test split stands
    in if there is one, else 0.1."""
    folds: Count | None = None
    """Cross-validate: cut the training split into this many parts, and validate on `fold`."""
    fold: Index = 0
    """From 0 to folds - 1. In an array job, give '{index}'."""
    split_seed: Index = 0
    """Picks the held-out images. seed never does, so runs stay comparable."""
    balanced_sampling: bool = False
    """Draw every class equally often."""

    image_dir: str | None = None
    """Where a table's paths start. null: the table's folder, or the one below that has them."""
    path_column: str | None = None
    """A table's column of paths or ids. null: one with a name like path, file, image or id."""
    label_column: str | None = None
    """Its column of labels. null: one with a name like label or class, or the only other one."""
    split_column: str | None = None
    """Its column of train, val or test; or none. null: one with a name like split or set."""
    group_column: str | None = None
    """Its column of groups, which no split cuts through; or none. null: one called group,
    patient or subject."""

    image_size: Count | None = None
    """The side of the model's input. null: the model's own, or the images' if they are smaller
    and the model starts from scratch."""
    channels: Count | None = None
    """1 or 3. null: the pretrained model's, else 1 for grey data and 3 for colour."""
    mean: list[Share] | None = None
    """Subtracted from each channel, from 0 to 1. null: the pretrained model's, else the data's."""
    std: list[Positive] | None = None
    """Each channel is divided by it. null: the pretrained model's, else the data's."""

    crop: Literal["auto", "resized", "padded", "none"] = "auto"
    """The training crop: a random part resized, a shift by up to an eighth, or the centre as in
    evaluation. auto: padded up to 64 pixels, resized above."""
    min_crop_area: AboveZero = 0.35
    """The smallest share of the image that a resized crop takes."""
    hflip: Share | None = None
    """The chance of a left-right flip. null: 0.5, but 0 for mnist."""
    randaugment: str | None = None
    """A RandAugment policy in timm's notation, such as rand-m9-mstd0.5. null: off."""
    erasing: Share = 0.0
    """The chance that a random rectangle is replaced by noise."""
    mixup: NonNegative = 0.0
    """Mixup's alpha; 0.2 is usual. 0: off."""
    cutmix: NonNegative = 0.0
    """CutMix's alpha; 1.0 is usual. With mixup too, each micro-batch gets one of the two."""
    label_smoothing: BelowOne = 0.0
    """The share of each training label that is spread over all classes."""

    def check(self) -> None:
        if self.channels not in (None, 1, 3):
            raise UsageError(f"task.channels must be 1 or 3, not {self.channels}.")
        if self.folds == 1 or self.fold >= (self.folds or 1):
            raise UsageError(
                f"task.fold {self.fold} needs task.folds of {max(2, self.fold + 1)} or more."
            )
        if self.folds and self.val_fraction:
            raise UsageError("give task.folds or task.val_fraction, not both.")
        if self.val_fraction == 0:
            raise UsageError("task.val_fraction must be above 0: a run needs validation images.")
        if self.data is not None:
            self.data = _locate(self.data)
        if self.image_dir is not None:
            self.image_dir = os.path.abspath(os.path.expanduser(self.image_dir))
            if not os.path.isdir(self.image_dir):
                raise missing_path("task.image_dir", Path(self.image_dir))


def _locate(data: str) -> str:
    """An absolute path, so that a resume works from any folder; or the name of a data set."""
    path = Path(os.path.expanduser(data))
    if os.path.exists(path):
        return os.path.abspath(path)
    for name in NAMED_DATASETS:
        if re.sub("[-_ ]", "", data.lower()) == name.replace("_", ""):
            return name
    if names := difflib.get_close_matches(data.lower(), NAMED_DATASETS, 1):
        raise UsageError(f"task.data {data} is no folder or data set. Did you mean {names[0]!r}?")
    raise missing_path("task.data", Path(os.path.abspath(path)))
