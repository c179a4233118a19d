"""Measure each rank's memory under DDP and FSDP2, for a GPT of 100 M parameters with AdamW.

python benchmarks/sharding.py
"""

import os
import tempfile
from datetime import datetime
from pathlib import Path

from generated import generate_project, train

# Appended to the project's task: it notes what is resident between two steps.
PROBE = """
    def after_update(self, model, step):
        import os, re, pathlib
        status = pathlib.Path("/proc/self/status").read_text()
        with open(f"memory_{os.environ['RANK']}", "a") as file:
            print(re.search(r"RssAnon:\\s*(\\d+)", status)[1], file=file)
"""
SIZES = {"tiny": "{layers: 1, width: 16, heads: 1}", "large": "{layers: 8, width: 1024, heads: 8}"}


def resident(project: Path, size: str, mode: str, processes: int) -> tuple[float, float]:
    """The fullest rank's private GB after the second step, and the seconds that a save takes."""
    run = project / f"runs/{size}_{mode}_{processes}"
    flags: list[object] = ["--task.model_args", SIZES[size], "--task.context_length", 8]
    flags += ["--steps", 2, "--background_save", "false"]  # whose copy only DDP would hold
    flags += ["--batch_size", 4, "--micro_batch_size", 1, "--task.max_val_tokens", 9]
    flags += ["--task.sample_length", 0, "--parallel", mode, "--device", "cpu"]
    train(project, run, *flags, processes=processes)
    files = list(project.glob("memory_*"))
    most = max(int(file.read_text().split()[-1]) for file in files) * 1024 / 1e9
    for file in files:
        file.unlink()
    # The last two lines of the log are the evaluation's and the one after the save.
    lines = (run / "run.log").read_text().splitlines()[-2:]
    before, after = (datetime.strptime(line[:23], "%Y-%m-%d %H:%M:%S,%f") for line in lines)
    return most, (after - before).total_seconds()


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors go back to the system
    with tempfile.TemporaryDirectory() as folder:
        project = generate_project(Path(folder), task="language_model")
        with (project / "tasks/language_model/task.py").open("a") as file:
            file.write(PROBE)
        libraries, _ = resident(project, "tiny", "ddp", 2)
        print(f"with a tiny model: {libraries:.2f} GB, which is taken off below")
        for mode, processes in [("ddp", 2), ("fsdp", 2), ("fsdp", 4)]:
            memory, seconds = resident(project, "large", mode, processes)
            print(
                f"{mode} on {processes}: {memory - libraries:.2f} GB a rank, save {seconds:.1f} s"
            )


if __name__ == "__main__":
    main()
