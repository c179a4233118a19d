"""The settings of image classification. Imports no torch."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import lt
from pathlib import Path
from typing import Annotated, Any, Literal

from tasks.settings import TaskSettings
from utils.errors import UsageError, check_choice
from utils.reading.listing import existing_path
from utils.reading.missing import missing_path
from utils.reading.tables import check_encoding
from utils.settings import AboveZero, BelowOne, Bounds, Count, Index, NonNegative, Positive, Share
from utils.storage.open_checkpoint import HUB_FILES

NAMED_DATASETS = ("fashion_mnist", "mnist", "cifar10", "cifar100")
PART_OF_A_PATH = re.compile(r"(folder|name)_[1-9]\d*")
"""As a column: in `scans/p17/front_2.png`, folder_2 is `p17` and name_1 is `front`."""


@dataclass
class Settings(TaskSettings):
    """Image classification"""

    INHERITED = (
        *("image_size", "channels", "mean", "std", "pixel_range"),
        *("crop_pct", "crop_mode", "interpolation"),
    )
    FIXED = (*TaskSettings.FIXED, "reading_rules")
    PLACES = (*TaskSettings.PLACES, "image_dir")
    OF_THE_MACHINE = ("data_dir", "cache_side")
    WITHOUT_EFFECT = ("data_dir", "layout")
    FOLLOW_THE_FOLD = ("mean", "std")
    BEFORE_THEY_EXISTED = (
        *(("layout", "folders"), ("whole_batches", False)),
        *(("reading_rules", 1), ("validate_on_test", True)),
    )
    TRAINING_ONLY = (
        *("balanced_sampling", "min_crop_area", "hflip", "randaugment", "erasing"),
        *("mixup", "cutmix", "label_smoothing", "class_weights", "whole_batches"),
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
    and labels, or a folder with one for each split; a folder of tar or Parquet shards; or
    fashion_mnist, mnist, cifar10 or cifar100. null: a small sample of drawn shapes."""
    val_data: str | None = None
    """A table, a list of images, shards or a folder to validate on. Training leaves its images
    out. null: the data's own validation split, or else a part of its training split."""
    test_data: str | None = None
    """The same for the test split. null: the data's own, if it has one."""
    layout: Literal["auto", "folders", "tables"] = "auto"
    """Where the labels come from, if the data's folder has both class folders and tables."""
    exclude: str | None = None
    """Leave out each image whose path matches this regular expression, such as _mask."""
    data_dir: str = "data"
    """Where the sample and the caches are written, and data sets by name are kept."""
    cache_side: Count | None = None
    """Decode the images once into a cache with this short side, such as 256 for an input of 224.
    Loading is then several times faster, but crops are cut from fewer pixels. null: off."""
    val_fraction: BelowOne | None = None
    """For data without val/: about this share of each class is held out. null: 0.1."""
    validate_on_test: bool = False
    """For data without val/: validate on the test split, which then picks the best checkpoint."""
    overlap: Literal["auto", "drop", "keep"] = "auto"
    """For duplicates of held-out images in training (data leakage). auto: leave out a few, and stop
    for many. drop: compare all images, and leave out all duplicates. keep: they are meant."""
    as_is: list[Literal["labels", "masks", "unused_files", "blank", "unreadable"]] = field(
        default_factory=list
    )
    """Checks of the data to leave out, if one stops a run on data that you know to be right."""
    reading_rules: Annotated[int, Bounds(1, 2, "1 or 2")] = 2
    """The version of the rules that turn files into splits. A run keeps the one it began with."""
    folds: Count | None = None
    """K-fold cross-validation: the number of folds. The run validates on `fold`."""
    fold: Index = 0
    """From 0 to folds - 1. In an array job, give '{index}'."""
    split_seed: Index = 0
    """Picks the held-out images. seed never does, so runs stay comparable."""
    balanced_sampling: bool = False
    """Oversample, so that all classes are equally frequent. Multi-label: by the rarest label."""
    class_weights: dict[str, NonNegative] | list[NonNegative] | Literal["balanced"] | None = None
    """Factors on the training loss: balanced; some by name, as '{rare: 5}'; or all, in the classes'
    order. Multi-label: they weigh the positive examples, as torch's pos_weight does."""

    image_dir: str | None = None
    """Where a table's paths start. null: the table's folder, or the one below that has them."""
    path_column: str | None = None
    """A table's column of paths or ids. null: one with a name like path, file, image or id."""
    label_column: str | None = None
    """Its column of labels. null: one with a name like label or class, or the only other one."""
    split_column: str | None = None
    """Its column of train, val or test; or none. null: one with a name like split or set."""
    group_column: str | None = None
    """Its column of groups, which no split cuts through; or none. A part of the path is a column
    too, as folder_2 or name_1. null: one called group, patient or subject, or that looks so."""
    split_map: dict[str, str] = field(default_factory=dict)
    """The split that each value of the split column stands for, as '{0: train, 1: val}'."""
    encoding: str | None = None
    """A table's encoding, such as cp1251 or shift_jis. null: Unicode."""
    delimiter: Literal["comma", "semicolon", "tab", "bar", "space"] | None = None
    """What separates a table's cells. null: the one that fits."""

    label_separator: str | None = None
    """Multi-label classification: what separates the labels in a cell, such as '|' or space."""
    label_columns: list[str] | None = None
    """Multi-label classification: a table's columns of 0 and 1, one for each class; or all."""
    most_votes: bool = False
    """label_columns hold votes or probabilities, and the class is the one with the most."""
    label_pattern: str | None = None
    """A regular expression for the part of each label that is the class, such as '^[a-z]+'."""
    label_map: dict[str, str] = field(default_factory=dict)
    """Rename or merge labels, as '{Cat: cat}'. With label_columns it maps cells, as '{-1: 0}'."""
    label_bins: list[float] | None = None
    """Cut labels that are measured numbers into classes, at these values."""
    class_order: Literal["auto", "text", "natural"] = "auto"
    """text puts 10 before 2, as torchvision does; natural puts it after, as timm does. auto: the
    order that shards or label_columns state, and else text."""

    image_size: Count | list[Count] | None = None
    """The side of the model's input, or its height and width, as 128,256. null: the model's own,
    or the images' if they are smaller and the model starts from scratch."""
    channels: Count | None = None
    """1 or 3. null: the pretrained model's, else 1 for grey data and 3 for colour."""
    pixel_range: list[float] | None = None
    """For images of more than 8 bits: the values that become black and white. null: the data's."""
    mean: list[Share] | None = None
    """Subtracted from each channel, from 0 to 1. null: the pretrained model's, else the data's."""
    std: list[Positive] | None = None
    """Each channel is divided by it. null: the pretrained model's, else the data's."""
    crop_pct: Positive | None = None
    """The share of the resized image that evaluation keeps. null: the model's own."""
    crop_mode: Literal["center", "squash", "border"] | None = None
    """Evaluation crops, stretches or pads an image to the input's shape. null: the model's way."""
    interpolation: Literal["bicubic", "bilinear", "nearest"] | None = None
    """How images are resized. null: the model's way."""

    crop: Literal["auto", "resized", "padded", "none"] = "auto"
    """The training crop: a random part resized, a shift by up to an eighth, or the centre as in
    evaluation. auto: padded up to 64 pixels, resized above."""
    min_crop_area: AboveZero = 0.35
    """The smallest share of the image that a resized crop takes."""
    hflip: Share | None = None
    """The chance of a left-right flip. null: 0.5, but 0 for mnist."""
    whole_batches: bool = True
    """Make the padded crop and the flip for a whole batch at once, on the device, if the input is
    square and no other step follows. Much quicker, with other draws."""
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

    @property
    def is_multi_label(self) -> bool:
        return bool(self.label_separator or (self.label_columns and not self.most_votes))

    @property
    def cache_dir(self) -> Path:
        return Path(self.data_dir).expanduser().absolute()

    @property
    def named_columns(self) -> list[str]:
        """The settings that speak of a table's columns."""
        keys = ["path_column", "label_column", "label_columns", "split_column", "group_column"]
        named = [key for key in keys if getattr(self, key) not in (None, "none", [])]
        return [key for key in named if not PART_OF_A_PATH.fullmatch(str(getattr(self, key)))]

    @property
    def named_splits(self) -> dict[str, Path]:
        given = {"val": self.val_data, "test": self.test_data}
        return {split: Path(path) for split, path in given.items() if path}

    @classmethod
    def of_foreign_weights(cls, file: Path) -> dict[str, Any]:
        config = read_hub_config(file)
        facts = config | config.get("pretrained_cfg", {})
        if "input_size" not in facts:
            return {}
        channels, *size = facts["input_size"]
        known = {key: facts[key] for key in cls.INHERITED if key in facts}
        if known.get("interpolation") not in ("bilinear", "nearest"):
            known["interpolation"] = "bicubic"
        return known | {"channels": channels, "image_size": size[0] if size[0] == size[1] else size}

    def inherit(self, theirs: Mapping[str, Any], given: Collection[str], weights: Path) -> None:
        """Other rules would hold out images that those weights were trained on."""
        super().inherit(theirs, given, weights)
        if "data" in theirs and theirs["data"] == self.data and "reading_rules" not in given:
            self.reading_rules = theirs.get("reading_rules", 1)

    def check(self) -> None:
        if self.pixel_range and not (len(self.pixel_range) == 2 and lt(*self.pixel_range)):
            raise UsageError("task.pixel_range takes a lower and a higher value, as 0,4095.")
        if self.most_votes and not self.label_columns:
            raise UsageError("task.most_votes needs the columns of votes in --task.label_columns.")
        if isinstance(self.image_size, list) and len(self.image_size) != 2:
            raise UsageError("task.image_size takes one number, or a height and a width.")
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
        self._check_reading()
        self.val_data = self.val_data and existing_path("task.val_data", self.val_data)
        self.test_data = self.test_data and existing_path("task.test_data", self.test_data)
        if self.image_dir is not None:
            self.image_dir = os.path.abspath(os.path.expanduser(self.image_dir))
            if not os.path.isdir(self.image_dir):
                raise missing_path("task.image_dir", Path(self.image_dir))

    def _check_reading(self) -> None:
        check_encoding("task.encoding", self.encoding)
        for key, pattern in [("exclude", self.exclude), ("label_pattern", self.label_pattern)]:
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise UsageError(f"task.{key} is no regular expression: {error}.") from None
        for split in self.split_map.values():
            check_choice("split in task.split_map:", split, ["train", "val", "test"])
        for key in ("label_column", "label_separator", "label_pattern", "label_bins"):
            if self.label_columns and getattr(self, key):
                raise UsageError(f"give task.label_columns or task.{key}, not both.")
        for_files = [self.val_data, self.test_data, self.exclude, self.class_order != "auto"]
        for_labels = [self.label_pattern, self.label_map, self.label_bins, self.is_multi_label]
        if self.data in NAMED_DATASETS and (any(for_files) or any(for_labels)):
            raise UsageError(
                f"{self.data} is taken as it is. The settings for labels, task.exclude, "
                "task.val_data and task.test_data are for your own files."
            )
        if self.label_bins and self.label_separator:
            raise UsageError("give task.label_bins or task.label_separator, not both.")


def read_hub_config(weights: Path) -> dict[str, Any]:
    """The config.json that timm's hub keeps beside a file of weights; or nothing."""
    if weights.name not in HUB_FILES:
        return {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(weights.with_name("config.json").read_bytes()))
    return {}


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
