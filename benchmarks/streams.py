"""The rate of training on a stream, and the time of a resume after 1e5 and 1e6 samples.

pip install datasets
python benchmarks/streams.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generated import generate_project, train

BATCH = 1000
SAMPLES = (BATCH, 100_000, 1_000_000)
KINDS = {
    "stateful": "a file's lines, with its offset as the state",
    "plain": "the same without a state",
    "datasets": "`datasets`, streaming that file",
    "shuffled": "the same with a shuffle buffer",
}
TASK = """
import json, os
import torch
from torch.utils.data import IterableDataset
from tasks.base import Mean, Task

class Lines(IterableDataset):
    def __iter__(self):
        with open("lines.jsonl", "rb") as file:
            yield from map(json.loads, file)

class LinesWithState(IterableDataset):
    offset = 0
    def state_dict(self): return {"offset": self.offset}
    def load_state_dict(self, state): self.offset = state["offset"]
    def __iter__(self):
        with open("lines.jsonl", "rb") as file:
            file.seek(self.offset)
            for line in file:
                self.offset += len(line)
                yield json.loads(line)

def open_stream():
    kind = os.environ["KIND"]
    if kind in ("stateful", "plain"):
        return LinesWithState() if kind == "stateful" else Lines()
    from datasets import load_dataset
    stream = load_dataset("json", data_files="lines.jsonl", split="train", streaming=True)
    return stream.shuffle(seed=0) if kind == "shuffled" else stream

class Streamed(Task):
    def build_model(self): return torch.nn.Linear(1, 1)
    def build_dataset(self, split): return open_stream() if split == "train" else [{"x": 0.5}]
    def collate(self, samples): return torch.tensor([[sample["x"]] for sample in samples])
    def loss(self, model, batch, step): return Mean((model(batch) - batch).square().mean()), {}
    def evaluate(self, model, batch): return {"loss": self.loss(model, batch, 0)[0]}
"""
READS_ALONE = """
import itertools, time
from tasks.custom.task import open_stream
samples = iter(open_stream())
next(samples)
began = time.perf_counter()
print(sum(1 for _ in itertools.islice(samples, 100_000)) / (time.perf_counter() - began))
"""


def measure(project: Path, run: Path) -> list[str]:
    """The stream's own rate, that in training, and each resume from the start to a step's end."""
    alone = float(subprocess.check_output([sys.executable, "-c", READS_ALONE], cwd=project))
    flags = ["--steps", 2000, "--batch_size", BATCH, "--micro_batch_size", BATCH]
    flags += ["--num_threads", 1, "--device", "cpu"]
    resumes = []
    for samples in SAMPLES:
        rows = train(project, run, *flags, "--stop_at", samples // BATCH)
        began = time.perf_counter()
        train(project, run, "--stop_at", samples // BATCH + 1)
        resumes.append(f"{time.perf_counter() - began:.1f} s")
    rate = statistics.median(row["train/samples_per_s"] for row in rows)
    return [f"{alone:,.0f}", f"{rate:,.0f}", *resumes]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = generate_project(Path(folder), task="custom")
        (project / "tasks/custom/task.py").write_text(TASK)
        with (project / "lines.jsonl").open("w") as file:
            for number in range(SAMPLES[-1] + 100 * BATCH):
                print(json.dumps({"x": number * 1e-6, "text": "word " * 20}), file=file)
        resumes = " | ".join(f"Resume at {samples:,}" for samples in SAMPLES)
        print(f"| Stream | Samples a second, alone | In training | {resumes} |")
        for kind, description in KINDS.items():
            os.environ |= {"KIND": kind, "HF_DATASETS_CACHE": f"{folder}/cache"}
            print("|", " | ".join([description, *measure(project, Path(folder, kind))]), "|")


if __name__ == "__main__":
    main()
