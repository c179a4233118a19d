"""scripts/slurm.sbatch on a real two-node SLURM cluster."""

import json
import os
import shlex

import pytest
import torch
import yaml

from support.processes import wait_for
from support.projects import EVERYTHING, TINY, assert_same_run, generate, meta, rows
from support.slurm import Job, preempt_all, slurm

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.usefixtures("cluster"),
]

# Added to the task, so that a test decides how far a run gets: a file `hold_N` holds it after
# step N, until the file goes or a signal comes.
GATE = """
    def after_update(self, model, step):
        import __main__, os, time

        while os.path.exists(f"hold_{step}") and not __main__.stop_request:
            open(f"held_{step}", "w").close()
            time.sleep(0.05)
"""


def gated_project(folder, *holds, **answers):
    project = generate(folder, **{"cpus_per_task": 2, "gpus_per_node": 0} | answers)
    with (project / "tasks/classification/task.py").open("a") as file:
        file.write(GATE)
    for step in holds:
        (project / f"hold_{step}").touch()
    return project


def test_warned_once_and_preempted_once_ends_as_the_unbroken_job(tmp_path, images, train):
    needed = ("PATH", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")
    env_setup = shlex.join(["export", *(f"{name}={os.environ[name]}" for name in needed)])
    answers = {"nodes": 2, "gpus_per_node": 1, "slurm_time": 60, "env_setup": env_setup}
    project = gated_project(tmp_path, 3, 11, **answers, slurm_partition="grace")
    (project / "mine.yaml").write_text("optimizer:\n  lr: 0.002\n")
    flags = [*EVERYTHING, "--task.data", images, "--config", "mine.yaml"]
    job = Job(project, ["--export=NONE"], flags)

    job.wait_until_held(3)
    for name in ("mine.yaml", "train.py", "configs/default.yaml", "scripts/snapshot.py"):
        (project / name).write_text("edited while the job was running")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")  # SLURM itself then warns it
    wait_for(lambda: job["Restarts"] == "1", "the requeue")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert meta(job.run)["step"] == 3

    job.wait_until_held(11)
    preempt_all()
    output = job.expect("COMPLETED", restarts=2)
    assert "2 on 2 node(s)" in output and "Stopped at step 11" in output
    assert "Traceback" not in output and "Changed setting" not in output

    train(tmp_path / "unbroken", *EVERYTHING, "--optimizer.lr", 0.002, ranks=2).expect()
    assert_same_run(job.run, tmp_path / "unbroken")


def test_a_preempted_job_goes_on_from_its_shards(tmp_path, images, train):
    project = gated_project(tmp_path, 3, nodes=2, parallel="fsdp", slurm_partition="grace")
    flags = [*EVERYTHING, "--steps", 6, "--checkpoint_format", "sharded"]
    job = Job(project, [], [*flags, "--task.data", images])
    job.wait_until_held(3)
    preempt_all()
    output = job.expect("COMPLETED", restarts=1)
    assert "2 on 2 node(s)" in output and "Stopped at step 3" in output
    assert "Traceback" not in output and len(meta(job.run)["shards"]) == 3

    train(tmp_path / "unbroken", *flags, "--parallel", "fsdp", ranks=2).expect()
    assert_same_run(job.run, tmp_path / "unbroken")


def test_a_cancelled_job_saves_and_stays_cancelled(tmp_path, images):
    project = gated_project(tmp_path, 2, gpus_per_node=1)
    job = Job(project, ["--gpus-per-node", 2], [*EVERYTHING, "--task.data", images])
    job.wait_until_held(2)
    slurm("scancel", job.id)
    assert "2 on 1 node(s)" in job.expect("CANCELLED")
    assert meta(job.run)["step"] == 2


def test_a_crash_and_a_mistake_are_not_requeued(tmp_path, images):
    project = gated_project(tmp_path)
    with (project / "tasks/classification/task.py").open("a") as file:
        file.write("        assert os.environ['SLURM_PROCID'] == '0', 'the planted fault'\n")
    mistake = Job(project, [], ["--epoch", 3])
    assert mistake.expect("FAILED").count("error:") == 1 and mistake["ExitCode"] == "2:0"
    assert not (project / "runs").exists()
    output = Job(project, ["--nodes", 2], [*TINY, "--task.data", images]).expect("FAILED")
    assert "on rank 1: the planted fault" in output and output.count("Traceback") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use them")
def test_gpus_that_torch_cannot_use_are_refused(tmp_path):
    job = Job(generate(tmp_path, task="custom"), [], [])
    assert "--device cpu" in job.expect("FAILED") and job["ExitCode"] == "2:0"
    assert not job.run.exists()


def test_a_job_that_gets_nowhere_gives_up(tmp_path, images):
    # The warning comes while torch is being imported, as on a slow disk with a short limit.
    project = gated_project(tmp_path)
    warn = 'import os; os.system("scancel --signal USR1 $SLURM_JOB_ID")\n'
    (project / "engine/loop/passes.py").write_text(
        warn + (project / "engine/loop/passes.py").read_text()
    )
    job = Job(project, [], [*TINY, "--task.data", images])
    assert "made no step" in job.expect("FAILED", restarts=1)


def test_an_array_takes_its_flags_from_a_sweep(tmp_path, images):
    project = gated_project(tmp_path, 2)
    (project / "sweep.txt").write_text(
        "# rates\n--optimizer.lr 0.01 --task.data_dir '$(touch x) y'\n\n"
        "--optimizer.lr 0.02 --freeze typo\n"
    )
    flags = [
        *TINY,
        "--task.data",
        images,
        "--steps",
        3,
        "--seed",
        "{index}",
        "--output_dir",
        "sweep",
    ]
    array = Job(project, ["--array", "0-1%1"], flags, SWEEP="sweep.txt")
    array.wait_until_held(2)
    (project / "sweep.txt").write_text("--epochs 1\n--epochs 1")
    (project / "hold_2").unlink()
    wait_for(array.is_over, "the array")
    assert "'typo'" in array.output() and "--array 1 and --output_dir sweep" in array.output()
    assert len(list(project.glob("runs/snapshots/*"))) == 1

    kept = project / "sweep/sweep.txt"
    kept.write_text(kept.read_text().replace("typo", "stem"))
    Job(project, ["--array", "1"], [*flags, "--stop_at", 1]).expect("COMPLETED")
    assert "Resuming from sweep/task_1" in Job(project, ["--array", "1"], flags).expect("COMPLETED")
    saved = [yaml.safe_load((project / f"sweep/task_{n}/config.yaml").read_text()) for n in (0, 1)]
    assert [(s["seed"], s["optimizer"]["lr"]) for s in saved] == [(0, 0.01), (1, 0.02)]
    assert saved[0]["task"]["data_dir"] == "$(touch x) y" and not (project / "x").exists()
    assert [rows(project / f"sweep/task_{n}")[-1]["step"] for n in (0, 1)] == [3, 3]
    inside = Job(project, ["--array", "0"], ["--output_dir", "sweep/task_0"])
    assert "Did you mean sweep?" in inside.expect("FAILED")
    too_long = Job(project, ["--array", "2"], flags, SWEEP="sweep.txt")
    assert "none for index 2" in too_long.expect("FAILED")


def test_srun_and_plain_python_inside_an_allocation(tmp_path, images):
    project = generate(tmp_path)
    script = 'python train.py "$@" && srun python train.py "$@"'
    flags = [*TINY, "--task.data", images, "--steps", 2]
    output = slurm(
        "salloc",
        "-N2",
        "-n3",
        "--mem=8G",
        "bash",
        "-c",
        script,
        "-",
        *flags,
        cwd=project,
        timeout=240,
    )
    assert "1 on 1 node(s)" in output and "3 on 2 node(s)" in output
    for run in ("run_1", "run_2"):
        assert json.loads((project / "runs" / run / "starts.jsonl").read_text())["command"]
