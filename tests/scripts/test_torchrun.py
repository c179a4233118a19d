"""scripts/torchrun.sh, with the real torchrun."""

import os
import signal
import socket
import subprocess

import pytest

from support.processes import TIMEOUT, live_processes, wait_for
from support.projects import EVERYTHING, assert_same_run, generate, meta, rows

STUCK = """
    def after_update(self, model, step):
        open("is stuck", "w").close()
        __import__("threading").Event().wait()
"""


@pytest.fixture
def launch(project, images, tmp_path):
    """From another folder, with a relative run folder that has a space in its name."""
    started = []

    def launch(*flags, project=project, **variables):
        flags = ["--task.data", images, "--output_dir", "my run", *EVERYTHING, *flags]
        started.append(
            subprocess.Popen(
                [project / "scripts/torchrun.sh", *map(str, flags), "--task.data_dir", tmp_path],
                cwd=tmp_path,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield launch
    for process in started:
        process.kill()


def finish(process, status):
    output = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def wait_for_a_row(run):
    wait_for(
        lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, "a row"
    )


@pytest.mark.slow
def test_one_node_then_two_make_the_same_run(launch, train, tmp_path):
    output = finish(launch("--stop_at", 7, NPROC=2), 0)
    assert output.count("2 on 1 node(s), parallel: ddp") == 1
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    meeting = {"NPROC": 1, "NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    nodes = [launch(NODE_RANK=rank, **meeting) for rank in (0, 1)]
    assert ["2 on 2 node(s)" in finish(node, 0) for node in nodes] == [True, False]
    train(tmp_path / "reference", *EVERYTHING, ranks=2).expect()
    assert_same_run(tmp_path / "my run", tmp_path / "reference")


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("flags", "variables", "advice"),
    [
        (["--log", 1], {}, "unknown setting 'log'"),
        (["--task.data", "nowhere/near"], {}, "does not exist"),
        (["--task.model", "resnet_18"], {}, "'resnet18'"),
        ([], {"NPROC": "two"}, "NPROC"),
        ([], {"NNODES": 2}, "MASTER_ADDR"),
        ([], {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "NODE_RANK": 2}, "NODE_RANK"),
    ],
    ids=str,
)
def test_a_mistake_is_told_once_with_status_2(launch, tmp_path, flags, variables, advice):
    (message,) = finish(launch(*flags, **{"NPROC": 2} | variables), 2).splitlines()
    assert advice in message and not list(tmp_path.iterdir())


def test_a_signal_reaches_the_workers_and_their_status_comes_back(launch, tmp_path):
    process = launch("--steps", 10**6, "--save_every", 10**6, "--eval_every", 10**6)
    wait_for_a_row(tmp_path / "my run")
    process.send_signal(signal.SIGUSR1)
    assert "Stopped at step" in finish(process, 75)
    assert meta(tmp_path / "my run")["step"] >= rows(tmp_path / "my run")[-1]["step"]
    assert not live_processes(tmp_path)


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_orphans(launch, tmp_path):
    process = launch("--steps", 10**6, "--num_workers", 0, NPROC=2)
    wait_for_a_row(tmp_path / "my run")
    assert len(live_processes(tmp_path)) == 3
    process.kill()
    wait_for(lambda: not live_processes(tmp_path), "all processes to end", timeout=60)


@pytest.fixture
def stuck(launch, tmp_path):
    """Two ranks that hang, as they would in a collective on GPUs."""
    project = generate(tmp_path / "stuck")
    with (project / "tasks/classification/task.py").open("a") as file:
        file.write(STUCK)
    process = launch("--num_workers", 0, project=project, NPROC=2)
    wait_for((tmp_path / "is stuck").exists, "the workers to get stuck")
    return process


@pytest.mark.slow
def test_a_stuck_rank_ends_within_a_minute_of_another_ones_death(stuck, tmp_path):
    os.kill(max(set(live_processes(tmp_path)) - {stuck.pid}), signal.SIGKILL)
    wait_for(lambda: not live_processes(tmp_path), "all processes to end", timeout=60)
    assert "was killed by SIGKILL" in finish(stuck, 1)


@pytest.mark.slow
def test_a_second_ctrl_c_ends_ranks_that_are_stuck(stuck, tmp_path):
    stuck.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in stuck.stdout)
    stuck.send_signal(signal.SIGINT)
    wait_for(lambda: not live_processes(tmp_path), "all processes to end", timeout=20)
    assert stuck.wait() == 130
