"""What a project declares in pyproject.toml, and the tools that read it."""

import ast
import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from support.projects import generate, script

NOT_IMPORTED_HERE = {"tensorboard"}  # but by torch's SummaryWriter
COME_WITH_OTHERS = {"huggingface-hub"}  # with timm


def declared(project):
    return tomllib.loads((project / "pyproject.toml").read_text())["project"]


def names(requirements):
    assert all(">=" in each for each in requirements)
    return {each.partition(">=")[0].lower() for each in requirements}


@pytest.fixture(scope="module")
def distributions():
    found = packages_distributions().items()
    return {module: {re.sub("_", "-", d.lower()) for d in its} for module, its in found}


def imports(project):
    for file in project.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())) if file.parent.name != "tests" else []:
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "import_optional":
                yield node.args[0].value.partition(".")[0]


@pytest.mark.parametrize(
    "task", ["classification", "language_model", "custom", "minimal", "seq2seq", "diffusion"]
)
def test_it_requires_what_it_imports_and_no_more(tmp_path, distributions, task):
    project = generate(tmp_path, **{} if task == "classification" else {"task": task})
    ours = {path.stem for path in project.iterdir()} | {"engine", "sweep"}
    modules = set(imports(project)) - ours - sys.stdlib_module_names
    required = names(declared(project)["dependencies"])
    extras = declared(project)["optional-dependencies"]
    allowed = required.union(*map(names, extras.values()), COME_WITH_OTHERS)
    assert {m for m in modules if not distributions.get(m, {m}) & allowed} == set()
    used = NOT_IMPORTED_HERE.union(*(distributions.get(m, {m}) for m in modules))
    assert required <= used
    assert ("timm" in required) == (task in ("classification", "minimal"))


def test_an_answer_brings_its_library(tmp_path):
    project = generate(tmp_path, task="custom", clip_mode="agc", tracker="wandb")
    required = names(declared(project)["dependencies"])
    assert {"timm", "wandb"} <= required and "mlflow" not in required


def test_pip_reads_the_same_list_and_installs_none_of_the_code(tmp_path):
    project = generate(tmp_path, task="custom", project_slug="Torch.")
    offline = ["--no-index", "--no-build-isolation", "--quiet"]
    command = [sys.executable, "-m", "pip", "install", "-r", "requirements.txt", *offline]
    report = subprocess.check_output([*command, "--dry-run", "--report", "-"], cwd=project)
    (installed,) = (each["metadata"] for each in json.loads(report)["install"])
    assert installed["name"] == "torch-project"
    required = [each for each in installed["requires_dist"] if "extra ==" not in each]
    assert sorted(required) == sorted(declared(project)["dependencies"])
    subprocess.run([*command, "--no-deps", "--target", tmp_path / "lib"], cwd=project, check=True)
    assert [path.suffix for path in (tmp_path / "lib").iterdir()] == [".dist-info"]


@pytest.mark.parametrize("task", ["custom", "minimal"])
def test_pre_commit_passes_a_fresh_project_and_refuses_mistakes(tmp_path, monkeypatch, task):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "cache"))
    project = generate(tmp_path, task=task)

    def failing_hooks():
        subprocess.run("git init -q && git add -A", shell=True, cwd=project, check=True)
        command = ["pre-commit", "run", "--all-files"]
        result = subprocess.run(command, cwd=project, capture_output=True, text=True)
        failed = re.findall(r"hook id: (.*)", result.stdout)
        assert bool(result.returncode) == bool(failed), result.stdout
        return failed

    assert failing_hooks() == []
    (project / "mine.py").write_text("x=undefined\n")
    (project / "scripts/mine.sbatch").write_text("#!/bin/bash\necho $1\n")
    assert failing_hooks() == ["ruff-check", "ruff-format", "shellcheck"]
    command = ["git", "check-attr", "linguist-vendored", "engine/loop/data.py", "train.py"]
    marks = subprocess.check_output(command, cwd=project, text=True).split()[2::3]
    assert marks == ["set" if task == "custom" else "unspecified", "unspecified"]


def test_a_custom_project_trains_without_timm_and_says_what_needs_it(custom_project, run):
    def train(*flags):
        flags = ["--steps", 2, "--device", "cpu", "--output_dir", run, *flags]
        return script(custom_project, "train.py", *flags, before=[hide_timm])

    train("--clip.mode", "agc").expect_mistake("pip install '.[timm]'")
    train("--optimizer.name", "lion", "--optimizer.lr", 1e-4).expect_mistake("timm")
    train("--optimizer.name", "muon", "--optimizer.layer_decay", 0.5).expect()


def hide_timm():
    hidden = [name for name in sys.modules if name.partition(".")[0] in ("timm", "torchvision")]
    sys.modules.update(dict.fromkeys(hidden))
