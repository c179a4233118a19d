"""The tutorial's files and commands, as a reader would save and type them."""

import ast
import json
import re
import shlex
import subprocess

import pytest

from support.projects import TEMPLATE, parameter_distance, rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (TEMPLATE / "docs/tutorial.md").read_text(), re.DOTALL)


def replace_functions(file, code):
    source = file.read_text()
    old = {getattr(node, "name", None): node for node in ast.parse(source).body}
    edited = source
    for node in ast.parse(code).body:
        edited = edited.replace(ast.get_source_segment(source, old[node.name]), ast.unparse(node))
    file.write_text(edited)


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """All but installing and the cluster. It gives the folder, and each command's output."""
    top = folder = tmp_path_factory.mktemp("tutorial")
    outputs = {}
    for language, code in BLOCKS:
        if language != "bash":
            file = folder / code.splitlines()[0].removeprefix("# ")
            replace_functions(file, code) if file.name == "train.py" else file.write_text(code)
            continue
        for line in code.splitlines():
            if line.startswith("cd "):
                folder = (folder / line[3:]).resolve()
            elif not line.startswith(("pip ", "sbatch ")):
                place = shlex.quote(str(TEMPLATE))
                command = line.replace("path/to/cookiecutter-torch-trainer", place)
                result = subprocess.run(
                    command, shell=True, cwd=folder, capture_output=True, text=True
                )
                assert result.returncode == 0, line + result.stdout + result.stderr
                outputs[line] = result.stdout
    return top, outputs


def test_each_step_learns_and_two_processes_give_the_same_run(followed):
    top, outputs = followed
    assert float(outputs["python ../plain.py"].split()[-1]) > 0.9
    for run in ("small/runs/first", "full/runs/one", "full/runs/two"):
        assert rows(top / run)[-1]["step"] == 64 and rows(top / run)[-1]["val/top1"] > 0.9
    assert parameter_distance(top / "full/runs/one", top / "full/runs/two") < 1e-4
    scored = json.loads(outputs["python evaluate.py runs/two"].splitlines()[-1])
    assert scored["loss"] == pytest.approx(rows(top / "full/runs/one")[-1]["val/loss"], rel=1e-4)


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
def test_the_cluster_gives_that_run_too(followed):
    project = followed[0] / "full"
    command = shlex.split(BLOCKS[-1][1])
    for_this_cluster = ["--cpus-per-task", "1", "--mem", "1G"]  # whose GPUs do not exist
    command = [command[0], *for_this_cluster, *command[1:], "--device", "cpu"]
    subprocess.run(command, cwd=project, check=True, timeout=240)
    assert parameter_distance(project / "runs/one", project / "runs/cluster") < 1e-4
