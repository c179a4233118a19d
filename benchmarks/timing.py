"""Run each contender in a fresh process, in turns, and print medians and ratios."""

import contextlib
import multiprocessing
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch", "torch._dynamo", "timm", "lightning", "accelerate"])


@dataclass
class Bench:
    folder: Path
    device: str
    repeats: int
    photos: Path | None

    def compare(self, title: str, unit: str, contenders: Mapping[str, Callable[[], float]]) -> None:
        results: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(self.repeats):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                results[name].append(self.apart(contenders[name]))
        print_table(title, unit, results)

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
    """The ratios are of the first row's median to each row's."""
    first, *_ = medians = [statistics.median(values) for values in results.values()]
    print(f"\n{title}: median {unit}, range, and the first row's ratio to it")
    for (name, values), median in zip(results.items(), medians, strict=True):
        spread = f"{min(values):.4g} to {max(values):.4g}"
        print(f"  {name:<36}{median:>9.4g}   {spread:<20}{first / median:>6.2f}", flush=True)


@dataclass
class Clock:
    """Is told of each step's end, and times those after the warm-up."""

    warm_up: int
    steps: int
    device: str
    marks: list[float] = field(default_factory=list)
    seen: int = 0

    @property
    def total(self) -> int:
        return self.warm_up + self.steps

    def tick(self, *_: Any) -> None:
        self.seen += 1
        if self.seen in (self.warm_up, self.total):
            if self.device == "cuda":
                sys.modules["torch"].cuda.synchronize()
            self.marks.append(time.perf_counter())

    def milliseconds(self) -> float:
        return 1000 * (self.marks[1] - self.marks[0]) / self.steps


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
