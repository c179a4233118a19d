"""A few steps of the real train.py. If your model or data are large, name smaller ones in QUICK."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from utils.runs.folder import read_rows

QUICK = "--steps 4 --batch_size 12 --micro_batch_size 4 --log_every 4 --eval_every 4 --device cpu"
QUICK += " --precision fp32 --parallel auto --optimizer.name sgd --optimizer.lr 0.001"


def train(run, *flags, processes=1):
    launcher = [sys.executable, "train.py"] if processes == 1 else ["bash", "scripts/torchrun.sh"]
    variables = {"NPROC": str(processes), "NNODES": "1", "PYTHON": sys.executable}
    command = [*launcher, *QUICK.split(), "--output_dir", run, *flags]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | variables, check=True)
    return torch.load(run / "checkpoints/latest/model.pt"), read_rows(run)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def test_a_resumed_run_is_the_unbroken_run(unbroken, tmp_path):
    train(tmp_path, "--stop_at", "2")
    hint = "Look for what changes in training but is not in `state`, or for an unseeded generator."
    torch.testing.assert_close(train(tmp_path), unbroken, rtol=0, atol=0, msg=hint)


def test_two_processes_make_the_same_updates(unbroken, tmp_path):
    hint = "Look for what differs from process to process, such as an unseeded generator."
    on_two = train(tmp_path, processes=2)
    torch.testing.assert_close(on_two, unbroken, rtol=1e-2, atol=1e-4, msg=hint)
