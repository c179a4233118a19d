"""What users wrote against the first release, and stored with it, still works."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from support.processes import start_training
from support.projects import (
    TEMPLATE,
    assert_same_run,
    files,
    generate,
    logged,
    meta,
    rows,
    script,
    weights,
)
from support.tasks import OwnTask

RELEASE = TEMPLATE / "tests/fixtures/release_1"
PINNED = json.loads((RELEASE / "interface.json").read_text())
DATA = {
    "classification": ["--task.data", TEMPLATE / "tests/fixtures/version_1/images"],
    "language_model": ["--task.data", RELEASE / "prose.txt"],
    "custom": [],
}
INPUTS = {
    "classification": TEMPLATE / "tests/fixtures/version_1/images/val/red/0.png",
    "language_model": "the cat",
    "custom": "0,1,1,1,0,0,0,0",
}
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def today():
    command = [sys.executable, TEMPLATE / "tests/support/interface.py", TEMPLATE]
    return json.loads(subprocess.check_output(command))


def test_answers_flags_and_settings_are_all_there(today):
    for name, released in PINNED["answers"].items():
        answer = today["answers"][name]
        if name == "cpus_per_task":  # its default now follows the task; a recorded answer stays
            continue
        if isinstance(released, list):  # a prompt takes a choice's number
            answer = answer[: len(released)]
        assert answer == released
    for name, flags in PINNED["flags"].items():
        assert set(flags) <= set(today["flags"][name])
    for task, defaults in PINNED["settings"].items():
        assert {key: today["settings"][task][key] for key in defaults} == defaults


def takes_the_same_calls(released, current):
    def positions(parameters):
        return [name for name, kind, _ in parameters if kind in BY_POSITION]

    added = [parameter for parameter in current if parameter not in released]
    return (
        all(parameter in current for parameter in released)
        and positions(current)[: len(positions(released))] == positions(released)
        and all(default is not None or kind.startswith("VAR_") for _, kind, default in added)
    )


def test_every_public_name_takes_the_same_calls(today):
    assert not PINNED["signatures"].keys() - today["signatures"].keys()
    for parameter in PINNED["signatures"]["config:OptimizerConfig"]:
        if parameter[0] in ("betas", "eps", "momentum"):  # filled in later, as the test above shows
            parameter[2] = "None"
    changed = [
        name
        for name, released in PINNED["signatures"].items()
        if released is not None and not takes_the_same_calls(released, today["signatures"][name])
    ]
    assert not changed


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """For each task, today's project and one that has kept the release's train.py and answers."""
    projects = {}
    for task in DATA:
        new = generate(tmp_path_factory.mktemp(task), task=task)
        old = shutil.copytree(new, new.with_name("old"))
        shutil.copy(RELEASE / "train.py", old)
        shutil.copy(RELEASE / task / "default.yaml", old / "configs")
        projects[task] = {"today's loop": new, "released loop": old}
    return projects


def train(project, run, *flags, ranks=None):
    return start_training(project, ["--output_dir", run, *flags], ranks).wait()


def assert_close_to_the_release(run, task):
    """Another CPU rounds in another way."""
    finished = RELEASE / task / "finished"
    assert logged(run) == [pytest.approx(row, rel=1e-3) for row in logged(finished)]
    torch.testing.assert_close(weights(run), weights(finished), rtol=1e-3, atol=1e-4)
    assert meta(run, "best")["step"] == meta(finished, "best")["step"]


@pytest.mark.parametrize("loop", ["today's loop", "released loop"])
@pytest.mark.parametrize("task", DATA)
def test_a_stopped_run_resumes_and_its_settings_repeat_it(projects, task, loop, run, tmp_path):
    project = projects[task][loop]
    shutil.copytree(RELEASE / task / "stopped", run, symlinks=True)
    output = train(project, run, *DATA[task]).expect().output
    assert "step_00000005" in output and output.count("Changed setting") == bool(DATA[task])
    assert_close_to_the_release(run, task)
    settings = RELEASE / task / "stopped/config.yaml"
    train(project, tmp_path / "again", "--config", settings, *DATA[task]).expect_clean()
    assert_close_to_the_release(tmp_path / "again", task)


@pytest.mark.parametrize("task", DATA)
def test_a_finished_run_opens_in_every_script(projects, task, run, tmp_path):
    project = projects[task]["today's loop"]
    shutil.copytree(RELEASE / task / "finished", run, symlinks=True)
    before = files(run / "checkpoints")
    assert "has finished step 8" in train(project, run, *DATA[task]).expect().output
    output = script(project, "evaluate.py", run, *DATA[task]).expect().output
    best = next(row for row in rows(run) if row["step"] == meta(run, "best")["step"])
    assert json.loads(output.splitlines()[-1])["loss"] == pytest.approx(best["val/loss"], rel=1e-4)
    script(project, "predict.py", run, INPUTS[task]).expect()
    export = ["--format", "safetensors", "--output", tmp_path / "model.safetensors"]
    script(project, "export.py", run, *export).expect()
    table = subprocess.check_output([sys.executable, "compare.py", run], cwd=project, text=True)
    assert " done " in table and files(run / "checkpoints") == before
    train(project, run, *DATA[task], "--steps", 10).expect()
    assert meta(run)["step"] == 10


def test_the_released_loop_makes_todays_run(projects, tmp_path):
    flags = ["--config", RELEASE / "classification/stopped/config.yaml", *DATA["classification"]]
    for loop, project in projects["classification"].items():
        # The released loop takes the ranks' mean for `reduce`.
        options = ["--eval_at_start", "--batch_norm", "broadcast"]
        train(project, tmp_path / loop, *flags, *options, ranks=2).expect_clean()
    assert_same_run(tmp_path / "today's loop", tmp_path / "released loop")
    train(projects["custom"]["released loop"], tmp_path / "checked", "--check").expect_clean()


@pytest.mark.parametrize(
    "flags",
    [
        ["--overfit", 4],
        ["--bitwise"],
        ["--unfreeze_at", 2, "--freeze", 0],
        ["--scheduler.name", "plateau"],
        ["--optimizer.name", "muon"],
        ["--branch_from", RELEASE / "custom/stopped"],
        ["--keep_every", 2],
        ["--nonfinite", "skip"],
    ],
    ids=lambda flags: flags[0],
)
def test_the_released_loop_refuses_a_setting_that_it_would_ignore(projects, run, flags):
    result = train(projects["custom"]["released loop"], run, *flags)
    result.expect_mistake(f"train.py does not carry out {flags[0]}")


@pytest.mark.parametrize("method", ["validation_splits", "build_scheduler", "extra_state"])
def test_the_released_loop_refuses_a_method_that_it_would_not_call(projects, run, method):
    task = OwnTask(projects["custom"]["released loop"], f"def {method}(self, *_): ...")
    task.train(run).expect_mistake(f"does not carry out Mine.{method}()")


def test_the_released_loop_carries_out_layer_decay(projects, tmp_path):
    for loop, project in projects["custom"].items():
        train(project, tmp_path / loop, "--steps", 4, "--optimizer.layer_decay", 0.5).expect()
    assert_same_run(tmp_path / "today's loop", tmp_path / "released loop")
