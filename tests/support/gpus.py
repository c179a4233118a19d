"""For the tests marked `gpu`, which run on real GPUs or under simulated_gpu/run."""

import os
from functools import partial

import pytest
import torch

IS_SIMULATED = "SIMULATED_GPU" in os.environ
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="only for the simulated GPU")


def real_gpu(lacking):
    return pytest.mark.skipif(IS_SIMULATED, reason=f"the simulated GPU has no {lacking}")


def see_gpus(count):
    """Plant it in a run, which then finds only so many."""
    return partial(_see_gpus, count)


def _see_gpus(count):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])
