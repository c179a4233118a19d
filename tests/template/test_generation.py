"""The answers, and what they make of a project."""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from engine.loop.loading import Loaders
from support.projects import SOURCES, TEMPLATE, check_types, cookiecutter, files, generate
from utils.distributed import World
from utils.launcher import Launch

QUESTIONS = json.loads((TEMPLATE / "cookiecutter.json").read_text())
CHOICES = {
    name: values
    for name, values in QUESTIONS.items()
    if name[0] != "_" and isinstance(values, list)
}
CHOICES["task"] = ["classification", "language_model", "custom"]  # tests/minimal has the other
SETTINGS = {
    "task": "task.name",
    "parallel": "parallel",
    "precision": "precision",
    "optimizer": "optimizer.name",
    "scheduler": "scheduler.name",
    "clip_mode": "clip.mode",
    "weight_init": "weight_init",
    "tracker": "tracker.name",
}
LICENCES = {"MIT": "MIT License", "Apache-2.0": "Apache License", "BSD-3-Clause": "BSD 3-Clause"}


def settings(project, *keys):
    """As the project's own code reads them."""
    script = "from engine.settings.load import load_config; from operator import attrgetter; "
    script += f"print([*attrgetter(*{keys})(load_config([]))])"
    return ast.literal_eval(
        subprocess.check_output([sys.executable, "-c", script], cwd=project, text=True)
    )


def sbatch_options(project):
    lines = (project / "scripts/slurm.sbatch").read_text().splitlines()
    return dict(line[10:].partition("=")[::2] for line in lines if line.startswith("#SBATCH --"))


def check(project, *command):
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def shellcheck(project):
    check(project, "shellcheck", *project.glob("scripts/*.sh"), *project.glob("scripts/*.sbatch"))


@pytest.mark.parametrize("turn", range(max(map(len, CHOICES.values()))))
def test_every_value_of_every_choice(tmp_path, turn):
    answers = {name: values[turn % len(values)] for name, values in CHOICES.items()}
    project = generate(tmp_path, **answers, deterministic=["no", "yes"][turn % 2])
    expected = [*(answers[name] for name in SETTINGS), bool(turn % 2)]
    assert settings(project, *SETTINGS.values(), "deterministic") == expected
    if answers["license"] == "none":
        assert not (project / "LICENSE").exists()
    else:
        assert LICENCES[answers["license"]] in (project / "LICENSE").read_text()
    slurm = answers["launcher"] == "slurm"
    assert (project / "scripts/slurm.sbatch").exists() == slurm
    assert (project / "scripts/snapshot.py").exists() == slurm
    assert ("sbatch" in (project / "README.md").read_text()) == slurm
    task = answers["task"]
    assert [folder.name for folder in project.glob("tasks/[a-z]*/")] == [task]
    assert (project / "configs/fashion_mnist.yaml").exists() == (task == "classification")
    shellcheck(project)


@pytest.mark.cross_product
@pytest.mark.parametrize(
    "name", [file.parent.name for file in sorted(TEMPLATE.glob("examples/*/task.py"))]
)
def test_an_example_as_the_answer_is_a_custom_project_with_that_task(
    tmp_path, custom_project, name
):
    assert name in QUESTIONS["task"]
    project = generate(tmp_path, task=name)
    assert settings(project, "task.name", "seed") == [name, 0]
    ours, customs = (
        {str(f.relative_to(p)) for f in p.rglob("*.py")} for p in (project, custom_project)
    )
    assert {file for file in ours ^ customs if not file.startswith("tasks/")} == set()
    assert [folder.name for folder in project.glob("tasks/[a-z]*/")] == [name]
    code, requirements = (
        (project / f).read_text() for f in (f"tasks/{name}/task.py", "pyproject.toml")
    )
    for library in ("transformers", "sacrebleu"):
        assert (library in requirements) == bool(re.search(f"(from|import) {library}", code))
    for path in re.findall(r"`(tasks/[a-z_0-9]+/\w+\.py)`", (project / "README.md").read_text()):
        assert (project / path).exists()
    check(project, "ruff", "check", "train.py", "tasks")


def test_every_free_answer(tmp_path):
    project = generate(
        tmp_path,
        project_name="Bird Songs",
        project_slug="birds",
        description="Tells larks from wrens.",
        author="The Bird Lab",
        model="resnet18.a1_in1k",
        seed=41,
        nodes=3,
        gpus_per_node=2,
        cpus_per_task=6,
        slurm_mem="90G",
        slurm_partition="gpu,long",
        slurm_account="lab-7",
        slurm_time="2-00:00:00",
        env_setup='source "$HOME/set up.sh" # the cluster\'s',
    )
    keys = ("task.model", "seed", "batch_size", "micro_batch_size")
    assert settings(project, *keys) == ["resnet18.a1_in1k", 41, 192, 32]
    assert (project / "README.md").read_text().startswith("# Bird Songs\n\nTells larks from wrens.")
    assert "The Bird Lab" in (project / "LICENSE").read_text()
    assert sbatch_options(project) == {
        "job-name": "birds",
        "nodes": "3",
        "ntasks-per-node": "2",
        "gpus-per-node": "2",
        "cpus-per-task": "6",
        "mem": "90G",
        "time": "2-00:00:00",
        "partition": "gpu,long",
        "account": "lab-7",
        "signal": "USR1@300",
        "requeue": "",
        "open-mode": "append",
    }
    shellcheck(project)
    (tmp_path / "set up.sh").write_text('echo "set up with $# arguments"; exit 9')
    for script in ("torchrun.sh", "slurm.sbatch"):
        command, home = [project / "scripts" / script, "--seed", "1"], {"HOME": tmp_path}
        result = subprocess.run(command, env=home, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (9, "set up with 0 arguments\n")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"gpus_per_node": 0, "slurm_time": 8, "slurm_mem": "none"}, ["1", None, "USR1@120", None]),
        (
            {"gpus_per_node": 4, "parallel": "dp", "slurm_time": "10:40"},
            ["1", "4", "USR1@160", "64G"],
        ),
    ],
)
def test_one_task_a_node(tmp_path, answers, expected):
    options = sbatch_options(generate(tmp_path, **answers))
    keys = ("ntasks-per-node", "gpus-per-node", "signal", "mem")
    assert [options.get(key) for key in keys] == expected


