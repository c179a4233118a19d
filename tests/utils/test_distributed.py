import copy
import os
import pickle
import re
import signal
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.processes import Job, on_ranks
from utils.distributed import (
    NoOp,
    distribute_bn,
    end_training,
    gather_objects,
    init_training,
    reduce_tensor,
)
from utils.errors import UsageError
from utils.launcher import Launch, cpus_per_process, find_launcher
from utils.runs.exits import agree_on_step

SRUN = {
    "SLURM_JOB_ID": "81",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "99",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_STEP_NODELIST": "gpu[01-02,07],cpu1",
    "SLURM_PROCID": "4",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "2",
}


def test_srun_gives_the_world():
    launch = find_launcher(SRUN)
    assert (launch.launcher, launch.rank, launch.world_size) == ("srun", 4, 5)
    assert (launch.local_rank, launch.local_world_size, launch.nodes) == (0, 1, 3)


@pytest.mark.parametrize(
    ("nodes", "host"),
    [
        ("gpu[01-03,07],cpu1", "gpu01"),
        ("a,b[1-2]", "a"),
        ("r[2,4]n[07-09]", "r2n07"),
        ("x-1", "x-1"),
    ],
)
def test_srun_ranks_meet_on_the_first_node(nodes, host):
    assert find_launcher(SRUN | {"SLURM_STEP_NODELIST": nodes}).url.startswith(f"tcp://{host}:")


def test_jobs_and_steps_get_ports_of_their_own():
    ids = [{"SLURM_JOB_ID": str(j), "SLURM_STEP_ID": str(s)} for j in range(500) for s in range(5)]
    assert len({find_launcher(SRUN | pair).url for pair in ids}) == len(ids)


@pytest.mark.parametrize(
    "shell", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, SRUN | {"SLURM_PTY_PORT": "1"}]
)
def test_a_shell_is_alone(shell):
    assert find_launcher(shell) == Launch()


def test_torchrun_inside_a_job_counts():
    torchrun = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert find_launcher(SRUN | torchrun) == Launch("torchrun", 3, 1, 4, 2, 2)


def test_processes_share_the_usable_cpus(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 12)
    assert cpus_per_process(Launch("torchrun", local_world_size=4)) == 3
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert cpus_per_process(Launch("srun", local_world_size=4)) == 6


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    world = init_training()
    assert (world.device.type, world.world_size, world.is_logger) == ("cpu", 1, True)
    assert torch.backends.cudnn.benchmark and not dist.is_initialized()
    with pytest.raises(UsageError, match="no GPU"):
        init_training("cuda")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert init_training().device.type == "mps"


@pytest.mark.parametrize(("launcher", "gpus", "index"), [("srun", 1, 0), ("torchrun", 4, 3)])
def test_each_rank_gets_its_gpu(monkeypatch, launcher, gpus, index):
    from utils.distributed import pick_device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")
    assert pick_device("auto", Launch(launcher, 3, 3, 4, 4)) == torch.device("cuda", index)
    with pytest.raises(UsageError, match="8 processes"):
        pick_device("auto", Launch(launcher, 0, 0, 8, 8))


def _start_with_four_variables(url, hosts):
    rank = int(os.environ["RANK"])
    del os.environ["LOCAL_RANK"]
    socket.gethostname = lambda: hosts[rank]
    world = init_training("cpu", dist_url=url)
    print(f"<{rank}: {world.local_rank} of {world.local_world_size}, {world.nodes} nodes>")
    gather_objects(None)
    end_training()


def test_ranks_find_their_nodes_if_the_launcher_does_not_say():
    output = Job(_start_with_four_variables, ["aba"], 3).wait().expect().output
    places = ["<0: 0 of 2, 2 nodes>", "<1: 0 of 1, 2 nodes>", "<2: 1 of 2, 2 nodes>"]
    assert sorted(re.findall("<.*?>", output)) == places


def test_a_task_that_inherits_a_terminals_variables_still_joins():
    inherited = {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}
    assert find_launcher(SRUN | inherited) == find_launcher(SRUN) != Launch()


def _join_again(world):
    world = init_training("cpu", logger_rank=1, deterministic=True)
    flags = torch.backends.cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return world, dist.get_backend(), flags, torch.backends.cudnn.benchmark


