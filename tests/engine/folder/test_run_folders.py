"""No script destroys what cannot be had again, and the checkpoint is the truth."""

import json
import re
import resource
import shutil
from functools import partial
from signal import SIGKILL

import pytest
import torch
import yaml

from support.faults import before_call, in_update, send, zero_some_bytes
from support.processes import start_training
from support.projects import (
    assert_same_run,
    files,
    meta,
    rows,
    saved_steps,
    script,
    trainer,
    weights,
)
from support.twin import METHODS

pytestmark = pytest.mark.xdist_group("run folders")
FLAGS = ["--ema_decay", 0.9, "--optimizer.lr", 0.02, "--keep_checkpoints", 2, "--eval_every", 2]


@pytest.fixture(scope="module")
def task(own_task):
    return own_task(METHODS + "def example_input(self): return torch.zeros(1, 8)")


@pytest.fixture(scope="module")
def originals(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    task.train(folder / "unbroken", *FLAGS).expect_clean()
    task.train(folder / "stopped", *FLAGS, "--stop_at", 6).expect_clean()
    return folder


@pytest.fixture
def stopped(originals, run):
    return shutil.copytree(originals / "stopped", run, symlinks=True)


@pytest.fixture
def finished(originals, run):
    return shutil.copytree(originals / "unbroken", run, symlinks=True)


def resume(task, run, *flags):
    return start_training(task.project, ["--output_dir", run, *flags]).wait()


def score(result):
    return json.loads(result.expect().output.splitlines()[-1])["loss"]


def logged_score(run, step):
    return pytest.approx(next(row for row in rows(run) if row["step"] == step)["val/loss"])


@pytest.mark.cross_product
@pytest.mark.parametrize("name", ["checkpoints/best/mine.pt", "metrics.jsonl", "run.log"])
def test_a_folder_with_the_users_own_files_is_refused(task, run, name):
    (run / name).parent.mkdir(parents=True)
    (run / name).write_text("mine")
    before = files(run)
    task.train(run).expect_mistake("would overwrite", name.removesuffix("/mine.pt"))
    assert files(run) == before


def test_an_export_in_a_checkpoint_is_never_pruned(task, stopped):
    output = ["--format", "safetensors", "--output", stopped / "checkpoints/best/a.safetensors"]
    script(task.project, "export.py", stopped, *output).expect()
    resume(task, stopped).expect()
    assert saved_steps(stopped) == [6, 10, 12]
    assert (stopped / "checkpoints/step_00000006/a.safetensors").exists()


def test_a_slim_copy_goes_on(task, originals, run):
    shutil.copytree(originals / "stopped", run, ignore=shutil.ignore_patterns("step_*"))
    resume(task, run).expect_clean()
    assert_same_run(run, originals / "unbroken")


def test_a_run_without_its_checkpoints_is_refused_but_an_early_kill_is_not(
    task, finished, tmp_path
):
    shutil.rmtree(finished / "checkpoints")
    before = files(finished)
    resume(task, finished).expect_mistake("checkpoints are gone")
    assert files(finished) == before

    task.train(tmp_path / "early", before=[in_update(3, send(SIGKILL))]).expect(-SIGKILL)
    assert rows(tmp_path / "early") and not saved_steps(tmp_path / "early")
    resume(task, tmp_path / "early").expect_clean()


@pytest.mark.parametrize("stop_at", [8, 12], ids=["on a resume", "on a finished run"])
def test_a_new_best_metric_counts_all_evaluations(task, run, stop_at):
    task.train(run, *FLAGS, "--keep_checkpoints", 9, "--stop_at", stop_at).expect()
    output = resume(task, run, "--best_metric", "size", "--keep_checkpoints", 1).expect().output
    value, step = min((row["val/size"], row["step"]) for row in rows(run) if "val/size" in row)
    assert step < 8 and f"best val/size {value:.4f} at step {step}" in output
    assert (meta(run, "best")["step"], meta(run)["progress"]["best_value"]) == (step, value)
    assert stop_at in saved_steps(run)  # the best by the earlier metric


def test_a_best_whose_weights_were_pruned_is_named_as_lost(task, finished):
    output = resume(task, finished, "--best_metric", "size").expect().output
    sizes = {row["step"]: row["val/size"] for row in rows(finished) if "val/size" in row}
    lost, kept = min(sizes, key=sizes.get), min([10, 12], key=sizes.get)
    assert f"{sizes[kept]:.4f} at step {kept} (step {lost} had {sizes[lost]:.4f}, but its" in output


@pytest.mark.parametrize("keep", [None, 0, "steps: 1", "  lr: 0.0"])
def test_a_config_that_is_gone_or_cut_short_changes_nothing(task, stopped, originals, keep):
    file = stopped / "config.yaml"
    text = file.read_text()
    file.unlink()
    if keep is not None:
        file.write_text(text[: keep and text.index(keep) + len(keep)])
    resume(task, stopped).expect_clean()
    assert_same_run(stopped, originals / "unbroken")
    assert yaml.safe_load(file.read_text()) == yaml.safe_load(text)


def test_edits_of_the_config_are_held_against_the_checkpoint(task, stopped):
    file = stopped / "config.yaml"
    text = file.read_text()
    file.write_text(text.replace("\nseed: 0", "\nseed: 5"))
    resume(task, stopped).expect_mistake("seed 0, not 5", "config.yaml")
    file.write_text(text.replace("lr: 0.02", "lr: 0.5"))
    assert "Changed setting optimizer.lr: 0.02 -> 0.5" in resume(task, stopped).expect().output


def test_every_reader_tests_the_checksums(task, finished, tmp_path):
    best = finished / "checkpoints/best"
    zero_some_bytes(best / "model.pt")
    zero_some_bytes(best / "trainer.pt")
    assert torch.load(best / "model.pt")
    new = ["--task.name", task.name, "--output_dir", tmp_path / "new"]
    for name, *arguments in [
        ("evaluate.py", finished),
        ("predict.py", finished, "input"),
        ("export.py", finished, "--format", "pt2", "--output", tmp_path / "model.pt2"),
        ("train.py", "--init_from", finished, *new),
        ("train.py", "--init_from", best / "model.pt", *new),
        ("train.py", "--branch_from", best, *new),
    ]:
        script(task.project, name, *arguments).expect_mistake("wrong checksum")


def test_stale_links_mislead_no_reader(task, finished):
    for name in ("best", "latest"):
        (finished / "checkpoints" / name).unlink()
        (finished / "checkpoints" / name).symlink_to("step_00000010")
    for path in (finished, finished / "checkpoints/best", finished / "checkpoints/latest"):
        assert score(script(task.project, "evaluate.py", path)) == logged_score(finished, 12)


def test_init_from_takes_the_weights_that_were_evaluated(task, finished, tmp_path):
    flags = ["--init_from", finished, "--eval_at_start", "--steps", 1]
    assert "Taking the moving average" in task.train(tmp_path / "new", *flags).expect().output
    assert rows(tmp_path / "new")[0]["val/loss"] == meta(finished)["progress"]["best_value"]
    assert not torch.equal(trainer(finished)["ema"]["0.weight"], weights(finished)["0.weight"])
    (finished / "checkpoints/best/trainer.pt").unlink()
    task.train(tmp_path / "other", *flags).expect_mistake("holds the moving average")


def test_a_flag_without_effect_is_named_and_not_recorded(task, originals, stopped):
    output = resume(task, stopped, "--init_from", originals / "unbroken").expect().output
    assert "--init_from is ignored" in output and meta(stopped)["settings"]["init_from"] is None
    output = resume(task, stopped, "--log_every", 7).expect().output
    assert "no effect: log_every: " in output


@pytest.mark.parametrize(
    ("moment", "step"), [("engine.folder.saved_run.OpenCheckpoint", 10), ("torch.load", 12)]
)
def test_a_checkpoint_may_be_pruned_under_its_reader(task, finished, moment, step):
    prune = partial(shutil.rmtree, finished / "checkpoints/step_00000012")
    result = script(task.project, "evaluate.py", finished, before=[before_call(moment, 1, prune)])
    assert score(result) == logged_score(finished, step)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--init_from", "x"], "--init_from is for train.py"),
        (["--optimizer.lr", 1], "--optimizer.lr is for train.py"),
        (["--wieghts", "ema"], "Did you mean 'weights'?"),
    ],
)
def test_evaluate_refuses_flags_that_would_do_nothing(task, originals, flags, words):
    script(task.project, "evaluate.py", originals / "unbroken", *flags).expect_mistake(words)


@pytest.mark.parametrize("kind", ["safetensors", "pt2"])
def test_an_export_that_meets_a_limit_on_file_size(task, originals, tmp_path, kind):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1500, 1500))
    flags = ["--format", kind, "--output", tmp_path / f"model.{kind}"]
    before = [before_call(f"engine.after.exporting.save_{kind}", 1, limit)]
    result = script(task.project, "export.py", originals / "unbroken", *flags, before=before)
    assert re.search("cannot write .* too large", result.expect_mistake().output)
    assert not list(tmp_path.iterdir())
