"""What scripts/slurm.sbatch decides, on a real SLURM, around a train.py that starts at once."""

import json
import re
import shutil

import pytest

from support.processes import wait_for
from support.projects import generate
from support.slurm import Job, preempt_all, slurm

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.usefixtures("cluster"),
]

# It makes a run folder but no step, and answers signals as the real one does.
TRAIN = """
import os, sys, time
from pathlib import Path

from engine.settings.load import load_config
from engine.settings.saved import settings_to_save
from utils.launcher import find_launcher, granted_gpus
from engine.folder.run_dir import create_run_dir, record_start
from utils.runs.signals import EXIT_STATUS, StopRequest

stop, cfg, launch = StopRequest(), load_config(sys.argv[1:]), find_launcher()
if launch.rank == 0:
    record_start(create_run_dir(Path(cfg.output_dir)), settings_to_save(cfg))
facts = f"{launch.rank} of {launch.world_size}, {granted_gpus()} GPUs, seed {cfg.seed}"
print(f"<rank {facts}>", flush=True)
while Path("hold").exists() and not stop:
    time.sleep(0.05)
status = EXIT_STATUS[min(stop.received)] if stop else Path("crash").exists()
if status == 75:
    Path(os.environ["REQUEUE_MARKER"]).touch()
sys.exit(status)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = generate(
        tmp_path_factory.mktemp("script"),
        task="custom",
        gpus_per_node=2,
        cpus_per_task=1,
        slurm_mem="1G",
    )
    (project / "train.py").write_text(TRAIN)
    return project


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original, tmp_path / "project")


def starts(job):
    return sorted(re.findall("<(rank .*?)>", job.output()))


def wait_for_starts(job, count):
    wait_for(lambda: len(starts(job)) >= count or job.is_over(), f"{count} starts")
    assert len(starts(job)) == count, job.output()


def hurry(job_id, *changes):
    """SLURM would let a requeued job wait for a while."""
    wait_for(lambda: slurm("squeue", "-hj", job_id, "-o%T") == "PENDING\n", "the requeue")
    # slurmd kills a job that starts in the very second in which its last credential was revoked.
    slurm("scontrol", "update", f"JobId={job_id}", "StartTime=now+1", *changes)


def test_the_last_index_of_an_array_requeues_itself_alone(project):
    (project / "hold").touch()
    array = Job(project, ["--array=0-2", "--gres=gpu:1"], ["--seed", "{index}"])
    wait_for_starts(array, 3)
    slurm("scancel", f"{array.id}_0")
    slurm("scancel", "--signal=USR1", f"{array.id}_2")
    hurry(f"{array.id}_2")
    wait_for_starts(array, 4)
    (project / "hold").unlink()
    wait_for(array.is_over, "the array")
    assert [start[-1] for start in starts(array)] == ["0", "1", "2", "2"]


def test_a_job_goes_on_after_every_preemption_but_not_after_a_later_crash(project):
    (project / "hold").touch()
    job = Job(project, ["--partition=grace"], [])
    for number, next_partition in enumerate(["grace", "main", "grace"], 1):
        wait_for_starts(job, 2 * number)
        preempt_all()
        hurry(job.id, f"Partition={next_partition}")
    wait_for_starts(job, 8)
    (project / "crash").touch()
    (project / "hold").unlink()
    assert job.expect("FAILED", restarts=3).count("the job failed") == 1


@pytest.mark.parametrize("option", ["--gres=gpu:1", "--gpus-per-node=1"])
def test_the_tasks_follow_the_gpus_that_sbatch_is_told(project, option):
    job = Job(project, [option, "--export=PATH", "--nodes=2"], [])
    job.expect("COMPLETED")
    assert starts(job) == [f"rank {rank} of 2, 1 GPUs, seed 0" for rank in range(2)]


def test_a_job_that_is_submitted_from_inside_another(project):
    inner = "RANK=0 WORLD_SIZE=1 SLURM_PTY_PORT=1 sbatch --parsable scripts/slurm.sbatch"
    outer = ["--array=3", "--mem-per-cpu=200", "--gpus-per-task=1", "-n1", "--wait", "-oinner"]
    slurm("sbatch", *outer, "--wrap", f"srun --cpu-bind=cores env {inner}", cwd=project)
    job = Job.submitted_as(project, (project / "inner").read_text().strip())
    job.expect("COMPLETED")
    assert starts(job) == [f"rank {rank} of 2, 2 GPUs, seed 0" for rank in range(2)]
    assert (job.run / "starts.jsonl").exists()


def test_an_id_that_is_used_again_takes_nothing_of_the_older_job(project):
    older = Job(project, [], ["--seed", 1])
    older.expect("COMPLETED")
    (project / "hold").touch()
    job = Job(project, ["--hold"], ["--seed", 2])
    for folder in ("runs", "runs/snapshots"):
        (project / folder / f"job_{older.id}").rename(project / folder / f"job_{job.id}")
    slurm("scontrol", "release", job.id)
    wait_for_starts(job, 2)
    slurm("scancel", "--signal=USR1", job.id)
    hurry(job.id)
    (project / "hold").unlink()
    job.expect("COMPLETED", restarts=1)
    assert seeds_of_starts(project) == [[1], [2, 2]]


def test_nor_does_it_in_the_users_own_batch_script(project):
    def submit(seed, *options):
        script = f"python train.py --seed {seed} && python train.py"
        command = ["sbatch", "--parsable", "--mem=1G", *options, "--wrap", script]
        return Job.submitted_as(project, slurm(*command, cwd=project).strip())

    older = submit(1)
    older.expect("COMPLETED")
    job = submit(2, "--hold")
    older.run.rename(job.run)
    slurm("scontrol", "release", job.id)
    job.expect("COMPLETED")
    assert seeds_of_starts(project) == [[1, 1], [2, 2]]


def seeds_of_starts(project):
    files = sorted(project.glob("runs/job_*/starts.jsonl"))
    lines = [file.read_text().splitlines() for file in files]
    return [[json.loads(line)["settings"]["seed"] for line in each] for each in lines]
