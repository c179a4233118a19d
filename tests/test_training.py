"""What train.py does with each setting."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios

import pytest
import timm
import torch
import yaml

from support import faults
from support.processes import start_training
from support.projects import (
    TEMPLATE,
    TINY,
    generate,
    logged,
    meta,
    parameter_distance,
    rows,
    saved_steps,
    tensorboard_steps,
    trainer,
    weights,
)

QUESTIONS = json.loads((TEMPLATE / "cookiecutter.json").read_text())
ONE_ANSWER_CHANGED = [
    {name: value}
    for name in ("optimizer", "scheduler", "clip_mode", "weight_init", "precision", "parallel")
    for value in QUESTIONS[name][1:]
]
SGD = ["--optimizer.name", "sgd", "--optimizer.momentum", 0, "--optimizer.weight_decay", 0]


def test_the_first_run_learns_the_sample(tmp_path):
    project = generate(tmp_path, "--accept-hooks", "no")
    subprocess.run("git init -q && git -c user.name=a -c user.email=a commit -q --allow-empty -m a",
                   shell=True, cwd=project, check=True)  # fmt: skip
    output = start_training(project, ["--epochs", 5, "--device", "cpu"]).wait().expect().output
    run = project / "runs/run_1"
    last = rows(run)[-1]
    assert (last["step"], last["epoch"], last["val/samples"]) == (150, 5, 240)
    assert last["val/top1"] > 0.8 and last["val/top5"] > 0.9 and last["train/samples_per_s"] > 0
    assert [row["step"] for row in rows(run) if "val/loss" in row] == [30, 60, 90, 120, 150]
    assert tensorboard_steps(run, "train/loss") == list(range(10, 151, 10))
    for text in (output, (run / "run.log").read_text()):
        for fact in (torch.__version__, "#MACs", "fp32", "157,374", "runs/run_1", "step 150/150"):
            assert fact in text
        assert "micro-batch 32 x accumulation 1 x processes 1 = 32" in text
        assert "\r" not in text and "\033" not in text and "Warning" not in text
    start = json.loads((run / "starts.jsonl").read_text())
    assert re.fullmatch("[0-9a-f]{40}", start["git_commit"]) and start["command"]
    assert start["versions"]["timm"] == timm.__version__


@pytest.mark.cross_product
@pytest.mark.parametrize(
    "answers", [*ONE_ANSWER_CHANGED, {"optimizer": "sgd", "clip_mode": "agc"}], ids=str
)
def test_the_loss_falls_with_every_choice(tmp_path, images, run, answers):
    flags = ["--output_dir", run, "--task.data", images, "--device", "cpu", "--task.image_size", 8]
    flags += ["--steps", 24, "--log_every", 4, "--eval_every", 99, "--batch_size", 8]
    start_training(generate(tmp_path, **answers), flags).wait().expect()
    losses = [row["train/loss"] for row in rows(run)]
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(project, images, run):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 160))
    flags = [*TINY, "--output_dir", run, "--task.data", images, "--steps", 12, "--log_every", 2]
    command = [sys.executable, "train.py", *map(str, flags), "--eval_every", "6"]
    with subprocess.Popen(command, cwd=project, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a closed terminal ends
            while True:
                shown += os.read(reader, 4096)
    assert process.returncode == 0
    assert re.search(rb"\d+/12 \[\d\d:\d\d<\d\d:\d\d, .*loss [\d.]+ +samples_per_s", shown)
    assert b"grad_norm" not in shown and "grad_norm" in (run / "run.log").read_text()


def test_accumulation_makes_the_update_of_one_big_batch(train, tmp_path):
    flags = [*TINY, *SGD, "--steps", 3, "--batch_norm", "frozen", "--task.crop", "none"]
    for size in (12, 3):
        train(tmp_path / str(size), *flags, "--task.hflip", 0, "--micro_batch_size", size).expect()
    assert parameter_distance(tmp_path / "12", tmp_path / "3") < 1e-6
    assert logged(tmp_path / "12") == [pytest.approx(row) for row in logged(tmp_path / "3")]


def test_clipping_comes_after_unscaling_once_an_update(train, resume, run, tmp_path):
    flags = [*SGD, "--optimizer.lr", 1, "--scheduler.name", "constant", "--clip.threshold", 0.01]
    train(run, *TINY, *flags, "--precision", "fp16", "--steps", 8, "--save_every", 1).expect()
    before, after = weights(run, "step_00000007"), weights(run)
    keys = [key for key in before if key.endswith(("weight", "bias"))]
    moved = torch.cat([(after[key] - before[key]).flatten() for key in keys]).norm()
    assert moved.item() == pytest.approx(0.01, rel=1e-3)
    assert 0.01 < rows(run)[-1]["train/grad_norm"] < 100 and trainer(run)["scaler"]["scale"] > 100


def test_frozen_parts_and_rates_by_part(train, run):
    flags = ["--freeze", "stem", "--optimizer.lr_scales", "{stage1: 0, head: 3}"]
    train(run, *TINY, *flags, "--steps", 2, "--save_every", 1, ranks=2).expect()
    before, after = weights(run, "step_00000001"), weights(run)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert {key.partition(".")[0] for key in changed} == {"stage1", "stage2", "head"}
    assert not any(key.startswith("stage1") and key.endswith("weight") for key in changed)


def test_initialisation_spares_pretrained_and_loaded_weights(train, tmp_path):
    source = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(source, tmp_path, safe_serialization=True)
    flags = ["--steps", 1, "--optimizer.lr", 1e-12, "--optimizer.lr_scales", "{fc: 1}"]
    flags += ["--task.model", f"local-dir:{tmp_path}", "--task.image_size", 32, "--device", "cpu"]
    train(tmp_path / "a", *flags, "--task.pretrained", "--weight_init", "normal").expect()
    train(
        tmp_path / "b", *flags, "--init_from", tmp_path / "a", "--weight_init", "orthogonal"
    ).expect()
    tuned = weights(tmp_path / "a")
    assert tuned["fc.weight"].std() == pytest.approx(0.02, rel=0.2)
    body = {key: value for key, value in source.state_dict().items() if not key.startswith("fc.")}
    torch.testing.assert_close({key: tuned[key] for key in body}, body)
    assert parameter_distance(tmp_path / "a", tmp_path / "b") < 1e-9


def test_the_moving_average_is_what_is_evaluated(train, tmp_path):
    flags = [*TINY, "--steps", 2, "--save_every", 1, "--scheduler.name", "constant"]
    plain, averaged = tmp_path / "plain", tmp_path / "averaged"
    train(plain, *flags).expect()
    train(averaged, *flags, "--ema_decay", 0.25).expect()
    first, second = (weights(plain, f"step_0000000{n}")["head.weight"] for n in (1, 2))
    torch.testing.assert_close(trainer(averaged)["ema"]["head.weight"], first.lerp(second, 0.8))
    assert parameter_distance(plain, averaged) == 0
    assert rows(plain)[-1]["val/loss"] != rows(averaged)[-1]["val/loss"]


def test_batch_norm_is_reduced_or_broadcast(train, tmp_path):
    means = {}
    for mode, ranks, batch in [("reduce", 2, 8), ("broadcast", 2, 8), ("auto", None, 4)]:
        flags = ["--steps", 1, "--batch_size", batch, "--batch_norm", mode]
        train(tmp_path / mode, *TINY, *flags, ranks=ranks).expect()
        means[mode] = weights(tmp_path / mode)["stem.2.running_mean"]
    assert torch.equal(means["broadcast"], means["auto"])
    assert not torch.equal(means["reduce"], means["auto"])


def test_the_best_and_the_last_few_checkpoints_stay(train, run):
    flags = ["--steps", 9, "--eval_every", 1, "--keep_checkpoints", 2, "--optimizer.lr", 1e-9]
    train(run, *TINY, *flags, "--batch_norm", "frozen", "--best_metric", "val/top1").expect()
    assert saved_steps(run) == [1, 8, 9] and (meta(run, "best")["step"], meta(run)["step"]) == (
        1,
        9,
    )


def test_saved_settings_repeat_the_run(project, train, run, tmp_path):
    train(
        run, *TINY, "--steps", 6, "--seed", 3, "--best_metric", "loss", "--eval_every", 2
    ).expect()
    best = min(rows(run), key=lambda row: row["val/loss"])
    assert meta(run, "best")["step"] == best["step"]
    start_training(
        project, ["--config", run / "config.yaml", "--output_dir", tmp_path / "b"]
    ).wait()
    assert logged(tmp_path / "b") == logged(run)


def test_a_shrunk_micro_batch_is_saved_and_another_rank_can_log(train, run):
    flags = ["--steps", 1, "--device", "cpu", "--logger_rank", 1]
    assert "shrinks from 32 to 16" in train(run, *flags, ranks=2).expect().output
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert (saved["micro_batch_size"], saved["parallel"], saved["num_workers"]) == (
        16,
        "auto",
        "auto",
    )
    assert "step 1/1" in (run / "logs/rank_1.log").read_text() and len(rows(run)) == 1


def test_curves_are_flushed_at_every_save(train, run):
    flags = ["--steps", 9, "--log_every", 1, "--save_every", 2, "--eval_every", 9]
    train(run, *TINY, *flags, before=[faults.in_update(3, faults.send(9))]).expect(-9)
    assert tensorboard_steps(run, "train/loss") == [1, 2]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--optimiser.lr", 1], "'optimizer.lr'"),
        (["--task.model", "resnet_18"], "'resnet18'"),
        (["--freeze", "stage3"], "stage2"),
        (["--optimizer.lr_scales", "{haed: 2}"], "'head'"),
        (["--best_metric", "top_1"], "'top1'"),
        (["--batch_size", 10], "--batch_size 8 or 12"),
        (["--micro_batch_size", 12], "--micro_batch_size 4 or 6"),
        (["--parallel", "dp"], "--parallel ddp"),
        (["--batch_norm", "sync", "--batch_size", 8], "needs GPUs"),
    ],
    ids=str,
)
def test_a_mistake_gives_one_message_and_leaves_nothing(train, run, flags, advice):
    train(run, *TINY, *flags, ranks=2).expect_mistake(advice)
    assert not run.exists()


def test_asking_for_a_missing_gpu_fails(train, run):
    train(run, "--device", "cuda:99").expect_mistake("cuda:99")


def test_an_unreadable_image_is_named_from_inside_a_worker(train, images, run, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "val/red/2.png").write_bytes(b"")
    train(
        run, *TINY, "--task.data", data, "--num_workers", 1, "--unreadable", "stop"
    ).expect_mistake("val/red/2.png")
