"""Measure the index of many images, in a folder, a table or shards: its time and memory.

python benchmarks/index.py
"""

import argparse
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from generated import generate_project
from shard_files import write_parquet, write_tar

CLASSES = 1000
IN_A_SHARD = 2000


def write_data(folder: Path, files: int) -> None:
    """Tiny files that differ, with names as long as ImageNet's."""
    with (folder.parent / f"{folder.name}.csv").open("w") as table:
        print("path,label", file=table)
        for label in (f"n{number:08d}" for number in range(CLASSES)):
            (folder / label).mkdir(parents=True)
            for number in range(files // CLASSES):
                (folder / label / f"{label}_{number:05d}.JPEG").write_text(f"{label} {number}")
                print(f"{folder.name}/{label}/{label}_{number:05d}.JPEG,{label}", file=table)


def write_shards(folder: Path, files: int) -> None:
    samples = [(b"%100d" % number, number % CLASSES) for number in range(IN_A_SHARD)]
    for write, kind in [(write_tar, "tar"), (write_parquet, "parquet")]:
        first = Path(f"{folder}_{kind}", f"train-0.{kind}")
        write(first, samples)
        for number in range(1, files // IN_A_SHARD):
            shutil.copyfile(first, first.with_stem(f"train-{number}"))


def private_mb() -> float:
    found = re.findall(r"Private_Dirty:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return int(found[0]) / 1000


def measure(data: str) -> None:
    """In a process of its own, inside the generated project."""
    sys.path.insert(0, ".")
    from torch.utils.data import DataLoader

    from tasks.classification.settings import Settings
    from tasks.classification.splits import load_splits

    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    train = load_splits(Settings(data=data))[1]["train"]
    train.fingerprint()
    seconds = time.perf_counter() - began
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000

    def read_every_entry(_: Any) -> float:
        start = private_mb()
        for index in range(len(train)):
            train.path(index), train.labels[index]
        return private_mb() - start

    (growth,) = DataLoader([0], num_workers=1, collate_fn=read_every_entry)  # type: ignore[arg-type,var-annotated]
    print(f"{Path(data).name}: {seconds:.1f} s, peak +{peak:.0f} MB, a worker +{growth:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the index of large image sets.")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--images", type=int, nargs="+", default=[130_000, 1_300_000])
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
        return
    with tempfile.TemporaryDirectory() as scratch:
        project = generate_project(Path(scratch))
        for files in arguments.images:
            write_data(folder := Path(scratch, f"{files}_files"), files)
            write_shards(folder, files)
            for data in (folder, f"{folder}.csv", f"{folder}_tar", f"{folder}_parquet"):
                command = [sys.executable, str(Path(__file__).resolve()), "--measure", str(data)]
                for _ in ("the first start", "a later one, which finds the caches"):
                    subprocess.run(command, cwd=project, check=True)


if __name__ == "__main__":
    main()
