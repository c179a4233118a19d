"""The fast image path gives timm's pictures, and the cache gives the files'."""

import os
import random
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageFilter, ImageOps
from timm.data import create_transform
from torchvision.transforms import v2

from support.processes import start_training
from support.projects import EVERYTHING, assert_same_run, write_images
from tasks.classification.decoding import read_image
from tasks.classification.images import ImageDataset, Split, stack_images
from tasks.classification.inputs import Inputs
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits
from tasks.classification.transforms import image_transform
from utils.errors import UsageError

MEAN = [0.5] * 3


def picture(size):
    """Sharp edges and fine grain."""
    generator = np.random.RandomState(0)
    patches = Image.fromarray(generator.randint(0, 256, (9, 12, 3), np.uint8))
    smooth = np.asarray(patches.resize(size, Image.Resampling.NEAREST).filter(ImageFilter.BLUR))
    return Image.fromarray(
        (smooth + generator.randint(-20, 20, smooth.shape)).clip(0, 255).astype(np.uint8)
    )


def ours(file, facts, training=False):
    crop = [facts[key] for key in ("crop_pct", "crop_mode", "interpolation")]
    inputs = Inputs(96, 3, MEAN, MEAN, "resized", *crop)
    transform, side = image_transform(Settings(hflip=0), inputs, training)
    split = Split(np.array([os.fsencode(file.name)]), np.zeros(1, int), file.parent)
    return ImageDataset(split, 3, transform, side)[0][0].int()


@pytest.mark.parametrize(
    "facts",
    [
        {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"},
        {"interpolation": "bilinear", "crop_pct": 1.0, "crop_mode": "squash"},
        {"interpolation": "bicubic", "crop_pct": 0.95, "crop_mode": "border"},
    ],
    ids=lambda facts: facts["crop_mode"],
)
@pytest.mark.parametrize(
    ("size", "mode", "kind", "orientation"),
    [
        ((301, 203), "RGB", "JPEG", 1),
        ((301, 203), "RGB", "JPEG", 6),
        ((33, 400), "L", "JPEG", 1),
        ((200, 200), "CMYK", "JPEG", 1),
        ((20, 15), "P", "GIF", 1),
        ((150, 99), "1", "PNG", 1),
        ((1603, 1201), "RGB", "JPEG", 8),
    ],
    ids=str,
)
def test_evaluation_crops_are_timms(tmp_path, facts, size, mode, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture(size).convert(mode).save(file := tmp_path / "a", kind, exif=exif)
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    theirs = create_transform(96, **facts, mean=MEAN, normalize=False)(image)
    difference = (ours(file, facts) - theirs).abs().float()
    if min(size) > 1000:  # decoded at a quarter of its size, which shifts it by part of a pixel
        assert difference.mean() < 2
    else:
        assert difference.mean() < 0.5 and difference.quantile(0.99) <= 3


def test_training_crops_are_timms(tmp_path):
    picture((301, 203)).save(file := tmp_path / "a.jpg")
    facts = timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict()
    theirs = create_transform(
        96, True, scale=(0.35, 1), hflip=0, color_jitter=0, interpolation="bicubic", normalize=False
    )
    for seed in range(5):
        random.seed(seed)
        crop = ours(file, facts, training=True)
        random.seed(seed)
        assert (crop - theirs(Image.open(file))).abs().max() <= 2


def test_a_step_that_gives_floats_is_refused_with_a_remedy_that_works():
    def first_image(*steps):
        split = Split(np.full((1, 4, 4, 3), 200, np.uint8), np.zeros(1, int))
        return ImageDataset(split, 3, v2.Compose(steps), 4)[0][0]

    to_floats = v2.ToDtype(torch.float32, scale=True)
    with pytest.raises(UsageError, match=r"not torch.float32.*ToDtype\(torch.uint8, scale=True\)"):
        first_image(to_floats)
    assert (first_image(to_floats, v2.ToDtype(torch.uint8, scale=True)) == 200).all()


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    picture((1600, 1200)).save(file := tmp_path / "a.jpg")
    shapes = [read_image(file, side).shape[:2] for side in (None, 601, 600, 200, 100)]
    assert shapes == [(1200, 1600), (1200, 1600), (600, 800), (300, 400), (150, 200)]
    assert np.array_equal(read_image(file), Image.open(file))


def test_the_cache_shrinks_and_follows_its_files(tmp_path, monkeypatch):
    def load():
        settings = Settings(data=str(data), cache_side=10, data_dir=str(tmp_path / "cache"))
        return load_splits(settings)[1]

    data = write_images(tmp_path / "data", {"a": 70, "b": 70}, size=(30, 20))
    Image.new("L", (4, 6), 9).save(data / "a/0.png")
    splits = load()
    for split in splits.values():
        for index in range(len(split)):
            image = Image.open(split.path(index))
            expected = image.resize((15, 10)) if image.width == 30 else image
            assert np.array_equal(split.read(index).squeeze(), expected)
    with monkeypatch.context() as patch:
        patch.setattr("tasks.classification.images.read_image", None)
        assert load()["train"].read(0).max() == 9
    Image.new("L", (4, 6), 7).save(data / "a/0.png")
    assert load()["train"].read(0).max() == 7 and len(list(tmp_path.rglob("pixels"))) == 1


def test_jobs_build_the_cache_once_and_train_as_without(project, train, images, run, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "train/red/0.png").write_bytes(b"")
    flags = [*EVERYTHING, "--task.data", data, "--steps", 5]
    cached = [*flags, "--task.cache_side", 16, "--task.data_dir", tmp_path / "cache"]
    jobs = [start_training(project, [*cached, "--output_dir", tmp_path / n], 2) for n in "ab"]
    train(run, *flags, ranks=2).expect()
    for job, name in zip(jobs, "ab", strict=True):
        job.wait().expect()
        assert_same_run(tmp_path / name, run)
    logs = "".join(file.read_text() for file in tmp_path.glob("?/logs/rank_?.log"))
    assert logs.count("Caching train") == 1 and "red/0.png: the file is empty" in logs


def test_a_batch_keeps_its_channels_last(tmp_path):
    """The layout that the resize is quick in, and that the model wants."""
    picture((301, 203)).save(file := tmp_path / "a.jpg")
    facts = timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict()
    crops = [ours(file, facts, training).byte() for training in (True, False)]
    images, labels = stack_images([(crops[0], 4), (crops[1], 2)])
    assert crops[0].stride(0) == images.stride(1) == 1 and labels.tolist() == [4, 2]
    assert images[0].equal(crops[0]) and images[1].equal(crops[1])
