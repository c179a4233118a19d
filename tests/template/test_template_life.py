"""The ways that the template reaches a user, and that its later fixes reach their project."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from support.projects import SOURCES, TEMPLATE, cookiecutter, rows, script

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
                if b"custom: one" in shown[-200:] and b"The model" not in shown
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


def test_both_workflows_pass_actionlint(project):
    if not shutil.which("actionlint") and not os.environ.get("REQUIRE_ACTIONLINT"):
        pytest.skip("needs actionlint")
    files = [*TEMPLATE.glob(".github/workflows/*.yml"), *project.glob(".github/workflows/*.yml")]
    assert len(files) == 2
    subprocess.run(["actionlint", *files], check=True)
