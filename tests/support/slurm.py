"""A real two-node SLURM cluster, and jobs on it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.processes import wait_for


def slurm(*command, **options):
    command = list(map(str, command))
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def run_cluster():
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        give_up = pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip
        give_up("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    script = Path(__file__).parent / "slurm-cluster"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        subprocess.run([script, "up", folder], check=True)
        yield
        subprocess.run([script, "down", folder], check=True)


class Job:
    def __init__(self, project, options, flags, **variables):
        self.project = project
        command = ["sbatch", "--parsable", *options, "scripts/slurm.sbatch", *flags]
        self.id = slurm(*command, cwd=project, env=os.environ | variables).strip()

    @classmethod
    def submitted_as(cls, project, id):
        job = cls.__new__(cls)
        job.project, job.id = project, id
        return job

    @property
    def run(self):
        return self.project / f"runs/job_{self.id}"

    def __getitem__(self, field):
        text = slurm("scontrol", "--oneliner", "show", "job", self.id)
        return dict(word.split("=", 1) for word in text.split() if "=" in word)[field]

    def output(self):
        return "".join(file.read_text() for file in self.project.glob(f"slurm-{self.id}*.out"))

    def is_over(self):
        return self.id not in slurm("squeue", "--noheader", "--format", "%F").split()

    def wait_until_held(self, step):
        held = self.project / f"held_{step}"
        wait_for(lambda: held.exists() or self.is_over(), f"step {step}")
        assert held.exists(), self.output()

    def expect(self, state, restarts=0):
        wait_for(self.is_over, "the job to end")
        assert (self["JobState"], self["Restarts"]) == (state, str(restarts)), self.output()
        return self.output()


def preempt_all():
    urgent = ["--partition", "urgent", "--nodes", 2, "--exclusive", "--output", "/dev/null"]
    slurm("sbatch", *urgent, "--wrap", "true")
