"""Measure what a freshly generated project reaches with its defaults.

python benchmarks/accuracy.py sample
python benchmarks/accuracy.py fashion_mnist
python benchmarks/accuracy.py fine_tuning --data PATH_TO_ANTS_AND_BEES

Other flags go to train.py.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generated import generate_project, train


def score_test_split(project: Path, run: Path) -> dict[str, float]:
    command = [sys.executable, "evaluate.py", f"{run}/checkpoints/latest", "--split", "test"]
    found = json.loads(subprocess.check_output(command, cwd=project).splitlines()[-1])
    return {f"val/{name}": found[name] for name in ("top1", "samples")}


def measure(project: Path, flags: list[str], processes: int, seeds: int) -> None:
    """Print the last step's top-1, which unlike the best step's is not picked on the result."""
    results = []
    for seed in range(seeds):
        run, start = project / f"runs/{processes}_{seed}", time.perf_counter()
        last = train(project, run, *flags, "--seed", seed, processes=processes)[-1]
        if "configs/fashion_mnist.yaml" in flags:
            last = score_test_split(project, run)
        results.append(last["val/top1"])
        print(
            f"{processes} process(es), seed {seed}: top-1 {last['val/top1']:.4f} on "
            f"{last['val/samples']} images, {time.perf_counter() - start:.0f} s",
            flush=True,
        )
    print(f"{processes} process(es), mean: {statistics.fmean(results):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure a generated project's accuracy.")
    parser.add_argument("work", choices=["sample", "fashion_mnist", "fine_tuning"])
    parser.add_argument("--data", type=Path, help="the image folder for fine_tuning")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, own_flags = parser.parse_known_args()
    if arguments.work == "fine_tuning" and not arguments.data:
        parser.error("fine_tuning needs --data")
    with tempfile.TemporaryDirectory() as folder:
        project = generate_project(Path(folder))
        if arguments.work == "fine_tuning":
            flags = ["--task.data", str(arguments.data.resolve()), "--epochs", "3"]
            flags += ["--task.model", "resnet18.a1_in1k", "--task.pretrained", "true"]
            for processes in (1, 2):
                measure(project, flags + own_flags, processes, arguments.seeds)
        else:
            flags = [] if arguments.work == "sample" else ["--config", "configs/fashion_mnist.yaml"]
            measure(project, flags + own_flags, 1, arguments.seeds)


if __name__ == "__main__":
    main()
