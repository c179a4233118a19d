"""evaluate.py, predict.py and export.py, on runs that have left their data behind."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import onnxruntime
import pytest
import safetensors
import timm
import torch
from PIL import Image

from support.projects import TINY, meta, rows, script, weights, write_images
from support.texts import TINY_GPT, TINY_HF, prose

pytestmark = pytest.mark.xdist_group("after training")
CLASSES = ["=1+1", "green", "red"]


def last_json(result):
    return json.loads(result.expect().output.splitlines()[-1])


def best_row(run):
    return next(row for row in rows(run) if row["step"] == meta(run)["progress"]["best_step"])


@pytest.fixture(scope="module")
def moved(train, tmp_path_factory):
    """A run on class folders, after both were moved, and the run's links lost on the way."""
    folder = tmp_path_factory.mktemp("moved")
    data = write_images(folder / "old", {"red": 20, "green": 20, "=1+1": 20})
    flags = ["--steps", 40, "--eval_every", 10, "--ema_decay", 0.5, "--optimizer.lr", 0.02]
    train(folder / "run", *TINY, *flags, "--task.data", data, "--task.val_fraction", 0.2).expect()
    data.rename(folder / "data")
    shutil.copytree(
        folder / "run", folder / "copy", ignore=shutil.ignore_patterns("best", "latest")
    )
    assert best_row(folder / "run")["step"] < 40 and best_row(folder / "run")["val/top1"] == 1
    return folder


def test_evaluation_repeats_the_best_row_on_any_ranks(project, moved):
    evaluate = partial(script, project, "evaluate.py", moved / "copy")
    evaluate().expect_mistake("old does not exist", "If it has moved")
    for ranks in (None, 3):
        found = last_json(evaluate("--task.data", moved / "data", ranks=ranks))
        for key in ("loss", "top1", "samples"):
            assert found[key] == pytest.approx(best_row(moved / "run")[f"val/{key}"], rel=1e-6)
    raw = last_json(evaluate("--weights", "model", "--task.data", moved / "data"))
    assert raw["loss"] != pytest.approx(found["loss"], rel=1e-3)
    evaluate("--split", "test", "--task.data", moved / "data").expect_mistake("has no test split")


def test_other_data_is_scored_whole_and_by_class_name(project, moved, tmp_path):
    shutil.copytree(moved / "data/red", tmp_path / "test/red")
    for name in ("0.png", "1.png"):
        shutil.copy(moved / "data/green" / name, tmp_path / f"test/red/mislabelled {name}")
    flags = ["--output", tmp_path / "pictures", "--task.data", tmp_path / "test"]
    flags += ["--task.overlap", "keep"]
    found = last_json(result := script(project, "evaluate.py", moved / "copy", *flags))
    assert "Scoring all of the data" in result.output
    assert (found["samples"], found["top1"]) == (22, 20 / 22)
    assert found["classes"] == {
        "=1+1": {"precision": None, "recall": None, "samples": 0},
        "green": {"precision": 0, "recall": None, "samples": 0},
        "red": {"precision": 1, "recall": 20 / 22, "samples": 22},
    }
    picture = np.asarray(Image.open(tmp_path / "pictures/other_confusion.png").convert("L"))
    cells = picture[50 + 4 :: 44, -10 - 3 * 44 + 4 :: 44][:3, :3]  # a corner of each
    assert (cells[:2] == 255).all() and cells[2, 2] < cells[2, 1] < cells[2, 0] == 255
    shutil.rmtree(tmp_path / "pictures")
    flags = ["--split", "test", "--task.data", tmp_path, "--task.overlap", "keep"]
    assert last_json(script(project, "evaluate.py", moved / "copy", *flags)) == found


@pytest.mark.slow
def test_evaluation_under_torchrun(project, moved):
    command = ["scripts/torchrun.sh", "evaluate.py", moved / "run", "--task.data", moved / "data"]
    output = subprocess.check_output(command, cwd=project, env=os.environ | {"NPROC": "2"})
    assert json.loads(output)["samples"] == rows(moved / "run")[-1]["val/samples"]


