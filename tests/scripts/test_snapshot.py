"""What scripts/snapshot.py freezes of a project."""

import os
import subprocess
import sys

from support.data_sets import put
from support.projects import generate

CODE = ["prompt.jinja", "src/lib/net.py", "src/lib/kernel.cuh", "src/Makefile", "books/fetch.py"]
CODE += ["uv.lock"]
NOT_CODE = [
    *(".env", "tasks/.env", "tasks/.secrets/key.py", "tasks/__pycache__/base.pyc"),
    *("books/a.txt", "held.txt", "data/prepare.py", "photos/cat/1.png", "slurm-7.out"),
    *("runs/run_1/run.log", "src/trial/starts.jsonl", "src/trial/config.yaml"),
    *("venv/pyvenv.cfg", "venv/bin/tool.py"),
    *(".venv/pyvenv.cfg", ".venv/bin/activate_this.py", "docs/guide.md"),
]


def test_it_holds_every_small_file_of_the_code_and_nothing_else(tmp_path):
    project = generate(tmp_path, task="language_model")
    put(project, {name: ["text"] for name in CODE + NOT_CODE} | {"src/large": bytes(6 << 20)})
    flags = ["--task.data", "books", "--task.val_data", "held.txt"]
    subprocess.run(
        [sys.executable, "scripts/snapshot.py", "runs/job", *flags], cwd=project, check=True
    )
    generated = ["tasks/language_model/plain_chat.jinja", "configs/default.yaml", "pyproject.toml"]
    for name in CODE + generated:
        assert (project / "runs/job" / name).read_bytes() == (project / name).read_bytes()
    assert not [name for name in [*NOT_CODE, "src/large"] if (project / "runs/job" / name).exists()]


def test_each_index_of_an_array_gets_its_line(tmp_path):
    project = generate(tmp_path, task="language_model")
    (project / "sweep.txt").write_text("--seed 5  # the first\n\n--task.data a#{index}\n")
    array = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_MIN": "0", "SLURM_ARRAY_TASK_MAX": "1"}
    command = [sys.executable, "scripts/snapshot.py", "runs/job", "--output_dir", "all"]
    subprocess.run(
        command, cwd=project, env=os.environ | array | {"SWEEP": "sweep.txt"}, check=True
    )
    for index, line in enumerate([["--seed", "5"], ["--task.data", "a#1"]]):
        words = (project / f"runs/job/flags/{index}").read_text().split("\0")[:-1]
        assert words == ["--output_dir", "all", *line, "--output_dir", f"all/task_{index}"]
