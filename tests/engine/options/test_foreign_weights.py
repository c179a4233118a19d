"""Weights from elsewhere meet this run's classes, input size and preprocessing."""

import re
import shutil

import pytest
import timm
import torch
import yaml
from timm.models.vision_transformer import checkpoint_filter_fn

from engine.options.init_from import load_weights
from support.projects import TEMPLATE, TINY, meta, rows, weights, write_images
from tasks.classification.settings import Settings
from tasks.classification.task import Classification
from utils.errors import UsageError


@pytest.fixture(autouse=True)
def keep_caches_out_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(data, file, **options):
    task = Classification(Settings(data=str(data), **options))
    model = task.build_model()
    load_weights(model, file, adapt=task.adapt_weights)
    return task, model


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("numbered"), dict.fromkeys(map(str, range(12)), 2))


@pytest.mark.parametrize("name", ["test_resnet", "compact_cnn"])
def test_a_head_without_names_meets_numbered_classes(numbered, tmp_path, name):
    torch.save(timm.create_model(name, num_classes=12).state_dict(), tmp_path / "w.pth")
    with pytest.raises(UsageError, match=r"(?s)'10' may come.*order natural.*order text"):
        load(numbered, tmp_path / "w.pth", model=name)
    task, _ = load(numbered, tmp_path / "w.pth", model=name, class_order="natural")
    assert task.classes == list(timm.data.ImageDataset(str(numbered)).reader.class_to_idx)
    assert load(numbered, tmp_path / "w.pth", model=name, class_order="text")[0].classes[2] == "10"


def test_a_runs_head_follows_its_classes(train, numbered, run, tmp_path):
    flags = [*TINY, "--task.data", numbered, "--steps", 3, "--ema_decay", 0.5]
    train(run, *flags, "--task.class_order", "natural").expect_clean()
    train(
        tmp_path / "next", *flags, "--init_from", run, "--stop_at", 1, "--optimizer.lr", 1e-12
    ).expect_clean()
    average = torch.load(run / "checkpoints/best/trainer.pt")["ema"]["head.weight"]
    as_text = sorted(range(12), key=str)
    torch.testing.assert_close(weights(tmp_path / "next")["head.weight"], average[as_text])