def test_predictions_go_on_past_a_broken_file_and_stay_text(project, moved, tmp_path):
    predict = partial(script, project, "predict.py", moved / "copy")
    photos = shutil.copytree(moved / "data", tmp_path / "photos")
    (photos / "red/broken.jpg").touch()
    (photos / "notes.txt").touch()
    result = predict(photos, tmp_path / "gone.png", "--output", tmp_path / "out.csv").expect()
    assert all(word in result.output for word in ("broken.jpg", "gone.png", "60 prediction(s)"))
    table = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert list(table[0]) == ["path", "label", "probability"] and len(table) == 60
    assert {row["label"] for row in table} == {"'=1+1", "green", "red"}
    assert sum(row["path"].split("/")[-2] == row["label"].lstrip("'") for row in table) >= 57

    predict(photos, "--output", tmp_path / "out.csv").expect_mistake("exists already")
    predict(photos / "red/broken.jpg", "--output", tmp_path / "no.csv").expect_mistake("none of")
    predict(table[0]["path"], "--top_k", 2, "--output", tmp_path / "out.jsonl").expect()
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row["label"] == "=1+1" and len(row["top"]) == 2
    assert row["probability"] == pytest.approx(float(table[0]["probability"]), abs=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "out.jsonl", "photos"]

    shutil.copy(photos / "red/0.png", photos / "@sum.png")
    command = [sys.executable, project / "predict.py", moved / "copy", "@sum.png"]
    printed = subprocess.run(command, cwd=photos, capture_output=True, text=True).stdout
    assert [row[:2] for row in csv.reader(io.StringIO(printed))] == [
        ["path", "label"],
        ["'@sum.png", "red"],
    ]


def test_exports_classify_from_their_own_facts(project, moved, tmp_path):
    for kind in ("safetensors", "pt2", "onnx"):
        flags = ["--format", kind, "--output", tmp_path / f"m.{kind}"]
        script(project, "export.py", moved / "copy", *flags).expect_clean()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    program = torch.export.load(tmp_path / "m.pt2", extra_files=(extra := {"facts": ""}))
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        facts = json.loads(file.metadata()["facts"])
        assert set(file.keys()) == set(weights(moved / "run"))
    assert facts == json.loads(extra["facts"]) and facts["classes"] == CLASSES
    assert facts == json.loads(session.get_modelmeta().custom_metadata_map["facts"])
    prepare = timm.data.create_transform(**facts["preprocessing"])
    for number, name in enumerate(CLASSES):
        batch = prepare(Image.open(moved / "data" / name / "3.png"))[None]
        assert session.run(None, {"input": batch.numpy()})[0].argmax() == number
        assert program.module()(batch).argmax() == number


def test_a_run_that_starts_from_an_export_takes_its_input_along(project, train, moved, run):
    file = run.with_name("m.safetensors")
    script(
        project, "export.py", moved / "copy", "--format", "safetensors", "--output", file
    ).expect()
    other = write_images(run.with_name("other"), {"a": 9, "b": 9}, size=(24, 24), mode="L")
    flags = ["--steps", 1, "--task.data", other, "--task.cache_side", 12]
    assert "will be blurred" in train(run, *TINY, *flags, "--init_from", file).expect().output
    ours, theirs = (meta(folder)["settings"]["task"] for folder in (run, moved / "run"))
    assert all(ours[key] == theirs[key] for key in ("image_size", "channels", "mean", "std"))


def _spoil_what_is_loaded_back():
    import safetensors.torch

    load = safetensors.torch.load_file
    safetensors.torch.load_file = lambda path: {k: v * 1.1 for k, v in load(path).items()}


def _without_onnx():
    sys.modules["onnxscript"] = None


