"""What users stored with a release, and the names that its docs show, still work."""

import inspect
import json
import pkgutil
import shutil
import subprocess
import sys

import pytest
import torch

from config import Config
from engine.settings.load import GROUPS
from engine.settings.schema import Schema
from support.processes import start_training
from support.projects import TEMPLATE, files, generate, logged, meta, rows, script, weights
from tasks.settings import find_settings_class

FIXTURES = TEMPLATE / "tests/fixtures"
DOCUMENTED = json.loads((FIXTURES / "release_2/documented.json").read_text())
DATA = {
    "classification": ["--task.data", FIXTURES / "version_1/images"],
    "language_model": ["--task.data", FIXTURES / "release_1/prose.txt"],
    "custom": [],
}
INPUTS = {
    "classification": FIXTURES / "version_1/images/val/red/0.png",
    "language_model": "the cat",
    "custom": "0,1,1,1,0,0,0,0",
}
# Each has a stopped and a finished run: its task, its processes, and what else has moved since.
STORED = {
    **{f"release_1/{task}": (task, None, []) for task in DATA},
    "release_2/sharded": ("language_model", 2, []),
    "release_2/lora": ("language_model", None, ["--task.model", FIXTURES / "release_2/llama"]),
    "release_2/bitwise": ("classification", 2, []),
    "release_2/own_scheduler": ("custom", None, []),
    "release_2/branch": ("custom", None, []),
}


def test_answers_flags_and_settings_are_all_there(custom_project):
    questions = json.loads((TEMPLATE / "cookiecutter.json").read_text())
    for name, released in DOCUMENTED["answers"].items():
        if isinstance(released, list):  # a prompt takes a choice's number
            assert questions[name][: len(released)] == released
        else:  # a default that follows from other answers has the tests of generation
            assert questions[name] == released or "{{" in released
    for name, flags in DOCUMENTED["flags"].items():
        page = script(custom_project, name, "--help").expect().output
        assert not [flag for flag in flags if f"\n  {flag}" not in page]
    for task, defaults in DOCUMENTED["settings"].items():
        schema = Schema(Config, GROUPS | {"task": find_settings_class(task)})
        today = json.loads(json.dumps(schema.values(schema.build({}))))
        changed = {key for key in defaults if today[key] != defaults[key]}
        assert changed <= {"task.reading_rules"}  # which CHANGELOG.md has


def test_the_documented_names_take_the_same_arguments():
    for name, released in DOCUMENTED["parameters"].items():
        item = pkgutil.resolve_name(name)
        if released is not None:
            today = inspect.signature(item).parameters
            if "options" in today:  # which it hands on
                released = [each for each in released if each in today]
            added = [each for each in today.values() if each.name not in [*released, "options"]]
            assert list(today)[: len(released)] == released, name
            required = [each for each in added if each.default is each.empty]
            assert all(str(each).startswith("*") for each in required), name


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    projects = {task: generate(tmp_path_factory.mktemp(task), task=task) for task in DATA}
    shutil.copytree(FIXTURES / "release_2/one_cycle", projects["custom"] / "tasks/one_cycle")
    return projects


def train(project, run, *flags, ranks=None):
    return start_training(project, ["--output_dir", run, *flags], ranks).wait()


def assert_close_to_the_release(run, stored):
    """Another CPU rounds in another way."""
    finished = FIXTURES / stored / "finished"
    assert logged(run) == [pytest.approx(row, rel=1e-3) for row in logged(finished)]
    torch.testing.assert_close(weights(run), weights(finished), rtol=1e-3, atol=1e-4)
    assert meta(run, "best")["step"] == meta(finished, "best")["step"]


@pytest.mark.parametrize("stored", STORED)
def test_a_stopped_run_resumes_and_its_settings_repeat_it(projects, stored, run, tmp_path):
    task, ranks, moved = STORED[stored]
    flags = [*DATA[task], *moved]
    shutil.copytree(FIXTURES / stored / "stopped", run, symlinks=True)
    output = train(projects[task], run, *flags, ranks=ranks).expect().output
    assert "step_00000005" in output and output.count("warning:") == len(flags) // 2
    assert_close_to_the_release(run, stored)
    if stored != "release_2/branch":  # whose settings name its parent
        flags += ["--config", FIXTURES / stored / "stopped/config.yaml"]
        output = train(projects[task], tmp_path / "again", *flags, ranks=ranks).expect().output
        # That task says which of the file's settings it ignores.
        assert output.count("warning:") == (2 if stored == "release_2/own_scheduler" else 0)
        assert_close_to_the_release(tmp_path / "again", stored)


@pytest.mark.cross_product
@pytest.mark.parametrize("stored", STORED)
def test_a_finished_run_opens_in_every_script(projects, stored, run, tmp_path):
    task, _, moved = STORED[stored]
    project, flags = projects[task], [*DATA[task], *moved]
    shutil.copytree(FIXTURES / stored / "finished", run, symlinks=True)
    before = files(run / "checkpoints")
    assert "has finished step 8" in train(project, run, *flags).expect().output
    output = script(project, "evaluate.py", run, *flags).expect().output
    best = next(row for row in rows(run) if row["step"] == meta(run, "best")["step"])
    assert json.loads(output.splitlines()[-1])["loss"] == pytest.approx(best["val/loss"], rel=1e-4)
    script(project, "predict.py", run, INPUTS[task], "--length", 3, *moved).expect()
    export = ["--format", "safetensors", "--output", tmp_path / "model.safetensors"]
    script(project, "export.py", run, *export, *moved).expect()
    table = subprocess.check_output([sys.executable, "compare.py", run], cwd=project, text=True)
    assert " done " in table and files(run / "checkpoints") == before
    train(project, run, *flags, "--steps", 10).expect()
    assert meta(run)["step"] == 10
