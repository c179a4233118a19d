"""A stop costs nothing, and neither does another number of processes."""

import json
import shutil
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest
import torch

from support.faults import in_evaluation, in_save, in_start_up, in_update, send
from support.projects import (
    EVERYTHING,
    TEMPLATE,
    TINY,
    assert_same_run,
    files,
    logged,
    meta,
    parameter_distance,
    rows,
    tensorboard_steps,
    trainer,
    weights,
    write_images,
)

VERSION_1 = TEMPLATE / "tests/fixtures/version_1"


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(None, []), (2, ["--precision", "fp16", "--optimizer.name", "sgd"]), (3, [])],
    ids=["alone", "2 ranks, fp16, sgd", "3 ranks"],
)
def test_every_kind_of_stop_ends_in_the_unbroken_run(train, resume, run, tmp_path, ranks, flags):
    def stop(fault, status, step, *flags):
        resume(run, *flags, ranks=ranks, before=[fault]).expect(status)
        assert meta(run)["step"] == step

    last = (ranks or 1) - 1
    train(tmp_path / "unbroken", *EVERYTHING, *flags, ranks=ranks).expect()
    train(run, *EVERYTHING, *flags, "--stop_at", 1, ranks=ranks).expect()
    stop(in_update(1, send(SIGINT)), 130, 2)
    stop(in_start_up(send(SIGUSR1, last)), 75, 2)
    stop(
        in_evaluation(send(SIGTERM)) if ranks is None else in_update(3, send(SIGTERM, last)), 143, 5
    )
    assert "val/loss" not in rows(run)[-1]
    stop(in_update(5, send(SIGKILL)), -SIGKILL, 8, "--num_workers", 2)
    stop(in_update(3, send(SIGUSR1, last)), 75, 11, "--num_workers", 0)
    stop(in_save(send(SIGTERM)), 143, 12)
    resume(run, ranks=ranks).expect()
    assert_same_run(run, tmp_path / "unbroken")
    assert tensorboard_steps(run, "train/loss") == [row["step"] for row in rows(run)]
    assert tensorboard_steps(run, "val/loss") == [5, 10, 15, 20]


def test_the_last_evaluation_is_run_again_if_it_was_interrupted(train, resume, run, tmp_path):
    flags = [*EVERYTHING, "--steps", 4, "--num_workers", 0]
    train(run, *flags, before=[in_evaluation(send(SIGUSR1))]).expect(75)
    resume(run).expect()
    train(tmp_path / "unbroken", *flags).expect()
    assert_same_run(run, tmp_path / "unbroken")


def test_any_number_of_processes_makes_the_same_updates(train, resume, tmp_path):
    flags = [*EVERYTHING, "--optimizer.name", "sgd", "--batch_size", 20, "--optimizer.lr", 0.02]
    for ranks in (1, 4):
        train(tmp_path / str(ranks), *flags, "--num_workers", 0, ranks=ranks).expect()
    train(tmp_path / "mixed", *flags, "--stop_at", 7, ranks=3).expect()
    resume(tmp_path / "mixed", "--stop_at", 13).expect()
    resume(tmp_path / "mixed", ranks=2).expect()
    for other in ("4", "mixed"):
        assert parameter_distance(tmp_path / "1", tmp_path / other) < 1e-5
        expected = [pytest.approx(row, abs=1e-5) for row in logged(tmp_path / "1")]
        assert logged(tmp_path / other) == expected
    resume(tmp_path / "4", "--steps", 30, ranks=6).expect_mistake("--micro_batch_size 1 or 2")


@pytest.mark.parametrize("counts", [{"red": 1}, {"red": 5, "green": 1, "blue": 7}], ids=str)
def test_evaluation_is_exact_on_three_ranks(train, images, tmp_path, counts):
    data = shutil.copytree(images / "train", tmp_path / "data/train").parent
    write_images(data / "val", counts, seed=1)
    flags = [
        *TINY,
        "--task.data",
        data,
        "--steps",
        1,
        "--optimizer.lr",
        1e-30,
        "--batch_norm",
        "frozen",
    ]
    results = []
    for ranks in (None, 3):
        train(tmp_path / str(ranks), *flags, ranks=ranks).expect()
        results.append({k: v for k, v in rows(tmp_path / str(ranks))[-1].items() if "val/" in k})
    assert results[0] == results[1] and results[0]["val/samples"] == sum(counts.values())


def test_looking_at_a_run_does_not_change_it(train, tmp_path):
    for every in (1, 99):
        flags = [flag for what in ("eval", "log", "save") for flag in (f"--{what}_every", every)]
        train(tmp_path / str(every), *EVERYTHING, "--steps", 8, *flags, ranks=2).expect()
    torch.testing.assert_close(weights(tmp_path / "1"), weights(tmp_path / "99"), rtol=0, atol=0)


def test_a_finished_run_stays_as_it_is_until_it_is_extended(train, resume, run):
    train(run, *TINY, "--steps", 4).expect()
    before = files(run)
    assert "has finished step 4" in resume(run).expect().output
    assert files(run) == before and not any(run.glob("logs/rank_1*"))
    output = resume(run, "--steps", 8, "--optimizer.lr", 0.5, "--log_every", 1).expect().output
    assert "steps: 4 -> 8" in output and "optimizer.lr: 0.001 -> 0.5" in output
    assert output.count("Changed setting") == 3
    assert next(row["train/lr"] for row in rows(run) if row["step"] == 5) == pytest.approx(0.25)


def test_what_a_resume_refuses_and_what_it_takes(train, resume, images, run, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    train(run, *TINY, "--task.data", data, "--epochs", 3, "--stop_at", 2).expect()
    data = data.rename(tmp_path / "moved")
    before = files(run)
    resume(run).expect_mistake("does not exist")
    fixed = {"--seed": 1, "--task.model": "resnet18", "--optimizer.name": "sgd", "--task.folds": 3}
    for flags in fixed.items():
        train(run, *flags).expect_mistake(flags[0], "--init_from")
    train(run, "--task.model_args", "{widths: [4, 4, 4]}").expect_mistake("--init_from")
    (data / "train/red/3.png").rename(data / "train/blue/99.png")
    resume(run, "--task.data", data).expect_mistake("train data has changed", "--init_from")
    assert files(run) == before

    changes = ["--batch_size", 24, "--ema_decay", 0.9, "--precision", "fp16", "--freeze", "stem"]
    train(run, *changes, "--init_from", tmp_path / "gone").expect()
    assert meta(run)["progress"]["position"] == 120  # the first whole step past 3 x 39
    assert torch.equal(trainer(run)["ema"]["stem.0.weight"], weights(run)["stem.0.weight"])


def test_a_newer_format_is_refused(train, resume, run):
    train(run, *TINY, "--steps", 4, "--save_every", 1, "--stop_at", 2).expect()
    (run / "checkpoints/latest/meta.json").write_text(json.dumps({"format_version": 3}))
    resume(run).expect_mistake("format 3", "newer code")


def test_a_version_1_run_resumes(train, run):
    shutil.copytree(VERSION_1 / "run", run, symlinks=True)
    assert "step_00000005" in train(run, "--task.data", VERSION_1 / "images").expect().output
    expected = [
        json.loads(line) for line in (VERSION_1 / "unbroken.jsonl").read_text().splitlines()
    ]
    assert logged(run) == [pytest.approx(row, rel=1e-3) for row in expected]
