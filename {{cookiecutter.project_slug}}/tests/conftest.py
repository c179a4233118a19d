"""The tests run your task and your loop for a few steps, with the settings in quick.yaml."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine.loop.task import create_task
from engine.settings.load import load_config

PROJECT = Path(__file__).parent.parent
QUICK = ["--config", str(PROJECT / "tests/quick.yaml")]


@pytest.fixture
def task(monkeypatch):
    monkeypatch.chdir(PROJECT)
    return create_task(load_config(QUICK).task)


@pytest.fixture(scope="session")
def train():
    """Run train.py in `folder`, alone or under torchrun."""

    def train(folder, *flags, processes=1):
        launcher = (
            [sys.executable, "train.py"] if processes == 1 else ["bash", "scripts/torchrun.sh"]
        )
        result = subprocess.run(
            [*launcher, *QUICK, "--output_dir", str(folder), *map(str, flags)],
            cwd=PROJECT,
            env=os.environ | {"NPROC": str(processes), "NNODES": "1", "PYTHON": sys.executable},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return folder

    return train
