"""The classification task: its data, its models and its metrics."""

import gzip
import pickle
import shutil
import struct

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torchvision.datasets import cifar

from support.projects import write_images
from tasks.classification import named
from tasks.classification.models import find_heads
from tasks.classification.settings import Settings
from tasks.classification.task import Classification
from utils.errors import UsageError
from utils.seeding import seed_cpu


def make_task(data, **options):
    settings = Settings(name="classification", data=str(data), **options)
    settings.check()
    return Classification(settings)


def first_batch(task, split="train", size=5):
    seed_cpu(0)
    dataset = task.build_dataset(split)
    return task.collate([dataset[index * 7 % len(dataset)] for index in range(size)])


def test_classes_come_from_the_training_split(tmp_path):
    write_images(tmp_path / "train", {"a": 2, "b": 2, "c": 2, ".ipynb_checkpoints": 1})
    write_images(tmp_path / "Valid", {"a": 1, "c": 2}, seed=1)
    write_images(tmp_path / "test", {"b": 1}, seed=2)
    (tmp_path / "train/a/.DS_Store").touch()
    Image.new("RGB", (16, 16)).save(tmp_path / "train/a/still.GIF")
    task = make_task(tmp_path)
    labels = {name: split.labels.tolist() for name, split in task.splits.items()}
    assert labels == {"train": [0, 0, 0, 1, 1, 2, 2], "val": [0, 2, 2], "test": [1]}
    write_images(tmp_path / "Valid", {"d": 1})
    with pytest.raises(UsageError, match="'d'"):
        make_task(tmp_path)


def test_class_folders_alone_get_a_stratified_split(tmp_path):
    def paths(split, **options):
        return set(make_task(tmp_path, **options).splits[split].images)

    write_images(tmp_path, {"a": 40, "b": 20, "c": 2, "d": 1})
    a, b, c = np.bincount(make_task(tmp_path).splits["val"].labels)
    assert 1 <= a <= 9 and 1 <= b <= 6 and c == 1
    assert len(paths("train") | paths("val")) == 63 and not paths("train") & paths("val")
    assert paths("val") != paths("val", split_seed=1)
    assert 24 <= len(paths("val", val_fraction=0.5)) <= 38


def write_idx_archives(folder):
    folder.mkdir(parents=True)
    for prefix, count in [("train", 20), ("t10k", 10)]:
        pixels = struct.pack(">4i", 2051, count, 28, 28) + np.random.RandomState(0).bytes(
            count * 784
        )
        labels = struct.pack(">2i", 2049, count) + bytes(i % 10 for i in range(count))
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


@pytest.fixture
def no_downloads(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("offline")

    monkeypatch.setattr("torchvision.datasets.utils.download_url", offline)
    monkeypatch.setattr(named, "SYSTEM_COPIES", {})


@pytest.mark.parametrize(("name", "copy"), [("MNIST", "MNIST/raw"), ("Fashion-MNIST", "system")])
def test_mnist_by_name_from_a_local_copy(tmp_path, no_downloads, name, copy):
    write_idx_archives(tmp_path / copy)
    named.SYSTEM_COPIES["fashion_mnist"] = tmp_path / "system"
    task = make_task(name, data_dir=str(tmp_path), overlap="keep")
    images, labels = first_batch(task, "test", 3)
    assert (images.shape, labels.tolist(), len(task.classes)) == ((3, 1, 28, 28), [0, 7, 4], 10)
    assert ("Flip" in repr(task.build_dataset("train").transform)) == (name != "MNIST")


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("CIFAR-100", 100)])
def test_cifar_by_name_from_a_local_copy(tmp_path, no_downloads, monkeypatch, name, classes):
    dataset = getattr(cifar, f"CIFAR{classes}")
    with pytest.raises(UsageError, match=r"--task\.data_dir"):
        make_task(name, data_dir=str(tmp_path))
    folder = tmp_path / dataset.base_folder
    folder.mkdir()
    for seed, (file, _) in enumerate(dataset.train_list + dataset.test_list):
        pixels = np.random.RandomState(seed).randint(0, 256, (8, 3072), np.uint8)
        (folder / file).write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1, 2, 9] * 2}))
    names = {dataset.meta["key"]: [f"class {n}" for n in range(classes)]}
    (folder / dataset.meta["filename"]).write_bytes(pickle.dumps(names))
    monkeypatch.setattr(cifar, "check_integrity", lambda *args: True)
    task = make_task(name, data_dir=str(tmp_path))
    assert task.build_model()(task.normalize(first_batch(task)[0])).shape == (5, classes)


@pytest.mark.parametrize(
    ("data", "options", "shape"),
    [
        ({"size": (20, 24)}, {}, (3, 20, 20)),
        ({"mode": "L"}, {}, (1, 16, 16)),
        ({"size": (300, 240)}, {"model": "resnet18"}, (3, 224, 224)),
        ({}, {"model": "convnext_atto"}, (3, 32, 32)),
        ({}, {"model": "test_vit"}, (3, 160, 160)),
        ({}, {"model": "test_vit", "image_size": 32, "channels": 1}, (1, 32, 32)),
    ],
)
def test_the_input_follows_the_model_and_the_data(tmp_path, data, options, shape):
    task = make_task(write_images(tmp_path, {"a": 6, "b": 6}, **data), **options)
    for split in ("train", "val"):
        images = task.normalize(first_batch(task, split)[0])
        assert images.shape[1:] == shape and task.build_model()(images).shape == (5, 2)
        assert abs(images.mean()) < 0.5
    assert (task.settings.channels, task.settings.image_size) == shape[:2]