def test_cpu_processes_form_a_group():
    for rank, (world, backend, flags, benchmark) in enumerate(on_ranks(2, _join_again)):
        assert (world.rank, world.local_rank, world.world_size, world.nodes) == (rank, rank, 2, 1)
        assert (world.local_world_size, world.is_logger, backend) == (2, rank == 1, "gloo")
        assert flags == (True, True) and not benchmark


def reduce_everything(world):
    rank, device = world.rank, world.device
    given = torch.tensor([rank, 2 * rank + 2], device=device)
    with mock.patch.object(dist, "barrier", side_effect=AssertionError):
        results = {
            mode: reduce_tensor(given, mode).tolist() for mode in ("sum", "mean", "and", "or")
        }
        results["numbers"] = [reduce_tensor(rank**2, "mean"), reduce_tensor(0.1, "sum")]
        results["flags"] = [reduce_tensor(rank == 1, mode) for mode in ("and", "or", "sum")]
        part = torch.full(([2, 0, 1][rank], 2), rank, device=device)
        results["cat"] = reduce_tensor(part if rank != 1 else torch.tensor([]), "cat").tolist()
        results["cat of nothing"] = reduce_tensor(torch.empty(0, device=device), "cat").tolist()
        results["cat of numbers"] = reduce_tensor(rank, "cat").tolist()
    assert given.tolist() == [rank, 2 * rank + 2]
    return results


def test_reduce_tensor_over_three_ranks():
    expected = {
        "sum": [3, 12],
        "mean": [1.0, 4.0],
        "and": [False, True],  # 2, 4 and 6 share no bit
        "or": [True, True],
        "numbers": [5 / 3, 0.1 + 0.1 + 0.1],
        "flags": [False, True, 1],
        "cat": [[0, 0], [0, 0], [2, 2]],
        "cat of nothing": [],
        "cat of numbers": [0, 1, 2],
    }
    assert on_ranks(3, reduce_everything) == [expected] * 3


def test_reduce_tensor_alone():
    given = torch.tensor([1, 2])
    for mode in ("sum", "mean", "cat"):
        result = reduce_tensor(given, mode)
        assert result.tolist() == [1, 2]
        result += 1
    assert given.tolist() == [1, 2]
    with pytest.raises(ValueError, match="sum, mean, cat, and, or"):
        reduce_tensor(given, "avg")
    with pytest.raises(TypeError):
        reduce_tensor(given)


def _agree(world):
    received = [set(), {signal.SIGUSR1}, {signal.SIGTERM}][world.rank]
    return agree_on_step(world.rank + 1, received, world.rank == 1), agree_on_step(0, set())


def test_ranks_agree_and_cancelling_beats_requeueing():
    assert on_ranks(3, _agree) == [((6, signal.SIGTERM, True), (0, None, False))] * 3


def _distribute(world, mode):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm2d(3), nn.BatchNorm3d(1))
    for layer in model:
        layer.running_mean.fill_(world.rank + 1)
        layer.running_var.fill_(0.1)
        layer.num_batches_tracked.fill_(3 - world.rank)
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast,
    ):
        distribute_bn(model, mode)
    return model.state_dict(), all_reduce.call_count + broadcast.call_count


@pytest.mark.parametrize(("mode", "mean"), [("reduce", 2), ("broadcast", 1)])
def test_distribute_bn_takes_one_collective(mode, mean):
    results = on_ranks(3, _distribute, mode)
    for state, collectives in results:
        assert collectives == 1
        assert state["1.running_mean"].tolist() == [mean] * 3
        assert torch.equal(state["2.running_var"], torch.tensor([0.1]))
        torch.testing.assert_close(state, results[0][0], rtol=0, atol=0)


def test_distribute_bn_alone():
    model = nn.BatchNorm1d(2)
    model.running_mean.fill_(5)
    distribute_bn(model, "reduce")
    assert model.running_mean.tolist() == [5, 5]
    with pytest.raises(ValueError, match="reduce, broadcast"):
        distribute_bn(model, "redcue")


def test_noop_takes_anything_but_hides_no_error():
    nothing = NoOp()
    assert nothing.a.b(1, c=2).d()() is nothing
    with pytest.raises(KeyError), nothing.timer("x") as timer:
        timer.update()
        raise KeyError
    assert isinstance(pickle.loads(pickle.dumps(copy.deepcopy(nothing))), NoOp)
