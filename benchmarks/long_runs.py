"""Measure what a long run costs: saves beside many kept checkpoints, and a resume with many rows.

python benchmarks/long_runs.py [--beside COMMIT]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from generated import generate_at, generate_project, start


def measure(project: Path, run: Path, *flags: object) -> str:
    began = time.perf_counter()
    _, status, usage = os.wait4(start(project, run, "--device", "cpu", *flags).pid, 0)
    assert status == 0
    return f"{time.perf_counter() - began:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def pad_metrics(file: Path, rows: int) -> None:
    """With copies of the first row."""
    lines = file.read_text().splitlines(keepends=True)
    assert "val/loss" not in json.loads(lines[0])
    with file.open("w") as padded:
        padded.writelines(lines[0] for _ in range(rows))
        padded.writelines(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", help="a commit to measure instead")
    parser.add_argument("--saves", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.beside:
            project = generate_at(arguments.beside, folder, task="custom")
        else:
            project = generate_project(folder, task="custom")
        for saves in arguments.saves:
            flags = ["--steps", saves, "--eval_every", saves]
            pruned = measure(project, folder / f"pruned_{saves}", *flags, "--save_every", 1)
            kept = measure(project, folder / f"kept_{saves}", *flags, "--keep_every", 1)
            print(f"{saves:,} saves: {pruned} if pruned; {kept} if all are kept", flush=True)
        for rows in arguments.rows:
            measure(project, run := folder / f"rows_{rows}", "--steps", 20, "--log_every", 1)
            pad_metrics(run / "metrics.jsonl", rows)
            print(
                f"a resume with {rows:,} rows: {measure(project, run, '--steps', 21)}", flush=True
            )


if __name__ == "__main__":
    main()