@pytest.mark.parametrize(("model", "expected"), [("compact_cnn", True), ("mobileone_s0", False)])
def test_channels_last_only_where_the_cpu_can_take_it(images, model, expected):
    task = make_task(images, model=model)
    convolution = next(p for p in task.build_model().parameters() if p.shape[2:] == (3, 3))
    for tensor in (convolution, task.normalize(first_batch(task)[0])):
        assert tensor.is_contiguous(memory_format=torch.channels_last) == expected


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        ("caformer_s18", ["head.fc.fc2"]),
        ("levit_128s", ["head.linear", "head_dist.linear"]),
        ("dla34", ["fc"]),
    ],
)
def test_only_the_last_layers_count_as_the_head(model, heads):
    assert find_heads(timm.create_model(model, num_classes=7), 7) == heads


def test_a_pretrained_model_brings_its_input_and_its_recipe(tmp_path, images):
    source = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(source, tmp_path, safe_serialization=True)
    task = make_task(images, model=f"local-dir:{tmp_path}", pretrained=True)
    model, facts = task.build_model(), source.pretrained_cfg
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert torch.equal(model.layer1[0].conv1.weight, saved["layer1.0.conv1.weight"])
    assert (task.inputs.size, task.inputs.mean) == (facts["input_size"][1], list(facts["mean"]))
    recipe = task.recipe(model, "adamw")
    assert (recipe.batch_norm, recipe.untrained_parts) == ("frozen", ["fc"])
    assert (recipe.lr_scales(recipe.lr), recipe.lr_scales(0.01)) == ({"fc": 100}, {"fc": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"pretrained": True}, "no pretrained weights"),
        ({"model_args": {"depth": 3}}, "depth"),
        ({"image_size": 2}, "cannot take task.image_size 2"),
        ({"mean": [0.1, 0.2]}, "2 values for 3"),
        ({"randaugment": "strong"}, "rand-m9"),
    ],
)
def test_mistakes(images, options, message):
    with pytest.raises(UsageError, match=message):
        make_task(images, **options).build_dataset("train")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "option",
    [
        {"crop": "resized"},
        {"crop": "padded"},
        {"hflip": 1},
        {"randaugment": "rand-m9-n8"},
        {"erasing": 1},
        {"mixup": 5},
        {"cutmix": 5},
        {"label_smoothing": 0.5},
    ],
    ids=str,
)
def test_each_augmentation_changes_training_alone(images, option, channels):
    def losses(**options):
        task = make_task(images, **{"crop": "none", "hflip": 0, "channels": channels} | options)
        seed_cpu(0)
        model = task.build_model()
        train = task.loss(model, first_batch(task), 0)[0]
        return train.item(), task.evaluate(model, first_batch(task, "val"))["loss"].item()

    plain, augmented = losses(), losses(**option)
    assert plain == losses() and plain[0] != augmented[0] and plain[1] == augmented[1]


def test_balanced_sampling(tmp_path):
    task = make_task(write_images(tmp_path, {"a": 100, "b": 10}), balanced_sampling=True)
    dataset = task.build_dataset("train")
    epochs = [task.epoch_indices(dataset, torch.Generator().manual_seed(n)) for n in range(20)]
    assert dataset.split.labels[torch.cat(epochs)].mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("classes", [5, 6])
def test_metrics(tmp_path, classes):
    task = make_task(write_images(tmp_path, dict.fromkeys("abcdef"[:classes], 2)))
    labels = torch.tensor([0, 0, 0, 1, classes - 1])
    always_in_order = -torch.arange(classes).expand(5, -1)
    sums = task.evaluate(lambda _: always_in_order, (first_batch(task)[0], labels))
    metrics = task.summarize(sums | {"samples": torch.tensor(5)})
    assert (metrics["top1"], metrics["balanced_accuracy"]) == (0.6, 1 / 3)
    assert metrics.get("top5") == (0.8 if classes > 5 else None)
    assert task.directions().keys() == metrics.keys()


def test_the_fingerprint_follows_the_data_and_not_its_place(tmp_path, images):
    def fingerprint(folder):
        return make_task(folder).splits["train"].fingerprint()

    copy = shutil.copytree(images, tmp_path / "copy")
    assert fingerprint(copy) == fingerprint(images)
    Image.new("RGB", (16, 16)).save(copy / "train/blue/0.png")
    assert fingerprint(copy) != fingerprint(images)


def test_the_task_and_its_data_pickle_for_spawned_workers(images):
    task = make_task(images, randaugment="rand-m9", mixup=1)
    dataset, collate = pickle.loads(pickle.dumps((task.build_dataset("train"), task.collate)))
    assert collate([dataset[0]])[0].shape == (1, 3, 16, 16)
