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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
# A process that has asked CUDA's driver for GPUs, as an import may, cannot fork users of one.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch", "torch._dynamo", "timm", "lightning", "accelerate"])


@dataclass
class Timing:
    milliseconds: list[float] = field(default_factory=list)
    """Of a step, in each turn."""
    peak_bytes: int = 0


@dataclass
class Bench:
    folder: Path
    device: str
    repeats: int
    photos: list[Path]
    beside: str | None = None
    """A commit whose train.py runs too."""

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
        """Print the times or, with the `images` of a step, their rate."""
        rounds = self.repeats * (1 if self.device == "cuda" else 6)
        timings = replace(self, repeats=rounds).time_turns(block, contenders)
        shown = {
            name: [1000 * images / time if images else time for time in timing.milliseconds]
            for name, timing in timings.items()
        }
        print_table(title, "images/s" if images else "ms a step", shown)

    def time_turns(
        self, block: int, contenders: Mapping[str, Callable[["Clock"], None]], warm_up: int = 0
    ) -> dict[str, Timing]:
        """All are alive at once, and each runs a block of steps while the others are frozen.

        A shared machine's speed drifts within seconds, and this way it drifts alike for all.
        Loader workers freeze too, or they would work ahead for free.
        """
        timings, running = {name: Timing() for name in contenders}, {}
        try:
            # Each warms up alone: cuDNN picks its kernels by timing them, and keeps its picks.
            for name, contender in contenders.items():
                clock = Clock(block, self.repeats, self.device, warm_up or block)
                log = self.folder / f"{name}.txt"
                process = SERVER.Process(target=_run_with_clock, args=(log, contender, clock))
                process.start()
                clock.ours.close()
                pid, pipe = running[name] = process.pid or 0, clock.theirs
                pipe.recv()
                os.killpg(pid, signal.SIGSTOP)
            for turn in range(self.repeats):
                for name in list(running)[:: -1 if turn % 2 else 1]:
                    pid, pipe = running[name]
                    os.killpg(pid, signal.SIGCONT)
                    pipe.send(None)
                    milliseconds, timings[name].peak_bytes = pipe.recv()
                    timings[name].milliseconds.append(milliseconds)
                    os.killpg(pid, signal.SIGSTOP)
        except EOFError:
            sys.exit((self.folder / f"{name}.txt").read_text()[-3000:])
        finally:
            for pid, _ in running.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
        return timings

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

    def __init__(self, block: int, blocks: int, device: str, warm_up: int) -> None:
        self.block, self.total, self.device = block, warm_up + block * blocks, device
        self.ours, self.theirs = SERVER.Pipe()
        self.seen, self.began = -warm_up, 0.0

    def tick(self, *_: Any) -> None:
        self.seen += 1
        if self.seen >= 0 and self.seen % self.block == 0:
            if self.device == "cuda":
                sys.modules["torch"].cuda.synchronize()
            milliseconds = 1000 * (time.perf_counter() - self.began) / self.block
            self.ours.send((milliseconds, self._take_peak()))
            self.ours.recv()
            self.began = time.perf_counter()

    def _take_peak(self) -> int:
        """The most bytes on the GPU, or else in RAM, since the warm-up."""
        cuda = sys.modules["torch"].cuda
        if self.device == "cuda":
            if self.seen == 0:
                cuda.reset_peak_memory_stats()
            return cuda.max_memory_allocated()
        if self.seen == 0:
            Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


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
