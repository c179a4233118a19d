"""The default number of loader workers follows the CPUs that a process really has."""

import os

import psutil
import pytest
import torch

from engine.loop.loading import Loaders
from support.faults import in_update
from support.projects import logged
from utils.distributed import World
from utils.launcher import Launch, cpus_per_process


def loaders(device, cpus, num_workers="auto"):
    return Loaders(list, World(0, 0, 1, 1, 1, torch.device(device), 0, cpus), 0, num_workers)


@pytest.mark.parametrize(
    ("device", "cpus", "workers"),
    [("cuda", 1, 0), ("cuda", 16, 15), ("cuda", 99, 32), ("cpu", 8, 0), ("mps", 10, 0)],
)
def test_a_gpu_gets_all_cpus_but_one(device, cpus, workers):
    assert loaders(device, cpus).workers == workers


def test_the_affinity_counts():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert cpus_per_process(Launch()) == 1
    finally:
        os.sched_setaffinity(0, before)


def test_the_cure_for_waiting_names_spare_cpus_or_asks_for_more():
    assert "to spare, so try --num_workers 15" in loaders("cuda", 16, 2).cure_for_waiting()
    assert "--cpus-per-task" in loaders("cuda", 16).cure_for_waiting()


def _count_workers():
    print("workers:", len(psutil.Process().children()))


def test_all_validation_splits_share_their_workers(own_task, run, tmp_path):
    task = own_task("""
    def validation_splits(self):
        return ["a", "bb", "ccc", "dddd", "eeeee", "ffffff"]

    def build_dataset(self, split):
        return TensorDataset(*points(split, 3 * len(split)))
    """)
    output = (
        task.train(run, "--num_workers", 2, before=[in_update(9, _count_workers)]).expect().output
    )
    assert "workers: 4\n" in output
    task.train(tmp_path / "no_workers").expect()
    assert logged(run) == logged(tmp_path / "no_workers")
