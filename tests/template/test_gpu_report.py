"""`make gpu-report` works, at a size that shows nothing else."""

import shlex
import subprocess
import sys

import pytest

from support.projects import TEMPLATE

# As nanoGPT's bench.py does, it waits for a GPU and has its number of steps written in.
PEER = """
import torch
torch.cuda.synchronize()
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
for step in range(2):
    optimizer.step()
"""


@pytest.mark.slow
def test_the_table_has_each_work_and_claims_no_goal(tmp_path):
    (tmp_path / "nanoGPT").mkdir()
    (tmp_path / "nanoGPT/bench.py").write_text(PEER)
    (tmp_path / "release").symlink_to(TEMPLATE)
    report = tmp_path / "report.md"
    flags = ["--size", "tiny", "--turns", "2", "--peers", str(tmp_path), "--output", str(report)]
    command = ["make", "gpu-report", f"PYTHON={sys.executable}", f"ARGS={shlex.join(flags)}"]
    result = subprocess.run(command, cwd=TEMPLATE, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    table = [line.split(" | ") for line in report.read_text().splitlines() if " ms |" in line]
    memory, jpegs, gpt, small = table
    assert jpegs[4] == "" and "no timm/train.py in peers" in jpegs[-1]
    for cells in (memory, gpt, small):
        assert float(cells[5]) > 0 and cells[-1] == "open: it is for a GPU |"
    assert float(gpt[4].split()[0]) < 1  # that peer does nothing
