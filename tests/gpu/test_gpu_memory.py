"""What --check expects of a start, a step, a save and a resume, against what they take."""

import ctypes
import os
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from support.faults import before_call, in_update, set_constant
from support.gpus import IS_SIMULATED, see_gpus, two_gpus

pytestmark = pytest.mark.gpu
MIB = 2**20
M_ARENA_MAX = -8

# Without attention, whose memory is not simulated. Each matrix is just above a power of two.
WIDE = """
    def build_model(self):
        blocks = [nn.Sequential(nn.Linear(1056, 1056), nn.GELU()) for _ in range(24)]
        return nn.Sequential(nn.Linear(8, 1056), *blocks, nn.Linear(1056, 3))

    def loss(self, model, batch, step):
        logits = model(batch[0]).float()
        activations = logits[..., None].expand(-1, -1, 2**17).sin().sin().sin().sin()
        return activations.mean((1, 2)).sum(), {}
"""


def _print_estimates(gpus):
    """In MiB, and then leave."""
    from engine.process.hardware import Hardware

    hardware = Hardware("the test", 1, gpus, gpus, None, None)
    set_constant("engine.checks.preflight.find_hardware", lambda: hardware)
    set_constant("engine.checks.estimates.GIB", MIB)
    set_constant("engine.checks.estimates.LIBRARY_BYTES", 0)
    before_call("engine.checks.estimates.is_writable", 1, sys.exit)()


def _note(moment, is_after_kernels=False):
    """The host's memory without mapped files, and the GPU's peak."""
    if is_after_kernels and IS_SIMULATED:  # which compute in the host's memory
        ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    host = 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
    host -= torch.cuda.memory_reserved() if IS_SIMULATED else 0
    if IS_SIMULATED and "RANK" in os.environ:  # gloo, in NCCL's place, stages in pinned memory
        host -= torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    device = torch.cuda.max_memory_allocated()
    print(f"{moment} on rank {os.environ.get('RANK', 0)}: {host / MIB} {device / MIB}", flush=True)


def _watch_memory():
    # Where the system grants huge pages, they add up to 2 MiB to each of these 4 MiB matrices.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "0"
    if IS_SIMULATED:  # malloc_trim cannot empty the arenas of the threads that compute its kernels
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    before_call("engine.run.Run.build_model", 1, partial(_note, "before"))()
    before_call("utils.parallel.place_model", 1, partial(_note, "start"))()
    before_call("engine.run.Run.load_checkpoint", 1, partial(_note, "placed"))()
    before_call("utils.checkpoint.load_optimizer_state", 1, partial(_note, "resume"))()
    in_update(1, partial(_note, "first step", True))()
    in_update(2, partial(_note, "step"))()
    before_call("torch.save", 1, partial(_note, "save", True))()


def measured(output):
    """By moment, rank 0's MiB on the host and on the GPU."""
    found = re.findall(r"^([a-z ]+) on rank 0: (\S+) (\S+)$", output, re.MULTILINE)
    return {m: float(host) for m, host, _ in found}, {m: float(gpu) for m, _, gpu in found}


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (None, ["--batch_size", 16]),
        pytest.param(2, ["--batch_size", 64, "--ema_decay", 0.9], marks=two_gpus),
        pytest.param(2, ["--batch_size", 32, "--parallel", "fsdp"], marks=two_gpus),
    ],
    ids=["alone", "ddp that accumulates", "fsdp"],
)
def test_the_estimates_are_within_a_fifth(own_task, run, ranks, flags):
    task, gpus = own_task(WIDE), ranks or 1
    flags = [*flags, "--device", "cuda", "--micro_batch_size", 16, "--num_workers", 0]
    check = task.train(run, *flags, "--check", before=[partial(_print_estimates, gpus)])
    step, start, save = map(float, re.findall(r"([\d.]+) GiB \(", check.output.replace(",", "")))

    def train(stop_at):
        before = [see_gpus(gpus), _watch_memory]
        result = task.train(run, *flags, "--stop_at", stop_at, ranks=ranks, before=before)
        return measured(result.expect().output)

    host, device = train(stop_at=2)
    print(f"Estimated: {step, start, save}; the host had {host}, and the GPU {device}")
    assert start == pytest.approx(gpus * (host["start"] - host["before"]), rel=0.2)
    assert step == pytest.approx(device["step"], rel=0.2)
    assert save == pytest.approx(host["save"] - host["first step"], rel=0.2)
    if not ranks:  # gloo, in NCCL's place, would keep buffers
        assert host["placed"] - host["before"] < 0.2 * start

    host, device = train(stop_at=3)
    resume = max(host["start"] - host["before"], host["resume"] - host["placed"])
    assert start == pytest.approx(gpus * resume, rel=0.2)
    assert step == pytest.approx(device["save"], rel=0.2)
