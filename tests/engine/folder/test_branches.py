"""Going back: branches, milestones and rollback."""

import json
import os
import shutil
from signal import SIGKILL

import pytest

from support.faults import before_call, send
from support.processes import start_training
from support.projects import (
    EVERYTHING,
    assert_same_run,
    files,
    logged,
    meta,
    rows,
    saved_steps,
    tensorboard_steps,
)

pytestmark = pytest.mark.xdist_group("branches")


@pytest.fixture(scope="module")
def parent(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("parent") / "run"
    flags = ["--keep_every", 7, "--keep_checkpoints", 1, "--best_metric", "loss"]
    train(run, *EVERYTHING, *flags, "--num_workers", 0, ranks=2).expect()
    return run


@pytest.fixture
def branch(resume, parent, run):
    def branch(*flags, step=7, **options):
        checkpoint = parent / f"checkpoints/step_{step:08d}"
        return resume(run, "--branch_from", checkpoint, *flags, **options)

    return branch


def test_milestones_are_kept(parent):
    assert saved_steps(parent) == sorted({7, 14, 20, meta(parent, "best")["step"]})


def test_a_branch_with_no_flag_is_its_parent_even_across_kills(branch, parent, run):
    before = files(parent)
    kill = before_call("engine.folder.opening._copy", 1, send(SIGKILL))
    branch(before=[kill]).expect(-SIGKILL)
    branch("--stop_at", 9, ranks=2).expect()
    branch(ranks=2).expect()  # the same command again, as in a requeued job
    assert_same_run(run, parent)
    assert tensorboard_steps(run, "train/loss") == [row["step"] for row in rows(parent)]
    origin = {"checkpoint": str(parent / "checkpoints/step_00000007"), "step": 7}
    assert meta(run)["history"]["parent"] == origin and files(parent) == before


def test_flags_go_over_the_checkpoints_settings(branch, resume, parent, run):
    output = branch("--scheduler.name", "linear", "--steps", 16, step=14).expect().output
    assert "Changed setting scheduler.name: cosine -> linear" in output
    changed = {"scheduler": meta(run)["settings"]["scheduler"], "steps": 16}
    changed["derived"] = meta(run)["settings"]["derived"]
    changed["branch_from"] = str(parent / "checkpoints/step_00000014")
    assert meta(run)["settings"] == meta(parent)["settings"] | changed
    assert logged(run)[:-2] == [row for row in logged(parent) if row["step"] <= 14]
    assert rows(run)[-1]["train/lr"] == pytest.approx(1e-3 / 14)
    resume(run, "--branch_from", parent).expect_mistake("already holds a run")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--optimizer.name", "sgd"], "goes on with its parent's optimizer.name"),
        (["--steps", 5], "nothing left to train"),
    ],
)
def test_what_a_branch_refuses(branch, run, flags, words):
    branch(*flags).expect_mistake(words)
    assert not run.exists()


def test_a_branch_cannot_go_into_its_parent(project, parent):
    before = files(parent)
    flags = ["--branch_from", parent / "checkpoints/step_00000007", "--output_dir"]
    for folder in (parent, parent / "checkpoints/step_00000007"):
        start_training(project, [*flags, folder]).wait().expect_mistake()
    assert files(parent) == before


def test_after_a_rollback_the_folder_tells_the_truth(resume, parent, run):
    shutil.copytree(parent, run, symlinks=True)
    for step in (step for step in saved_steps(run) if step > 7):
        shutil.rmtree(run / f"checkpoints/step_{step:08d}")
    resume(run, "--stop_at", 7, ranks=2).expect()
    assert os.readlink(run / "checkpoints/latest") == "step_00000007"
    assert not os.path.lexists(run / "checkpoints/best")
    assert meta(run)["progress"]["best_value"] is None
    assert [row["step"] for row in rows(run)] == tensorboard_steps(run, "train/loss") == [3, 5, 6]
    dropped = (run / "dropped_metrics.jsonl").read_text().splitlines()
    assert [*rows(run), *map(json.loads, dropped)] == rows(parent)

    resume(run, ranks=2).expect()
    assert_same_run(run, parent)
