"""`make gpu-report` works, at a size that shows nothing else."""

import re
import shlex
import subprocess
import sys

import pytest

from support.gpus import only_simulated
from support.projects import TEMPLATE

# As nanoGPT's bench.py does, it waits for a GPU and has its number of steps written in.
PEER = """
import torch
torch.cuda.synchronize()
optimizer = torch.optim.SGD([torch.zeros(1, device="cuda", requires_grad=True)])
for step in range(2):
    optimizer.step()
"""


@pytest.mark.gpu
@only_simulated
def test_the_table_has_each_work_and_claims_no_goal(tmp_path):
    (tmp_path / "nanoGPT").mkdir()
    (tmp_path / "nanoGPT/bench.py").write_text(PEER)
    (tmp_path / "release").symlink_to(TEMPLATE)
    report = tmp_path / "report.md"
    flags = ["--size", "tiny", "--turns", "1", "--peers", str(tmp_path), "--output", str(report)]
    flags += ["--tests", "set_random_seed"]
    command = ["make", "gpu-report", f"PYTHON={sys.executable}", f"ARGS={shlex.join(flags)}"]
    result = subprocess.run(command, cwd=TEMPLATE, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    table = [line.split(" | ") for line in report.read_text().splitlines() if " ms |" in line]
    memory, jpegs, gpt, lora, small, guard = table
    assert jpegs[4] == "" and "no timm/train.py in peers" in jpegs[-1]
    for cells in (memory, gpt, small, guard):
        assert float(cells[5]) > 0 and cells[-1] == "open: it is for a GPU, at full size |"
    assert float(gpt[4].split()[0]) < 1  # that peer does nothing
    assert lora[-1].startswith("open")
    assert re.match("On Simulated.*The CUDA tests: 1 passed", report.read_text(), re.DOTALL)
