"""What a run pays beside its steps: for a checkpoint, for its start, and in memory."""

import os
import re
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from generated import generate_at, generate_project
from timing import Bench, enter, print_table, run_train_py


def _let_minutes_pass() -> None:
    """As between a real run's saves: the background thread gets done."""
    from utils.storage.background import THREAD_NAME

    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()


def _time_saves(project: Path, device: str, saves: int) -> dict[str, list[float]]:
    """After each of the run's saves is written, the same state goes through torch.save."""
    enter(project)
    import utils.checkpoint

    real_save, pauses, plain = utils.checkpoint.save_checkpoint, [], []

    def timed_save(directory: Path, step: int, state: Any, *args: Any, **options: Any) -> None:
        _let_minutes_pass()
        began = time.perf_counter()
        real_save(directory, step, state, *args, **options)
        pauses.append(time.perf_counter() - began)
        _let_minutes_pass()
        began = time.perf_counter()
        with open(f"plain_{step}.pt", "wb") as file:
            torch.save({name: state[name].state_dict() for name in ("model", "optimizer")}, file)
            file.flush()
            os.fsync(file.fileno())
        plain.append(time.perf_counter() - began)
        os.unlink(file.name)

    utils.checkpoint.save_checkpoint = timed_save
    flags = ["--task.model_args", "{layers: 8, width: 1024, heads: 8}", "--device", device]
    flags += ["--task.context_length", "8", "--batch_size", "2", "--task.max_val_tokens", "9"]
    flags += ["--task.sample_length", "0", "--steps", str(saves), "--save_every", "1"]
    run_train_py(project, [*flags, "--keep_checkpoints", 1, "--num_workers", 1], lambda *_: None)
    return {"train.py": pauses, "synced torch.save": plain}


def save(bench: Bench) -> None:
    project = generate_project(bench.folder, task="language_model")
    results = bench.apart(partial(_time_saves, project, bench.device, bench.repeats))
    print_table("A checkpoint of 101 M parameters with AdamW", "s of standstill", results)


def _seconds_until(project: Path, mark: bytes, *arguments: str) -> float:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=project, stdout=subprocess.PIPE) as run:
        assert run.stdout
        next(line for line in run.stdout if mark in line)
        seconds = time.perf_counter() - began
        run.kill()
    return seconds


def start_up(bench: Bench) -> None:
    project = generate_project(bench.folder)
    until = partial(_seconds_until, project)
    flags = ["train.py", "--log_every", "1", "--device", bench.device]
    until(b"step 1/", *flags)  # draws the sample, and fills Python's caches
    contenders = {
        "to the end of the first step": partial(until, b"step 1/", *flags),
        "import torch, timm": partial(until, b"done", "-uc", "import torch, timm; print('done')"),
        "--help": partial(until, b"usage", "train.py", "--help"),
    }
    bench.compare("The start of the default run", "s", contenders)


BARE_SCRIPT = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(32, 8)).square().mean().backward()
optimizer.step()
torch.save(model.state_dict(), "model.pt")
"""


def _cpu_seconds(project: Path, *arguments: str) -> float:
    before = os.times()
    subprocess.run([sys.executable, *arguments], cwd=project, check=True)
    after = os.times()
    return after.children_user + after.children_system - sum(before[2:4])


def one_step(bench: Bench) -> None:
    projects = {"train.py": generate_project(bench.folder, task="custom")}
    if bench.beside:
        earlier = generate_at(bench.beside, bench.folder, task="custom")
        projects[f"train.py of {bench.beside}"] = earlier
    flags = ["train.py", "--steps", "1", "--quiet", "--device", bench.device]
    contenders = {name: partial(_cpu_seconds, place, *flags) for name, place in projects.items()}
    contenders["a bare script"] = partial(_cpu_seconds, bench.folder, "-c", BARE_SCRIPT)
    for contender in contenders.values():
        contender()  # fills Python's caches
    bench.compare("A whole run of one step, with its evaluation and save", "CPU s", contenders)


def _resident(project: Path, device: str) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    status = Path("/proc/self/status")

    def note(task: Any, model: Any, step: int) -> None:
        for mark in (300, 3000):
            if mark - 50 < step <= mark:
                kilobytes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text())
                found.setdefault(f"near step {mark}", []).append(sum(map(int, kilobytes)) / 1000)

    flags = ["--steps", 3000, "--eval_every", 100, "--batch_size", 8, "--device", device]
    run_train_py(project, [*flags, "--ema_decay", 0.99], note)
    return found


def memory(bench: Bench) -> None:
    results = bench.apart(partial(_resident, generate_project(bench.folder), bench.device))
    print_table(
        "Memory without mapped files, with an evaluation and a save every 100 steps", "MB", results
    )
