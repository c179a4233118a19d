"""The ways that the template reaches a user, and that its later fixes reach their project."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest

from support.projects import (
    SOURCES,
    TEMPLATE,
    assert_same_run,
    cookiecutter,
    generate,
    rows,
    script,
)

GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]


def commit(folder):
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Work"]):
        subprocess.run([*GIT, *arguments], cwd=folder, check=True)


def edit(file, old, new):
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def repository(tmp_path):
    """Today's files, committed or not, in a repository of their own."""
    left_out = shutil.ignore_patterns(
        ".git", ".venv*", ".tools", ".*_cache", "demo", "dist", "__pycache__"
    )
    commit(copy := shutil.copytree(TEMPLATE, tmp_path / "template", ignore=left_out, symlinks=True))
    return copy


def assert_it_trains(project):
    script(project, "train.py", "--steps", 2, "--device", "cpu").expect()
    assert rows(project / "runs/run_1")[-1]["val/loss"] > 0


def test_from_a_git_url_from_the_zip_and_by_replay(repository, tmp_path):
    subprocess.run(["make", "dist"], cwd=repository, check=True, capture_output=True)
    url = f"git+file://{repository}"
    for name, template in [("zip", next(repository.glob("dist/*.zip"))), ("git", url)]:
        answers = {"project_slug": "project", "task": "custom", "seed": 7}
        assert cookiecutter(tmp_path / name, template=template, **answers).returncode == 0
        assert_it_trains(project := tmp_path / name / "project")
        assert os.access(project / "scripts/torchrun.sh", os.X_OK)
        record = json.loads((project / ".cruft.json").read_text())
        assert record["context"]["cookiecutter"]["seed"] == "7" and bool(record["commit"]) == (
            name == "git"
        )
    command = [
        sys.executable,
        "-m",
        "cookiecutter",
        repository,
        "--replay",
        "-o",
        tmp_path / "again",
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert "seed: 7" in (tmp_path / "again/project/configs/default.yaml").read_text()
    assert_it_trains(tmp_path / "again/project")


def test_at_a_real_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "cookiecutter", TEMPLATE]
    process = subprocess.Popen(command, cwd=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    while b"python train.py" not in shown:
        shown += os.read(ours, 9999)
        if shown.endswith(b": "):
            typed = (
                b"Tides {{ 1 }}"
                if b"\n" not in shown
                else b"3"
                if b"custom: one" in shown and b"The model" not in shown
                else b""
            )
            os.write(ours, typed + b"\n")
            shown += b"\n"
    assert process.wait() == 0 and not (tmp_path / "tides_1/tasks/classification").exists()
    assert (tmp_path / "tides_1/README.md").read_text().startswith("# Tides {{ 1 }}\n")
    assert_it_trains(tmp_path / "tides_1")


@pytest.mark.parametrize("maker", ["cookiecutter", "cruft"])
def test_cruft_brings_a_later_fix_and_keeps_the_users_edits(
    repository, tmp_path, maker, monkeypatch
):
    answers = {
        "project_slug": "project",
        "task": "custom",
        "deterministic": "yes",
        "author": "{{ A }}",
    }
    if maker == "cruft":
        command = [
            "cruft",
            "create",
            repository,
            "--no-input",
            "--extra-context",
            json.dumps(answers),
        ]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    else:
        monkeypatch.chdir(tmp_path)
        assert cookiecutter(tmp_path, template="./template", **answers).returncode == 0
    project = tmp_path / "project"
    edit(project / "train.py", "    # ---- Data ----\n", "    # ---- Data, my way ----\n")
    commit(project)
    edit(
        repository / SOURCES.name / "train.py",
        "# ---- The loop.",
        "# ---- The mended loop.",
    )
    edit(
        repository / SOURCES.name / "tasks/classification/task.py", "# ---- Model", "# ---- A model"
    )
    edit(repository / "hooks/post_gen_project.py", "Next:", "Next, run:")
    commit(repository)
    command = ["cruft", "update", "-y", "--allow-untracked-files"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    source = (project / "train.py").read_text()
    assert "Data, my way" in source and "The mended loop" in source
    changed = subprocess.check_output(["git", "status", "--short"], cwd=project, text=True)
    assert changed.split()[1::2] == [".cruft.json", "train.py"]
    assert_it_trains(project)


RELEASE = "18bdd5e"
MY_LOOP = (
    "grad_norm = dispatch_clip_grad(",
    'print("my loop")\n{indent}grad_norm = dispatch_clip_grad(',
)


def edit_the_loop(project, indent):
    edit(project / "train.py", MY_LOOP[0], MY_LOOP[1].format(indent=" " * indent))


def test_the_changelogs_way_from_the_release_keeps_edits_and_runs(tmp_path, monkeypatch):
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=TEMPLATE).returncode:
        pytest.skip("needs the repository's history")
    template = tmp_path / "template"
    subprocess.run(["git", "clone", "-q", TEMPLATE, template], check=True)
    for arguments in (
        ["switch", "-qC", "today"],
        ["add", "-A"],
        ["commit", "--allow-empty", "-qm", "Work"],
    ):
        work_tree = [] if arguments[0] == "switch" else ["--work-tree", TEMPLATE]
        subprocess.run([*GIT, *work_tree, *arguments], cwd=template, check=True)
    answers = json.dumps({"project_slug": "project", "task": "custom"})
    command = ["cruft", "create", template, "-c", RELEASE, "--no-input", "--extra-context", answers]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    project, flags = tmp_path / "project", ["--steps", 6, "--device", "cpu", "--output_dir"]
    edit(
        project / "tasks/custom/task.py",
        "nn.GELU(), nn.Linear(64, 64)",
        "nn.Tanh(), nn.Linear(64, 64)",
    )
    edit(project / "utils/muon.py", "norm() + 1e-7", "norm() + 1e-6")
    edit_the_loop(project, indent=8)
    commit(project)
    script(project, "train.py", *flags, "runs/unbroken").expect()
    script(project, "train.py", *flags, "runs/stopped", "--stop_at", 3).expect()

    (steps,) = re.findall(r"```bash\n(.*?)```", (TEMPLATE / "CHANGELOG.md").read_text(), re.DOTALL)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
    subprocess.run(["bash", "-ec", steps], cwd=project, check=True)
    assert '+        print("my loop")' in (project / "my_loop.diff").read_text()
    assert not list(project.rglob("*.rej"))
    fresh = generate(tmp_path / "fresh", task="custom")
    ours, theirs = (
        {f.relative_to(p): f.read_text() for f in p.rglob("*.py")} for p in (project, fresh)
    )
    edited = {
        str(name) for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)
    }
    assert edited == {"tasks/custom/task.py", "utils/optimizers/muon.py"}

    edit_the_loop(project, indent=12)
    output = script(project, "train.py", "--output_dir", "runs/stopped").expect_clean().output
    assert output.count("my loop") == 3
    assert_same_run(project / "runs/stopped", project / "runs/unbroken")


def test_both_workflows_pass_actionlint(project):
    if not shutil.which("actionlint") and not os.environ.get("REQUIRE_ACTIONLINT"):
        pytest.skip("needs actionlint")
    files = [*TEMPLATE.glob(".github/workflows/*.yml"), *project.glob(".github/workflows/*.yml")]
    assert len(files) == 2
    subprocess.run(["actionlint", *files], check=True)
