"""What `task=minimal` generates."""

import re
import subprocess

import pytest
import yaml

from support.minimal import Minimal
from support.projects import SOURCES, TEMPLATE, check_types, cookiecutter, rows, trainer, weights


def sources(project):
    return [file for file in project.rglob("*.py") if file.parent.name != "tests"]


def test_it_is_small_and_its_utils_are_the_larger_projects(minimal):
    project = minimal.project
    files = [f for f in project.rglob("*") if f.is_file() and f.suffix != ".pyc"]
    assert len(files) <= 46 and not [*project.glob("engine"), *project.glob("tasks")]
    assert sum(file.read_text().count("\n") for file in sources(project)) <= 3500
    assert (project / "train.py").read_text().count("\n") <= 320
    for file in [*project.glob("utils/**/*.py"), project / "scripts/launch.py"]:
        assert file.read_bytes() == (SOURCES / file.relative_to(project)).read_bytes()


@pytest.mark.parametrize("answer", ["parallel=fsdp", "optimizer=muon", "tracker=wandb"])
def test_an_answer_that_does_not_fit_is_refused(tmp_path, answer):
    result = cookiecutter(tmp_path, task="minimal", **dict([answer.split("=")]))
    assert result.returncode == 1 and answer in result.stdout and "task=custom" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_other_answers_take_effect(tmp_path, run):
    answers = {"model": "test_vit", "parallel": "dp", "precision": "fp16", "optimizer": "sgd"}
    answers |= {"scheduler": "constant", "clip_mode": "value", "weight_init": "orthogonal"}
    answers |= {"seed": 7, "deterministic": "yes", "gpus_per_node": 8, "launcher": "torchrun"}
    minimal = Minimal(tmp_path, **answers).edit(("range(2048, 2304)", "range(2048, 2052)"))
    assert not [*minimal.project.rglob("snapshot*.py"), *minimal.project.rglob("*.sbatch")]
    assert (
        yaml.safe_load((minimal.project / "configs/default.yaml").read_text())["batch_size"] == 256
    )
    flags = ["--steps", 2, "--batch_size", 2, "--micro_batch_size", 2, "--device", "cpu"]
    flags += [
        "--scheduler.warmup_steps",
        0,
        "--clip.threshold",
        1e-6,
        "--optimizer.weight_decay",
        0,
    ]
    minimal.resume(run, *flags).expect()
    config, state = yaml.safe_load((run / "config.yaml").read_text()), trainer(run)
    assert (config["seed"], config["deterministic"], config["parallel"]) == (7, True, "dp")
    assert rows(run)[-1]["train/lr"] == 0.05 and state["scaler"]["scale"] > 1
    momenta = [each["momentum_buffer"].abs().max() for each in state["optimizer"]["state"].values()]
    assert max(momenta) <= 1.91e-6
    head = weights(run)["head.weight"]
    assert (head @ head.T).diagonal().tolist() == pytest.approx([1] * 8, abs=1e-3)


@pytest.mark.slow
def test_it_passes_its_own_checks(tmp_path):
    project = Minimal(tmp_path).project
    check_types(project)
    shell = ["shellcheck", *project.glob("scripts/*.s*")]
    tests = ["pytest", "--basetemp", tmp_path / "scratch"]
    for command in (["ruff", "check"], ["ruff", "format", "--check"], shell, tests):
        subprocess.run(command, cwd=project, check=True)


def test_the_prompt_and_the_readme_give_each_kinds_size(
    minimal, project, text_project, custom_project
):
    prompts = (TEMPLATE / "cookiecutter.json").read_text()
    readme = (TEMPLATE / "README.md").read_text()
    projects = {"classification": project, "language_model": text_project}
    for task, folder in (projects | {"custom": custom_project, "minimal": minimal.project}).items():
        stated = re.search(rf'"{task}: .*\((\d+),(\d+) lines\)', prompts)
        lines = sum(file.read_text().count("\n") for file in sources(folder))
        assert re.search(rf"^\| `{task}`.* {stated[1]},{stated[2]} \|$", readme, re.MULTILINE)
        assert int(stated[1] + stated[2]) == pytest.approx(lines, rel=0.03)
    assert not (project / "minimal").exists() and (SOURCES / "minimal").exists()
