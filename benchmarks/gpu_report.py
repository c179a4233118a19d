"""Time a generated project beside hand-tuned scripts, run the CUDA tests, and write the table.

make peers         # once, where there is a network
make gpu-report    # without a GPU, it gives the CPU's ratios at a smaller size
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import verdict_works
from generated import TEMPLATE
from timing import Bench, Timing
from verdict_works import SIZES, Size

SECONDS_FOR_THE_TESTS = 120


class Row(NamedTuple):
    title: str
    work: Callable[[Bench, Size, Path | None], list[Timing]]
    peer: str
    peer_file: str | None
    speed_goal: float
    memory_goal: float | None = None


ROWS = {
    "memory": Row(
        "resnet50 from memory", verdict_works.resnet_from_memory, "a bare loop", None, 0.98
    ),
    "jpegs": Row(
        "resnet50 from JPEG files",
        verdict_works.resnet_from_jpegs,
        "timm's train.py",
        "timm/train.py",
        1.3,
    ),
    "gpt": Row(
        "GPT-2 124 M, compiled",
        verdict_works.gpt2,
        "nanoGPT's bench.py",
        "nanoGPT/bench.py",
        1.05,
        0.8,
    ),
    "lora": Row("LoRA on chats", verdict_works.lora_on_chats, "TRL's SFTTrainer", None, 1.5),
    "small": Row(
        "a small network on 32-pixel images",
        verdict_works.small_images,
        "the first release",
        "release/cookiecutter.json",
        3,
    ),
    "guard": Row(
        "the guard's late reading, on resnet50",
        verdict_works.late_reading,
        "a plain wait",
        None,
        1.02,
    ),
}
COLUMNS = [
    "Work",
    "Beside",
    "Our step",
    "Its step",
    "Speed ratio",
    "Memory ratio",
    "Goal",
    "Verdict",
]


def compare(row: Row, arguments: argparse.Namespace) -> list[str]:
    """The row's cells."""
    peer = (arguments.peers / row.peer_file).resolve() if row.peer_file else None
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.device, arguments.turns, arguments.jpegs)
        timings = row.work(bench, SIZES[arguments.size], peer if peer and peer.exists() else None)
    steps = [f"{statistics.median(timing.milliseconds):,.1f} ms" for timing in timings]
    goal = f"{row.speed_goal}" + (f", in {row.memory_goal}" if row.memory_goal else "")
    if len(timings) == 1:
        lack = f"no {row.peer_file} in peers" if row.peer_file else "pip install trl"
        return [row.title, row.peer, *steps, "", "", "", goal, f"open: {lack}"]

    ours, theirs = timings
    ratios = [b / a for a, b in zip(ours.milliseconds, theirs.milliseconds, strict=True)]
    speed, memory = statistics.median(ratios), ours.peak_bytes / theirs.peak_bytes
    verdict = "open: it is for a GPU, at full size"
    if arguments.size == "gpu":
        is_met = speed >= row.speed_goal and memory <= (row.memory_goal or float("inf"))
        verdict = "met" if is_met else "missed"
    spread = f"{speed:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [row.title, row.peer, *steps, spread, f"{memory:.2f}", goal, verdict]


def run_cuda_tests(seconds: float, selection: str, visible_gpus: str) -> tuple[bool, str]:
    """Whether they passed, and pytest's last line."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", selection]
    command += [] if selection else ["-n", "auto", "--maxprocesses=6"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": visible_gpus}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, cwd=TEMPLATE, env=variables, stdout=output, start_new_session=True
        )
        try:
            process.wait(max(0, seconds))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # pytest then says how far it has come
            process.wait()
        output.seek(0)
        text = output.read()
    print(text)
    return process.returncode == 0, text.strip().rpartition("\n")[2] or "out of time"


def out_of_time(*_: object) -> None:
    sys.exit("out of time")


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Compare a generated project with its peers.")
    parser.add_argument("works", nargs="*", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument(
        "--peers", type=Path, default=Path("peers"), help="as `make peers` fills it"
    )
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; by default, made-up ones")
    parser.add_argument("--size", choices=SIZES, help="by the device; tiny only shows that it runs")
    parser.add_argument("--tests", default="", help="only these CUDA tests, as pytest's -k has it")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--minutes", type=float, help="for all of it; 10 on a GPU, and else 60")
    parser.add_argument("--output", type=Path, default=Path("gpu_report.md"))
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(ROWS):
        parser.error(f"unknown work: {', '.join(unknown)}")
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")
    files = sorted(arguments.photos.rglob("*")) if arguments.photos else []
    arguments.jpegs = [file for file in files if file.suffix.lower() in (".jpg", ".jpeg")]
    if arguments.photos and not arguments.jpegs:
        parser.error(f"{arguments.photos} has no JPEGs")
    has_gpu = torch.cuda.is_available()
    if arguments.size == "gpu" and not has_gpu:
        parser.error("--size gpu, but torch finds no GPU here")
    arguments.size = arguments.size or ("gpu" if has_gpu else "cpu")
    arguments.device = "cuda" if has_gpu and arguments.size != "cpu" else "cpu"
    arguments.minutes = arguments.minutes or (10 if arguments.size == "gpu" else 60)
    return arguments


def main() -> int:
    arguments = read_arguments()
    on_gpu, began = arguments.device == "cuda", time.monotonic()
    deadline = began + 60 * arguments.minutes
    signal.signal(signal.SIGALRM, out_of_time)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that frozen contenders end too

    # The contenders get one GPU, as some would take all that they see. The tests get them all.
    all_gpus = ",".join(map(str, range(torch.cuda.device_count())))
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus.partition(",")[0]
    os.environ["HF_HUB_OFFLINE"] = "1"
    end_of_timing = deadline - SECONDS_FOR_THE_TESTS * on_gpu

    table, is_sound = [COLUMNS, ["---"] * len(COLUMNS)], True
    for row in (ROWS[name] for name in arguments.works or ROWS):
        print(f"Timing {row.title}", flush=True)
        try:
            signal.alarm(max(1, round(end_of_timing - time.monotonic())))
            table.append(compare(row, arguments))
        except SystemExit as failure:  # with the end of a contender's output
            print(failure, file=sys.stderr)
            reason = str(failure).strip().rpartition("\n")[2].replace("|", " ")
            table.append([row.title, row.peer, *[""] * 5, f"failed: {reason}"])
            is_sound = False
        finally:
            signal.alarm(0)

    tests = "not run, for want of a GPU"
    if on_gpu:
        have_passed, tests = run_cuda_tests(
            deadline - time.monotonic(), arguments.tests, visible_gpus
        )
        is_sound &= have_passed
    device = torch.cuda.get_device_name() if on_gpu else "the CPU"
    lines = [
        f"On {device}, at size {arguments.size}, with {len(os.sched_getaffinity(0))} cores and "
        f"torch {torch.__version__}, in {(time.monotonic() - began) / 60:.1f} minutes. "
        "Ratios are ours over the peer's.\n",
        *(f"| {' | '.join(cells)} |" for cells in table),
        f"\nThe CUDA tests: {tests}\n",
    ]
    arguments.output.write_text("\n".join(lines))
    print("\n".join(lines))
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
