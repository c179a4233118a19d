"""A minimal project's batch script on a real two-node SLURM cluster."""

import pytest
import torch

from support.minimal import SMALL, Minimal
from support.processes import wait_for
from support.projects import meta, rows, weights
from support.slurm import Job, slurm

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.usefixtures("cluster"),
]

# A package of the user's. A file `hold_N` holds the run after step N, until a signal comes.
PACKAGE = """
import os, time

def wait(step, stop):
    while os.path.exists(f"hold_{step}") and not stop:
        open(f"held_{step}", "w").close()
        time.sleep(0.05)
"""


def test_a_requeued_job_ends_as_the_unbroken_run_on_its_frozen_code(tmp_path, run):
    minimal = Minimal(tmp_path, nodes=2, gpus_per_node=0, cpus_per_task=1, slurm_time=60)
    minimal.edit(
        ("import timm\n", "import timm\nfrom mine import gate\n"),
        ("        step += 1\n", "        step += 1\n        gate.wait(step, stop)\n"),
    )
    project = minimal.project
    (project / "mine").mkdir()
    (project / "mine/gate.py").write_text(PACKAGE)
    (project / "mine.yaml").write_text("optimizer:\n  lr: 0.002\n")
    minimal.train(run, "--config", "mine.yaml", ranks=2).expect()

    (project / "hold_4").touch()
    job = Job(project, [], [*SMALL, "--config", "mine.yaml"])
    job.wait_until_held(4)
    for name in ("mine.yaml", "mine/gate.py", "train.py", "configs/default.yaml"):
        (project / name).write_text("edited while the job was running")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")  # SLURM itself then warns it
    wait_for(lambda: job["Restarts"] == "1", "the requeue")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    output = job.expect("COMPLETED", restarts=1)
    assert (
        "is at step 4 of 9" in output and "Traceback" not in output and meta(job.run)["step"] == 9
    )
    ours, theirs = ((weights(each), rows(each)) for each in (job.run, run))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
