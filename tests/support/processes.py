"""Real processes, forked from a server that has already imported torch and timm."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import re
import runpy
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from support.faults import set_constant

TIMEOUT = 240
# A process that has asked CUDA's driver for GPUs, as an import may, cannot fork users of one.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.utils.tensorboard"),
        *("timm", "fvcore.nn", "transformers.models.llama.modeling_llama", "pytest"),
        *("transformers.models.auto.tokenization_auto", "jsonargparse", "docstring_parser"),
        *("peft", "loky", "clevercsv", "bs4", "torch.distributed.checkpoint"),
        *("attrs", "xopen", "simplejpeg", "torchvision.transforms.v2", "PIL.PngImagePlugin"),
        *(
            "tensorboard.plugins.hparams.metadata",
            "sacrebleu",
            "transformers.models.auto.modeling_auto",
        ),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "t5", "gpt2")),
    ]
)


def wait_for(condition, what, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def live_processes(text):
    """The ids of the processes that have `text` in their command line."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if str(text).encode() in file.read_bytes():
                found.append(int(file.parent.name))
    return found


def group_is_alive(group):
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = file.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                return True
    return False


@dataclass
class Result:
    statuses: list[int]
    output: str

    @property
    def status(self):
        assert len(set(self.statuses)) == 1, f"{self.statuses}\n{self.output}"
        return self.statuses[0]

    def expect(self, status=0):
        if torch.__version__ < "2.11" and "needs torch 2.11" in self.output:
            pytest.skip("needs a newer torch, and says so")
        assert self.status == status, self.output
        return self

    def expect_clean(self):
        """Status 0, and no warning from the project or from a library."""
        assert not re.search(r"\bwarning|Warning", self.expect().output), self.output
        return self

    def expect_mistake(self, *words):
        """Status 2, and one message without a traceback."""
        self.expect(2)
        assert self.output.count("error:") == 1 and "Traceback" not in self.output, self.output
        for word in words:
            assert word in self.output, self.output
        return self


class Job:
    """The ranks of one start. Each leads a process group, which its loader workers join."""

    def __init__(self, target, arguments, ranks):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.processes = [
            SERVER.Process(target=_enter, args=(self.folder, rank, ranks, target, arguments))
            for rank in range(ranks or 1)
        ]
        for process in self.processes:
            process.start()

    def wait(self, timeout=TIMEOUT):
        try:
            wait_for(self.is_over, "the ranks", timeout)
        except BaseException:
            self.kill()
            print(self.output())
            raise
        return Result([process.exitcode for process in self.processes], self.output())

    def is_over(self):
        return not any(process.is_alive() for process in self.processes)

    def output(self):
        return (self.folder / "output").read_text()

    def kill(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def has_survivors(self):
        return any(group_is_alive(process.pid) for process in self.processes)


def _enter(folder, rank, ranks, target, arguments):
    gc.freeze()  # or each collection would walk, and so copy, all that the server has imported
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # Under PYTHONUNBUFFERED, print writes a line's end apart, and another rank can come between.
    sys.stdout.reconfigure(write_through=False, line_buffering=True)
    if ranks:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    target(f"file://{folder}/meeting", *arguments)


def start_training(project, flags, ranks=None, before=(), script="train.py"):
    """Start a project's train.py. With `ranks` None, as plain python does; else as a launcher.

    Each function in `before` runs first in every rank, to plant a fault.
    """
    return Job(
        _train, (project, [str(flag) for flag in flags], pickle.dumps(before), script), ranks
    )


def _train(url, project, flags, before, script):
    os.chdir(project)
    sys.path.insert(0, str(project))
    sys.dont_write_bytecode = False  # the server may have been started with that flag
    sys.argv = [script, *flags, "--dist_url", url]
    if not (project / "engine").is_dir():  # a minimal project has no such flag
        del sys.argv[-2:]
        set_constant("utils.distributed._address_of_meeting", lambda launch: url)
    for function in pickle.loads(before):  # only now, so that they import this project's code
        function()
    runpy.run_path(script, run_name="__main__")


def on_ranks(ranks, function, *arguments, device="cpu"):
    """What `function(world, *arguments)` returns on each rank of a real process group."""
    job = Job(_call, (function, arguments, device), ranks)
    job.wait().expect(0)
    return [pickle.loads((job.folder / str(rank)).read_bytes()) for rank in range(ranks or 1)]


def _call(url, function, arguments, device):
    from utils.distributed import end_training, gather_objects, init_training

    world = init_training(device, dist_url=url, timeout_minutes=2)
    result = function(world, *arguments)
    Path(url.removeprefix("file://")).with_name(str(world.rank)).write_bytes(pickle.dumps(result))
    gather_objects(None)
    end_training()
