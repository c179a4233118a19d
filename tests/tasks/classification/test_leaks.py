"""No figure is of images that the weights were trained on, and the model sees what is there."""

import json
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin
from safetensors import safe_open

from support.data_sets import put
from support.projects import TEMPLATE, TINY, rows, script, write_images
from tasks.classification.audit import audit_images
from tasks.classification.decoding import read_image
from tasks.classification.holdout import hold_out
from tasks.classification.settings import Settings
from tasks.classification.task import Classification
from utils.errors import UsageError

COPIES = {
    "identical": lambda file, to: shutil.copy(file, f"{to}.png"),
    "encoded anew": lambda file, to: Image.open(file).save(f"{to}.jpg", quality=80),
    "mirrored": lambda file, to: ImageOps.mirror(Image.open(file)).save(f"{to}.png"),
    "enlarged": lambda file, to: Image.open(file).resize((64, 64)).save(f"{to}.png"),
}


def write_splits(folder, copies, copy=COPIES["identical"]):
    write_images(folder / "train", {"a": 20, "b": 20}, size=(32, 32))
    write_images(folder / "val", {"a": 10, "b": 10}, size=(32, 32), seed=1)
    for file in sorted(folder.glob("val/*/*"))[:copies]:
        copy(file, folder / "train" / file.parent.name / f"copy{file.stem}")
    return folder


def start(data, **settings):
    task = Classification(Settings(data=str(data), **settings))
    task.build_dataset("train")
    return task


@pytest.mark.parametrize("kind", COPIES)
def test_a_few_copies_are_left_out_and_many_stop_the_run(read_data, tmp_path, kind):
    few = read_data(write_splits(tmp_path / "few", 2, COPIES[kind]))
    assert few.sizes == {"train": 40, "val": 20} and "2 of the 20 val images" in few.report
    stop = read_data.stops(
        write_splits(tmp_path / "many", 20, COPIES[kind]), says="20 of the 20 val.*drop.*keep"
    )
    assert not any("copy" in name for name in stop.again("--task.overlap=drop").labels("train"))
    assert stop.again("--task.overlap=keep").sizes["train"] == 60


