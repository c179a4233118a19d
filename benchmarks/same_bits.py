"""Measure how far runs on several processes lie apart, and what `--bitwise` costs.

python benchmarks/same_bits.py default long cost sums
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from PIL import Image

from generated import generate_project, read_rows, start, train

IMAGE_BY_IMAGE = ["--task.whole_batches", "false"]  # the draws behind the documented losses

TURNS = 15


def distance(first: Path, second: Path) -> float:
    """The largest difference of any weight or buffer."""
    one, other = (torch.load(run / "checkpoints/latest/model.pt") for run in (first, second))
    return max((one[key] - other[key]).abs().max().item() for key in one)


def default(folder: Path) -> None:
    """The default run up to its first evaluation, in four micro-batches."""
    project = generate_project(folder)
    for processes in (1, 2, 3):
        flags = ["--micro_batch_size", 8, "--stop_at", 30, "--device", "cpu", *IMAGE_BY_IMAGE]
        row = train(project, folder / str(processes), *flags, processes=processes)[-1]
        apart = distance(folder / "1", folder / str(processes))
        print(f"{processes} process(es): val/loss {row['val/loss']:.6f}, weights {apart:.1e} apart")


def long(folder: Path) -> None:
    """One process, against a run that goes through 2, 3 and 4."""
    project = generate_project(folder)
    flags: list[object] = ["--steps", 2100, "--micro_batch_size", 8, "--eval_every", 700]
    flags += ["--task.model_args", "{widths: [8, 8, 16]}", "--task.image_size", 16]
    flags += ["--dropout", 0.1, "--task.mixup", 0.2, "--ema_decay", 0.99]
    flags += ["--device", "cpu", "--num_threads", 1]
    for mode in ("--deterministic", "--bitwise"):
        alone, mixed = folder / f"alone{mode}", folder / f"mixed{mode}"
        losses = [train(project, alone, *flags, *IMAGE_BY_IMAGE, mode)[-1]["val/loss"]]
        for turn, processes in enumerate((2, 3, 4), 1):
            rows = train(
                project,
                mixed,
                *flags,
                *IMAGE_BY_IMAGE,
                mode,
                "--stop_at",
                700 * turn,
                processes=processes,
            )
        losses.append(rows[-1]["val/loss"])
        print(f"{mode}: weights {distance(alone, mixed):.1e} apart, last val/loss {losses}")


def cost(folder: Path) -> None:
    """Four micro-batches a step, and a thread a process."""
    for number in range(64):
        file = folder / f"images/{number % 2}/{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.randint(0, 256, (128, 128, 3), np.uint8)).save(file)
    resnet: list[object] = ["--task.data", folder / "images", "--task.model", "resnet18"]
    resnet += ["--task.image_size", 112, "--batch_size", 64, "--micro_batch_size", 16]
    gpt: list[object] = ["--task.context_length", 64, "--batch_size", 48, "--micro_batch_size", 12]
    gpt += ["--task.max_val_tokens", 65, "--task.sample_length", 0]

    for task, flags in [("classification", resnet), ("language_model", gpt)]:
        project = generate_project(folder / task, task=task)
        flags += ["--device", "cpu", "--num_threads", 1, "--log_every", 1]
        flags += ["--steps", 1000, "--eval_every", 1000]
        for processes in (1, 2):
            print(f"{task} on {processes}: {_take_turns(project, flags, processes)}", flush=True)


def _take_turns(project: Path, flags: list[object], processes: int) -> str:
    """One run is frozen while the other steps, so that the machine's speed drifts alike."""
    runs = {mode: project / f"runs/{processes}{mode}" for mode in ("--bitwise", "--deterministic")}
    launchers, ratios = {}, []
    try:
        for mode, run in runs.items():
            launchers[mode] = psutil.Process(
                start(project, run, *flags, mode, processes=processes).pid
            )
            _time_a_step(launchers[mode], run)
        for turn in range(TURNS):
            order = list(runs)[:: -1 if turn % 2 else 1]
            seconds = {mode: _time_a_step(launchers[mode], runs[mode]) for mode in order}
            ratios.append(seconds["--bitwise"] / seconds["--deterministic"])
    finally:
        for launcher in launchers.values():
            _signal_all(launcher, signal.SIGKILL)
    low, median, high = statistics.quantiles(ratios)
    memory = {mode: round(read_rows(run)[-1]["train/memory_gb"], 2) for mode, run in runs.items()}
    return f"time ratio {median:.2f} (quartiles {low:.2f} and {high:.2f}), peak GB {memory}"


def _time_a_step(launcher: psutil.Process, run: Path) -> float:
    """For one sample. The step that was frozen does not count."""
    wanted = len(read_rows(run)) + 2
    _signal_all(launcher, signal.SIGCONT)
    while len(read_rows(run)) < wanted:
        if launcher.status() == psutil.STATUS_ZOMBIE:
            sys.exit(f"{run} has ended early.")
        time.sleep(0.05)
    _signal_all(launcher, signal.SIGSTOP)
    return 1 / float(read_rows(run)[wanted - 1]["train/samples_per_s"])


def _signal_all(launcher: psutil.Process, number: int) -> None:
    for process in [*launcher.children(recursive=True), launcher]:
        process.send_signal(number)


def sums(folder: Path) -> None:
    """Two ways to a sum that no process count changes, for a gradient as large as resnet18's."""
    torch.multiprocessing.spawn(_time_sums, (f"file://{folder}/meeting",), nprocs=2)


def _time_sums(rank: int, url: str) -> None:
    dist.init_process_group("gloo", url, rank=rank, world_size=2)
    torch.set_num_threads(1)
    gradient = torch.randn(11_200_000)
    flat, received, integers = gradient.clone(), gradient.clone(), gradient.long()

    def in_order() -> None:
        own_slice = flat.new_zeros(len(flat) // 2)
        for _ in range(2):
            dist.all_to_all_single(received, flat.zero_().add_(gradient))
            for part in received.chunk(2):
                own_slice += part
        dist.all_gather(list(flat.chunk(2)), own_slice)

    def fixed_point() -> None:
        """Without the search for a scale, which would come on top."""
        integers.zero_()
        for _ in range(2):
            integers.add_(torch.mul(gradient, 2.0**40, out=flat).round_().long())
        dist.all_reduce(integers)
        flat.copy_(integers).div_(2.0**40)

    times: dict[str, list[float]] = {"in_order": [], "fixed_point": []}
    for way in [in_order, fixed_point] * 9:
        began = time.perf_counter()
        way()
        times[way.__name__].append(1000 * (time.perf_counter() - began))
    if rank == 0:
        print({name: f"{statistics.median(each):.0f} ms" for name, each in times.items()})
    dist.destroy_process_group()


def main() -> None:
    works = {work.__name__: work for work in (default, long, cost, sums)}
    parser = argparse.ArgumentParser(description="Compare runs on several processes.")
    parser.add_argument("works", nargs="+", choices=list(works))
    for name in parser.parse_args().works:
        with tempfile.TemporaryDirectory() as folder:
            works[name](Path(folder))


if __name__ == "__main__":
    main()