def test_a_hub_folder_brings_its_classes_and_its_preprocessing(train, images, run, tmp_path):
    source = timm.create_model("test_resnet", num_classes=3).eval()
    facts = {"input_size": (3, 72, 72), "mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    facts |= {"crop_pct": 0.6, "crop_mode": "squash", "interpolation": "bilinear"}
    names = ["red", "blue", "green"]
    timm.models._hub.save_for_hf(
        source, tmp_path / "hub", {"label_names": names}, safe_serialization=True, data_config=facts
    )
    flags = ["--task.model", "test_resnet", "--init_from", tmp_path / "hub", "--eval_at_start"]
    train(run, *flags, "--steps", 1, "--batch_size", 4).expect_clean()

    class_map = {name: number for number, name in enumerate(names)}
    dataset = timm.data.ImageDataset(
        str(images / "val"), class_map=class_map, transform=timm.data.create_transform(**facts)
    )
    inputs, labels = torch.utils.data.default_collate([dataset[n] for n in range(len(dataset))])
    loss = torch.nn.functional.cross_entropy(source(inputs), labels).item()
    assert rows(run)[0]["val/loss"] == pytest.approx(loss, rel=1e-3)
    settings = meta(run)["settings"]["task"]
    assert (settings["image_size"], settings["crop_pct"], settings["mean"]) == (
        72,
        0.6,
        [0.1, 0.2, 0.3],
    )


@pytest.mark.parametrize("size", [64, [32, 80]])
def test_a_position_embedding_is_resampled_as_by_timm(images, tmp_path, caplog, size):
    saved = timm.create_model("test_vit", num_classes=3, img_size=48).state_dict()
    torch.save(saved, tmp_path / "vit.pth")
    _, model = load(images, tmp_path / "vit.pth", model="test_vit", image_size=size)
    assert torch.equal(model.pos_embed, checkpoint_filter_fn(saved, model)["pos_embed"])
    assert "afresh" not in caplog.text


def test_an_oblong_position_embedding_keeps_its_rows(images, tmp_path):
    source = timm.create_model("test_vit", num_classes=3, img_size=(32, 64))
    timm.models._hub.save_for_hf(source, tmp_path, data_config={"input_size": (3, 32, 64)})
    _, model = load(images, tmp_path, model="test_vit", image_size=[64, 32])
    expected = timm.layers.resample_abs_pos_embed(
        torch.load(tmp_path / "pytorch_model.bin")["pos_embed"], [4, 2], [2, 4]
    )
    assert torch.equal(model.pos_embed, expected)


@pytest.mark.parametrize(
    ("key", "pack"),
    [
        ("state_dict_ema", lambda raw, ema: {"epoch": 3, "state_dict": raw, "state_dict_ema": ema}),
        (
            "model_ema",
            lambda raw, ema: {
                "model": raw,
                "model_ema": {"n_averaged": torch.tensor(9)}
                | {f"module.{k}": v for k, v in ema.items()},
            },
        ),
        (
            "state_dict.ema",
            lambda raw, ema: {
                "state_dict": {
                    f"{name}.{k}": v
                    for name, part in [("model", raw), ("ema", ema)]
                    for k, v in part.items()
                }
            },
        ),
    ],
)
def test_a_moving_average_in_a_file_is_taken(tmp_path, caplog, key, pack):
    caplog.set_level("INFO")
    raw, average, model = (torch.nn.Linear(2, 2) for _ in range(3))
    torch.save(pack(raw.state_dict(), average.state_dict()), tmp_path / "w.pth")
    load_weights(model, tmp_path / "w.pth")
    assert f"under {key} in" in caplog.text and torch.equal(model.weight, average.weight)
    advised = re.search(r"--init_key (\S+) takes the raw", caplog.text)[1]
    load_weights(model, tmp_path / "w.pth", advised)
    assert torch.equal(model.weight, raw.weight)
    with pytest.raises(UsageError, match="no tensors under nothing"):
        load_weights(model, tmp_path / "w.pth", "nothing")


@pytest.mark.slow
def test_a_micro_batch_too_small_for_batch_norm(train, run, tmp_path):
    flags = ["--task.model", "test_resnet", "--task.image_size", 16, "--steps", 1]
    flags += ["--batch_size", 2, "--micro_batch_size", 1]
    train(run, *flags, "--check").expect_mistake("--micro_batch_size", "--batch_norm frozen")
    train(run, *flags, ranks=2).expect_mistake("--micro_batch_size", "--batch_norm frozen")
    train(run, *flags, "--batch_norm", "frozen").expect_clean()
    train(tmp_path / "larger", *flags, "--micro_batch_size", 2).expect_clean()


def test_a_released_run_reads_its_folder_as_it_began(train, run, tmp_path):
    """A new run would take these tables, and so have other data."""
    fixtures = TEMPLATE / "tests/fixtures"
    shutil.copytree(fixtures / "release_1/classification/stopped", run, symlinks=True)
    data = shutil.copytree(fixtures / "version_1/images", tmp_path / "images")
    (data / "test.csv").write_text(
        "path,label\n"
        + "".join(f"{f.relative_to(data)},{f.parent.name}\n" for f in data.glob("train/*/0.png"))
    )
    train(run, "--task.data", data).expect()
    assert yaml.safe_load((run / "config.yaml").read_text())["task"]["layout"] == "folders"
    assert (
        "training leaves them out"
        in train(tmp_path / "new", *TINY, "--task.data", data, "--steps", 1).expect().output
    )


def test_the_key_that_a_message_names_is_enough(tmp_path):
    query, key, model = (torch.nn.Linear(2, 2) for _ in range(3))
    both = torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"query": query, "key": key})})
    torch.save({"state_dict": both.state_dict()}, tmp_path / "w.pth")
    with pytest.raises(UsageError, match=r"under query\. and key\."):
        load_weights(model, tmp_path / "w.pth")
    load_weights(model, tmp_path / "w.pth", "key")
    assert torch.equal(model.weight, key.weight)
