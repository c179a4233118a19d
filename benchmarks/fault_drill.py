"""Hit one run with seeded random signals and kills, and compare it with the unbroken run.

python benchmarks/fault_drill.py --faults 50 --processes 2
python benchmarks/fault_drill.py --faults 50 --processes 2 --sharded
python benchmarks/fault_drill.py --stories 100
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from generated import generate_project

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL]
STATUSES = {signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGUSR1: 75}
STEPS_PER_FAULT = 30
FLAGS = (
    "--device cpu --num_threads 1 --num_workers 1 --batch_size 24 --micro_batch_size 4 "
    "--dropout 0.2 --ema_decay 0.99 --task.mixup 0.4 --task.randaugment rand-m5 "
    "--task.erasing 0.3 --log_every 1 --eval_every 11 --save_every 3 --quiet"
)


def start(project: Path, processes: int, flags: list[str]) -> list[subprocess.Popen[bytes]]:
    """One process group a rank, as under srun, so that a signal hits loader workers too."""
    meeting = Path(tempfile.mkdtemp(dir=project), "meeting")
    return [
        subprocess.Popen(
            [sys.executable, "train.py", "--dist_url", f"file://{meeting}", *flags],
            cwd=project,
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(processes)},
            start_new_session=True,
            stderr=subprocess.DEVNULL,
        )
        for rank in range(processes)
    ]


def count_starts(run: Path) -> int:
    starts = run / "starts.jsonl"
    return len(starts.read_text().splitlines()) if starts.exists() else 0


def losses(run: Path) -> list[tuple[int, float]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["train/loss"]) for row in rows]


def read_weights(run: Path) -> dict[str, torch.Tensor]:
    """Of a sharded checkpoint, the optimizer's tensors too."""
    latest = run / "checkpoints/latest"
    if (latest / "model.pt").exists():
        return torch.load(latest / "model.pt")
    dcp_to_torch_save(latest, run / "whole.pt")
    return torch.load(run / "whole.pt")


def tell_stories(count: int, seed: int) -> int:
    """The tests' state machine, at length."""
    test = Path(__file__).resolve().parents[1] / "tests/engine/folder/test_life_of_runs.py"
    variables = {"STORIES": str(count), "STORY_SEED": str(seed)}
    command = [sys.executable, "-m", "pytest", "--quiet", "--capture=no", str(test)]
    return subprocess.run(command, env=os.environ | variables).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description="Break a run at random and compare the result.")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sharded", action="store_true", help="FSDP2, with sharded checkpoints")
    parser.add_argument(
        "--stories", type=int, help="instead: this many series of rollbacks, branches and copies"
    )
    arguments = parser.parse_args()
    if arguments.stories:
        sys.exit(tell_stories(arguments.stories, arguments.seed))
    chance, struck = random.Random(arguments.seed), Counter[str]()
    flags = [*FLAGS.split(), "--steps", str(STEPS_PER_FAULT * arguments.faults)]
    if arguments.sharded:
        flags = ["--parallel", "fsdp", "--checkpoint_format", "sharded", *flags]

    with tempfile.TemporaryDirectory() as folder:
        project = generate_project(Path(folder))
        unbroken, broken = project / "unbroken", project / "broken"
        for _ in range(arguments.faults):
            starts = count_starts(broken)
            ranks = start(project, arguments.processes, [*flags, "--output_dir", str(broken)])
            number, delay, victim = chance.choice(SIGNALS), chance.random(), chance.choice(ranks)
            if chance.random() < 0.15:  # during start-up
                time.sleep(1)
            else:
                while count_starts(broken) == starts and victim.poll() is None:
                    time.sleep(0.01)
            time.sleep(delay)
            if victim.poll() is not None:
                sys.exit(f"the run ended before the fault, with status {victim.returncode}")
            os.killpg(victim.pid, number)
            if number == signal.SIGKILL:  # as a launcher does when it loses a rank
                for rank in ranks:
                    os.killpg(rank.pid, number)
            statuses = {rank.wait() for rank in ranks}
            if statuses != {STATUSES.get(number, -number)}:
                sys.exit(f"{number.name} gave the statuses {statuses}")
            struck[number.name] += 1

        reached = losses(broken)[-1][0]
        for run in (broken, unbroken):
            ranks = start(project, arguments.processes, [*flags, "--output_dir", str(run)])
            if any(rank.wait() for rank in ranks):
                sys.exit(f"the {run.name} run failed")
        ours, theirs = read_weights(broken), read_weights(unbroken)
        distance = max((ours[key] - theirs[key]).abs().max().item() for key in ours)
        same_losses = losses(broken) == losses(unbroken)
        print(f"faults in the first {reached} of {flags[-1]} steps: {dict(struck)}")
        print(f"largest difference of any weight: {distance:g}; same logged losses: {same_losses}")
        sys.exit(0 if distance == 0 and same_losses else 1)


if __name__ == "__main__":
    main()
