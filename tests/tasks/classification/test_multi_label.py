"""Multi-label classification, class weights, and inputs that are not square."""

import csv
import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

from support.data_sets import put
from support.projects import TINY, rows, script, write_images
from tasks.classification import multi_label
from tasks.classification.settings import Settings
from tasks.classification.task import Classification
from tasks.classification.transforms import BatchAugment
from utils.errors import UsageError

TAGS = ["blue", "green", "red"]


def of_sklearn(truth, scores, guessed):
    return {
        "map": metrics.average_precision_score(truth, scores),
        "auroc": metrics.roc_auc_score(truth, scores),
        "f1": metrics.f1_score(truth, guessed, average="macro"),
        "micro_f1": metrics.f1_score(truth, guessed, average="micro"),
    }


def summarize(logits, truth):
    totals = {"logits": logits, "has_tag": truth, "loss": torch.tensor(0), "samples": len(truth)}
    return {key: value for key, value in multi_label.summarize(totals).items() if key != "loss"}


@given(st.integers(0, 1000), st.integers(2, 50), st.sampled_from([1, 3, 1000]))
def test_metrics_are_those_of_scikit_learn_also_with_ties(seed, samples, levels):
    torch.manual_seed(seed)
    logits = (torch.randn(samples, 3) * levels).round()
    truth = torch.rand(samples, 3) < 0.3
    truth[0], truth[1] = True, False
    expected = of_sklearn(truth, logits, logits > 0)
    assert summarize(logits, truth) == pytest.approx(expected, abs=1e-12)
    with_absent_tag = summarize(F.pad(logits, (0, 1), value=-1), F.pad(truth, (0, 1)))
    assert with_absent_tag == pytest.approx(expected, abs=1e-12)


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Each tag brightens its channel."""
    folder, generator = tmp_path_factory.mktemp("tagged"), np.random.RandomState(0)
    truth = generator.rand(83, 3) < 0.4
    for n, marks in enumerate(truth):
        pixels = generator.randint(0, 200, (12, 20, 3)) + 12 * marks[::-1]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{n}.png")
    lines = [f"{n},{' '.join(np.compress(marks, TAGS))}" for n, marks in enumerate(truth)]
    put(folder, {"train.csv": ["id,tags", *lines[:60]], "val.csv": ["id,tags", *lines[60:]]})
    return folder, truth[60:]


def test_tags_from_training_to_export(train, project, tagged, run, tmp_path):
    folder, truth = tagged
    flags = [*TINY, "--task.data", folder, "--task.label_separator", "space", "--steps", 40]
    flags += ["--task.image_size", "12,20", "--task.class_weights", "balanced", "--eval_every", 40]
    flags += ["--optimizer.lr", 0.01]
    train(run, *flags, "--check").expect_clean()
    train(run, *flags, "--task.mixup", 0.2, ranks=3).expect_clean()

    files = [folder / f"{n}.png" for n in range(60, 83)]
    script(project, "predict.py", run, *files, "--output", tmp_path / "tags.csv").expect_clean()
    predicted = list(csv.DictReader((tmp_path / "tags.csv").read_text().splitlines()))
    scores = np.array([[float(row[f"p_{tag}"]) for tag in TAGS] for row in predicted])
    guessed = [[tag in row["labels"].split() for tag in TAGS] for row in predicted]
    expected = of_sklearn(truth, scores, guessed)
    assert np.array_equal(guessed, scores > 0.5) and expected["auroc"] > 0.7
    assert {key: rows(run)[-1][f"val/{key}"] for key in expected} == pytest.approx(expected)
    scored = json.loads(
        script(project, "evaluate.py", run, ranks=2).expect().output.splitlines()[-1]
    )
    assert {key: scored[key] for key in expected} == pytest.approx(expected)
    assert scored["classes"]["red"]["samples"] == truth[:, 2].sum()

    script(project, "export.py", run, "--format", "pt2", "--output", tmp_path / "m.pt2").expect()
    model = torch.export.load(tmp_path / "m.pt2", extra_files=(extra := {"facts": ""})).module()
    facts = json.loads(extra["facts"])
    prepare = timm.data.create_transform(**facts["preprocessing"])
    outputs = model(torch.stack([prepare(Image.open(file)) for file in files]))
    assert facts["multi_label"] and facts["classes"] == TAGS
    assert outputs.sigmoid().detach().numpy() == pytest.approx(scores, abs=1e-4)


def test_mixup_mixes_tags_as_it_mixes_images():
    tags = torch.eye(5)
    np.random.seed(0)
    images, targets = BatchAugment(Settings(mixup=5), 5)(tags[:, :, None, None].clone(), tags)
    torch.testing.assert_close(images.flatten(1), targets)
    assert not torch.equal(targets, tags)


@pytest.mark.parametrize(
    ("stated", "weights"),
    [("balanced", [2 / 3, 2]), ({"b": 5}, [1, 5]), ([0.5, 3], [0.5, 3])],
    ids=str,
)
def test_class_weights_weigh_the_training_loss_alone(tmp_path, stated, weights):
    write_images(tmp_path / "train", {"a": 9, "b": 3})
    write_images(tmp_path / "val", {"a": 1, "b": 1}, seed=1)
    task = Classification(Settings(data=str(tmp_path), class_weights=stated))
    model, batch = task.build_model().eval(), task.collate([*task.build_dataset("val")])
    each = F.cross_entropy(model(task.normalize(batch[0])), batch[1], reduction="none")
    torch.testing.assert_close(task.loss(model, batch, 0)[0], each @ torch.tensor(weights).float())
    torch.testing.assert_close(task.evaluate(model, batch)["loss"], each.sum())


@pytest.mark.parametrize(
    ("stated", "words"), [({"rde": 2}, "Did you mean 'red'"), ([1], "1 values")]
)
def test_class_weights_must_fit_the_classes(images, stated, words):
    with pytest.raises(UsageError, match=words):
        Classification(Settings(data=str(images), class_weights=stated)).build_model()


@pytest.mark.parametrize("crop", ["resized", "padded", "none"])
@pytest.mark.parametrize(("model", "mode"), [("test_vit", "center"), ("compact_cnn", "squash")])
def test_an_oblong_input(tmp_path, crop, model, mode):
    write_images(tmp_path, {"a": 3, "b": 3}, size=(90, 70))
    options = {"image_size": [32, 64], "crop": crop, "crop_mode": mode, "randaugment": "rand-m5"}
    task = Classification(Settings(model=model, data=str(tmp_path), **options))
    for split in ("train", "val"):
        dataset = task.build_dataset(split)
        batch = task.normalize(task.collate([dataset[0], dataset[1]])[0])
        assert batch.shape == (2, 3, 32, 64) and task.build_model()(batch).shape == (2, 2)
    by_timm = timm.data.create_transform(**task.inputs.for_timm())(
        Image.open(dataset.split.path(0))
    )
    torch.testing.assert_close(batch[0], by_timm, atol=1e-5, rtol=0)