def test_it_prints_the_answers_used_and_the_next_commands(tmp_path):
    output = cookiecutter(tmp_path, project_name="Größe 2", optimiser="sgd").stdout
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "optimizer adamw" in lines and "project_slug grosse_2" in lines
    commands = [f"cd {tmp_path}/grosse_2", "pip install -r requirements.txt", "python train.py"]
    assert lines[-3:] == commands


@pytest.mark.parametrize(
    "answers",
    [
        {"project_slug": "../out"},
        {"project_name": " "},
        {"model": "res net"},
        {"nodes": 0},
        {"gpus_per_node": "two"},
        {"cpus_per_task": 1.5},
        {"seed": -1},
        {"author": "two\nlines"},
        {"description": "\x1b[2J"},
        {"project_slug": "{{ 1 }}"},
        {"slurm_time": "4h"},
        {"slurm_mem": "1.5G"},
        {"slurm_partition": "a b"},
        {"slurm_account": "$(id)"},
        {"parallel": "dp", "nodes": 2},
    ],
)
def test_a_bad_answer_is_refused_in_one_line(tmp_path, answers):
    result = cookiecutter(tmp_path / "inside", **answers)
    (message,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and next(iter(answers)) in message
    assert not list(tmp_path.iterdir())


def test_at_the_prompts(tmp_path):
    def answer(typed):
        command = [sys.executable, "-m", "cookiecutter", TEMPLATE]
        return subprocess.run(command, cwd=tmp_path, input=typed, capture_output=True, text=True)

    refused = answer("\nnot a slug\n").stdout
    assert "project_slug must be" in refused and "What to train" not in refused
    assert answer("\n" * 30).returncode == 0
    assert settings(tmp_path / "my_experiment", "task.model", "seed") == ["compact_cnn", 0]


@pytest.mark.parametrize("options", [[], ["-f"], ["-f", "-s"]])
def test_an_existing_project_is_never_overwritten(tmp_path, options):
    project = generate(tmp_path)
    (project / "train.py").write_text("edited")
    before = files(project)
    result = cookiecutter(tmp_path, *options, project_slug="project")
    assert result.returncode == 1 and "already" in result.stdout and files(project) == before


def test_from_a_zip_scripts_can_run_and_caches_stay_behind(tmp_path):
    source = tmp_path / "source/template"
    shutil.copytree(
        TEMPLATE,
        source,
        ignore=shutil.ignore_patterns(".venv*", ".tools", ".git", "demo", ".*_cache", "*.pyc*"),
    )
    (source / SOURCES.name / "utils/__pycache__").mkdir(exist_ok=True)
    (source / SOURCES.name / "utils/__pycache__/old.pyc").write_text("{{")
    (source / SOURCES.name / "minimal/.ruff_cache").mkdir()
    (source / SOURCES.name / "minimal/.ruff_cache/old").write_text("{{")
    archive = shutil.make_archive(tmp_path / "template", "zip", source.parent, "template")
    assert cookiecutter(tmp_path, template=archive, project_slug="project").returncode == 0
    assert not list((tmp_path / "project").rglob("__pycache__"))
    check(tmp_path, "project/scripts/torchrun.sh", "--help")


def test_generation_needs_no_torch_and_python_is_copied_as_it_is(tmp_path, monkeypatch):
    for name in ("torch", "timm", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert cookiecutter(tmp_path, "--accept-hooks", "no", project_slug="project").returncode == 0
    project = tmp_path / "project"
    for source in SOURCES.rglob("*.py"):
        assert (project / source.relative_to(SOURCES)).read_bytes() == source.read_bytes()
    assert cookiecutter(tmp_path, project_slug="with_hooks").returncode == 0
    check(tmp_path / "with_hooks", sys.executable, "train.py", "--help")


@pytest.mark.slow
@pytest.mark.parametrize("task", CHOICES["task"])
def test_a_fresh_project_passes_its_own_checks(tmp_path, task):
    others = {
        "language_model": {"parallel": "fsdp", "tracker": "wandb"},
        "custom": {"tracker": "mlflow"},
    }
    is_old = torch.__version__ < "2.11"  # which lacks a sound FSDP2, and has other annotations
    project = generate(tmp_path, task=task, **{} if is_old else others.get(task, {}))
    check(project, "ruff", "check", ".")
    check(project, "ruff", "format", "--check", ".")
    if not is_old:
        check_types(project)
    # The whole runs are the same tests in each project, and take a minute.
    tests = "tests/test_task.py" if task == "custom" else "tests"
    check(project, "pytest", tests, "--basetemp", tmp_path / "scratch")
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("answers", "workers"),
    [({}, 11), ({"gpus_per_node": 0}, 3), ({"task": "language_model"}, 3)],
    ids=["images on a GPU", "images on CPUs", "text"],
)
def test_the_batch_scripts_cpus_become_loader_workers(tmp_path, monkeypatch, answers, workers):
    cpus = sbatch_options(generate(tmp_path, **answers))["cpus-per-task"]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", cpus)
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    world = World.of(Launch("srun"), torch.device("cuda"))
    assert Loaders(list, world, seed=0).workers == workers
