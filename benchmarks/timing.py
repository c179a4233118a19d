"""Run each contender in a fresh process, in turns, and print medians and ratios."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
# A process that has asked CUDA's driver for GPUs, as an import may, cannot fork users of one.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch", "torch._dynamo", "timm", "lightning", "accelerate"])


@dataclass
class Bench:
    folder: Path
    device: str
    repeats: int
    photos: list[Path]

    def compare(self, title: str, unit: str, contenders: Mapping[str, Callable[[], float]]) -> None:
        results: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(self.repeats):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                results[name].append(self.apart(contenders[name]))
        print_table(title, unit, results)

    def take_turns(
        self,
        title: str,
        block: int,
        contenders: Mapping[str, Callable[["Clock"], None]],
        images: int = 0,
    ) -> None:
        """All are alive at once, and each runs a block of steps while the others are frozen.

        A shared machine's speed drifts within seconds, and this way it drifts alike for all.
        With the `images` of a step, it prints their rate.
        """
        rounds, running = self.repeats * (1 if self.device == "cuda" else 6), {}
        results: dict[str, list[float]] = {name: [] for name in contenders}
        try:
            # Each warms up alone: cuDNN picks its kernels by timing them, and keeps its picks.
            for name, contender in contenders.items():
                clock, log = Clock(block, rounds, self.device), self.folder / f"{name}.txt"
                process = SERVER.Process(target=_run_with_clock, args=(log, contender, clock))
                process.start()
                clock.ours.close()
                pid, pipe = running[name] = process.pid or 0, clock.theirs
                pipe.recv()
                os.kill(pid, signal.SIGSTOP)
            for turn in range(rounds):
                for name in list(running)[:: -1 if turn % 2 else 1]:
                    pid, pipe = running[name]
                    os.kill(pid, signal.SIGCONT)
                    pipe.send(None)
                    results[name].append(pipe.recv())
                    os.kill(pid, signal.SIGSTOP)
        except EOFError:
            sys.exit((self.folder / f"{name}.txt").read_text()[-3000:])
        finally:
            for pid, _ in running.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
        shown = {n: [1000 * images / t if images else t for t in ts] for n, ts in results.items()}
        print_table(title, "images/s" if images else "ms a step", shown)

    def apart(self, function: Callable[[], T]) -> T:
        """Forked from a server that has done the imports, and with its output in a file."""
        log = self.folder / "output.txt"
        try:
            with ProcessPoolExecutor(1, SERVER, _prepare, (log,)) as pool:
                return pool.submit(function).result()
        except Exception:
            print(log.read_text()[-3000:], file=sys.stderr)
            raise


def _prepare(log: Path) -> None:
    multiprocessing.set_start_method("fork", force=True)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)


def print_table(title: str, unit: str, results: Mapping[str, Sequence[float]]) -> None:
    """A ratio is the median, over the turns, of the first row's value to this row's."""
    first = next(iter(results.values()))
    print(f"\n{title}: median {unit}, range, and the first row's ratio to it")
    for name, values in results.items():
        median, spread = statistics.median(values), f"{min(values):.4g} to {max(values):.4g}"
        ratio = statistics.median(a / b for a, b in zip(first, values, strict=False))
        print(f"  {name:<36}{median:>9.4g}   {spread:<20}{ratio:>6.3f}", flush=True)


class Clock:
    """Is told of each step's end. It times blocks of steps, and waits for its turn before each."""

    def __init__(self, block: int, blocks: int, device: str) -> None:
        self.block, self.total, self.device = block, block * (blocks + 1), device
        self.ours, self.theirs = SERVER.Pipe()
        self.seen, self.began = 0, 0.0

    def tick(self, *_: Any) -> None:
        self.seen += 1
        if self.seen % self.block == 0:
            if self.device == "cuda":
                sys.modules["torch"].cuda.synchronize()
            self.ours.send(1000 * (time.perf_counter() - self.began) / self.block)
            self.ours.recv()
            self.began = time.perf_counter()


def _run_with_clock(log: Path, contender: Callable[[Clock], None], clock: Clock) -> None:
    os.setsid()  # so that its loader workers end with it
    _prepare(log)
    contender(clock)


def enter(project: Path) -> None:
    os.chdir(project)
    sys.path.insert(0, str(project))


def run_train_py(project: Path, flags: Sequence[object], after_update: Callable[..., None]) -> None:
    """The project's own train.py, in this process, with nothing changed but the task's hook."""
    enter(project)
    from tasks.base import Task

    Task.after_update = after_update
    sys.argv = ["train.py", *map(str, flags)]
    with contextlib.suppress(SystemExit):
        runpy.run_path("train.py", run_name="__main__")