def test_a_run_compares_a_sample_and_check_compares_all(read_data, tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.classification.data_checks.copies.IMAGES_COMPARED", 2)
    assert read_data(write_splits(tmp_path / "same", 2)).sizes["train"] == 40
    data = read_data(write_splits(tmp_path / "mirrored", 1, COPIES["mirrored"]))
    (problem,) = audit_images(data.settings)
    assert data.sizes["train"] == 41 and "--task.overlap drop" in problem
    assert not list(audit_images(data.again("--task.overlap", "drop").settings))
    assert "Looking for copies" not in data.again().report


def test_blank_images_and_the_mirror_images_of_another_class_are_no_copies(read_data, tmp_path):
    write_splits(tmp_path, 0)
    for file in list(tmp_path.glob("val/a/*")):
        COPIES["mirrored"](file, tmp_path / f"train/b/other{file.stem}")
    for split in ("train", "val"):
        for number in range(5):
            Image.new("RGB", (32, 32)).save(tmp_path / f"{split}/a/empty{number}.png")
    assert read_data(tmp_path).sizes == {"train": 55, "val": 25}


def test_val_may_not_be_the_test_split(read_data, tmp_path):
    shutil.copytree(write_splits(tmp_path, 0) / "val", tmp_path / "test")
    read_data.stops(tmp_path, says="20 of the 20 test images are in val too")


def test_identical_files_stay_on_one_side(read_data, tmp_path):
    write_images(tmp_path, {"a": 30, "b": 30})
    for file in list(tmp_path.glob("*/*")):
        shutil.copy(file, file.with_stem(f"z{file.stem}"))
    data = read_data(tmp_path)
    val = set(data.splits["val"].names())
    assert sum(data.sizes.values()) == 120 and len(val) == 2 * sum("z" in name for name in val)


@given(st.lists(st.integers(0, 3), max_size=80), st.integers(0, 40), st.floats(0.05, 0.3))
def test_new_images_bring_no_old_one_into_validation(labels, new, fraction):
    labels = np.array([0, 1, 2, 3] * 8 + labels)
    old = max(32, len(labels) - new)
    before, after = (hold_out(labels[:n], np.arange(n), fraction, 0) for n in (old, len(labels)))
    assert not (after[:old] & ~before).any() and set(labels[after]) == {0, 1, 2, 3}


def test_no_script_scores_what_the_weights_were_trained_on(project, train, resume, tmp_path):
    data, run = write_images(tmp_path / "data", {"a": 40, "b": 40}), tmp_path / "run"
    flags = [*TINY, "--task.data", data, "--steps", 1]
    train(run, *flags).expect()
    trained_on = "the weights were trained on"
    script(project, "evaluate.py", run, "--task.split_seed", 1).expect_mistake(trained_on)
    moved = shutil.copytree(data, tmp_path / "moved")
    assert "run's own data" in script(project, "evaluate.py", run, "--task.data", moved).output
    (moved / "a").rename(moved / "A")
    renamed = ["--task.data", moved, "--task.label_map", "{A: a}"]
    script(project, "evaluate.py", run, *renamed).expect_mistake(trained_on)

    put(data, [f"a/new{number}.png" for number in range(10)])
    child = tmp_path / "child"
    train(child, *flags, "--init_from", run, "--task.folds", 2).expect_mistake(trained_on)
    train(child, *flags, "--init_from", run).expect_clean()

    # Of the same size, as a mask or a BMP would be.
    for file in data.glob("b/*"):
        file.write_bytes(file.read_bytes()[:-1] + b"!")
    resume(child, "--steps", 2).expect_mistake("data has changed")
    script(project, "evaluate.py", child).expect_mistake("no longer what the run had")
    script(project, "evaluate.py", child, "--accept_changes").expect()


def test_the_fingerprint_covers_every_file(read_data, tmp_path):
    data = write_images(tmp_path / "data", {"a": 100, "b": 100})
    train = read_data(data).splits["train"]
    copy = read_data(shutil.copytree(data, tmp_path / "copy")).splits["train"]
    assert copy.fingerprint() == train.fingerprint()
    unseen = train.path(min(set(range(len(train))) - set(train.spread(32))))
    Image.open(unseen).rotate(90).save(unseen)
    assert read_data(data).splits["train"].fingerprint() != train.fingerprint()


def test_the_weights_of_a_released_run_are_not_scored_on_another_hold_out(train, run, tmp_path):
    parent = TEMPLATE / "tests/fixtures/release_1/classification/finished"
    data = shutil.copytree(TEMPLATE / "tests/fixtures/version_1/images/train", tmp_path / "data")
    flags = [*TINY, "--steps", 1, "--task.data", data, "--init_from", parent]
    train(run, *flags).expect_mistake("was validated on other samples", "--task.overlap keep")


def write_scans(folder, convert, low, suffix="png"):
    generator = np.random.RandomState(0)
    for name, shift in [("dim", 0), ("bright", 50)]:
        (folder / name).mkdir(parents=True)
        for number in range(20):
            values = low + shift + generator.randint(0, 50, (16, 16))
            Image.fromarray(convert(values)).save(folder / f"{name}/{number}.{suffix}")
    return folder


@pytest.mark.parametrize(
    ("convert", "low", "suffix"),
    [(np.uint16, 20, "png"), (np.uint16, 31000, "png"), (np.float32, -1000, "tif")],
)
def test_deep_images_are_scaled_by_the_datas_range(tmp_path, convert, low, suffix):
    task = start(write_scans(tmp_path, convert, low, suffix))
    assert task.settings.pixel_range == [low, low + 99]
    split = task.splits["val"]
    values = np.asarray(Image.open(split.path(0)), float)
    assert np.abs(split.read(0)[..., 0] - (values - low) * 255 / 99).max() <= 0.51


def test_all_16_bits_of_a_colour_are_read(tmp_path):
    values = np.random.RandomState(0).randint(0, 256, (5, 7, 3))
    lines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    with (tmp_path / "a.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 7, 5, 16, 2, 0, 0, 0))
        PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(lines))
        PngImagePlugin.putchunk(file, b"IEND", b"")
    assert np.array_equal(read_image(tmp_path / "a.png", pixel_range=[0, 255]), values)


def test_the_range_travels_with_the_run_and_its_export(project, train, run, tmp_path):
    data = write_scans(tmp_path / "data", np.uint16, 20)
    train(run, *TINY, "--task.data", data, "--steps", 30, "--optimizer.lr", 0.02).expect_clean()
    assert rows(run)[-1]["val/top1"] == 1
    files = [data / "dim/0.png", data / "bright/0.png"]
    script(project, "predict.py", run, *files, "--output", tmp_path / "a.csv").expect()
    lines = (tmp_path / "a.csv").read_text().splitlines()[1:]
    assert [line.split(",")[1] for line in lines] == ["dim", "bright"]
    output = tmp_path / "a.safetensors"
    script(project, "export.py", run, "--format", "safetensors", "--output", output).expect()
    with safe_open(output, "numpy") as export:
        assert json.loads(export.metadata()["facts"])["pixel_range"] == [20, 119]


def test_many_blank_or_unreadable_images_stop_a_run(tmp_path):
    data = write_scans(tmp_path / "scans", np.uint16, 20)
    with pytest.raises(UsageError, match=r"(?s)are blank.*--task\.as_is blank"):
        start(data, pixel_range=[0, 65535])
    start(data, pixel_range=[0, 65535], as_is=["blank"])

    files = sorted(write_splits(tmp_path / "photos", 0).glob("train/*/*"))
    files[0].write_bytes(b"")
    start(tmp_path / "photos")
    for file in files[::2]:
        file.write_bytes(b"")
    with pytest.raises(UsageError, match=r"(?s)20 of 40 .* unreadable.*as_is unreadable"):
        start(tmp_path / "photos")


@pytest.mark.parametrize(
    ("classes", "stops"),
    [
        (["left", "right"], True),
        (["Turn_Left", "Turn_Right", "stop"], True),
        (["clockwise", "counter-clockwise"], True),
        (["right whale", "wildebeast"], False),
    ],
)
def test_classes_that_the_flip_would_mix_up(tmp_path, classes, stops):
    write_images(tmp_path, dict.fromkeys(classes, 4))
    start(tmp_path, hflip=0 if stops else None)
    if stops:
        with pytest.raises(UsageError, match=r"--task\.hflip 0"):
            start(tmp_path)


def test_an_auxiliary_output_is_trained_and_not_scored(images):
    task = start(images)
    model = task.build_model()
    main = model.forward
    model.forward = lambda x: (main(x), 2 * main(x) if model.training else None)
    batch = task.collate([task.build_dataset("val")[n] for n in range(4)])
    loss, terms = task.loss(model.train(), batch, 0)
    logits = main(task.normalize(batch[0]))
    own, extra = (F.cross_entropy(x, batch[1], reduction="sum") for x in (logits, 2 * logits))
    torch.testing.assert_close([loss, terms["auxiliary_loss"]], [own + 0.4 * extra, extra])
    assert task.evaluate(model.eval(), batch)["seen"].sum() == 4