def test_an_export_that_cannot_be_or_is_wrong_leaves_nothing(project, moved, tmp_path):
    def export(kind, *before):
        flags = ["--format", kind, "--output", tmp_path / "out"]
        return script(project, "export.py", moved / "copy", *flags, before=before)

    export("hub").expect_mistake("--format hub", "CompactCNN")
    result = export("onnx", _without_onnx).expect_mistake()
    assert result.output.count("pip install onnx onnxscript onnxruntime") == 1
    assert "not kept" in export("safetensors", _spoil_what_is_loaded_back).expect(1).output
    assert not list(tmp_path.iterdir())


def test_a_timm_model_goes_to_a_hub_folder(project, train, run, tmp_path):
    flags = ["--task.model", "test_vit", "--task.image_size", 32, "--task.channels", 1]
    train(run, *flags, "--steps", 2, "--device", "cpu").expect()
    script(
        project, "export.py", run, "--format", "hub", "--output", tmp_path / "hub"
    ).expect_clean()
    model = timm.create_model(f"local-dir:{tmp_path}/hub", pretrained=True)
    torch.testing.assert_close(model.state_dict(), weights(run, "best"))
    assert model.pretrained_cfg["label_names"] == ["blue", "green", "red"]
    assert (
        not {"tag", "license"}
        & json.loads((tmp_path / "hub/config.json").read_text())["pretrained_cfg"].keys()
    )
    found = timm.data.resolve_model_data_config(model)
    assert (*found["input_size"], *found["mean"]) == (
        1,
        32,
        32,
        *meta(run)["settings"]["task"]["mean"],
    )


@pytest.mark.cross_product
@pytest.mark.parametrize("kind", ["gpt", "pretrained"])
def test_a_language_model(text_project, train_text, hf_model, run, tmp_path, kind):
    flags = [*TINY_GPT, "--task.tokenizer", "characters"]
    flags = flags if kind == "gpt" else [*TINY_HF, "--task.model", hf_model]
    (data := tmp_path / "old.txt").write_text(prose(2000))
    train_text(run, *flags, "--task.data", data).expect()
    use = partial(script, text_project)
    assert last_json(use("evaluate.py", run))["loss"] == pytest.approx(best_row(run)["val/loss"])
    data.unlink()
    (other := tmp_path / "other.txt").write_text("the cat sees a dog " * 60)
    assert last_json(use("evaluate.py", run, "--task.data", other))["tokens"] >= 300

    def write(*flags):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        use("predict.py", run, "the cat", "--length", 20, "--output", file, *flags).expect()
        return json.loads(file.read_text())["completion"]

    assert write() == write() != write("--seed", 1)
    for form in ("safetensors", "pt2", "onnx"):
        use("export.py", run, "--format", form, "--output", tmp_path / form).expect_clean()
    result = use("export.py", run, "--format", "hub", "--output", tmp_path / "hub")
    if kind == "gpt":
        result.expect_mistake("--format hub", "gpt on characters")
        return
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hub")
    model, prompt = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "hub"),
        tokenizer("the cat", return_tensors="pt"),
    )
    greedy = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=20)[0], skip_special_tokens=True
    )
    assert greedy == "the cat" + write("--temperature", 0)


def test_the_custom_task(custom_project, run, tmp_path):
    use = partial(script, custom_project)
    use("train.py", "--output_dir", run, "--device", "cpu", "--epochs", 5).expect()
    assert last_json(use("evaluate.py", run, "--split", "test"))["samples"] == 512
    output = use("predict.py", run / "checkpoints/latest", "0,1,1,1,0,0,0,0", "1,2").expect().output
    (row,) = (line for line in output.splitlines() if line.startswith('"0,1'))
    assert float(row.rpartition(",")[2]) == pytest.approx(2, abs=0.5) and "not 8 numbers" in output
    use("export.py", run, "--format", "pt2", "--output", tmp_path / "m.pt2").expect_clean()
    use("evaluate.py", run, "--weights", "ema").expect_mistake("no moving average")
    use("evaluate.py", tmp_path).expect_mistake("neither a checkpoint nor a run")
