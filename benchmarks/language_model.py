"""Measure a freshly generated language-model project.

python benchmarks/language_model.py from_scratch --data tiny_shakespeare.txt
python benchmarks/language_model.py nanogpt --data tiny_shakespeare.txt
python benchmarks/language_model.py muon --data tiny_shakespeare.txt --seeds 5
python benchmarks/language_model.py fine_tuning --data tiny_shakespeare.txt
python benchmarks/language_model.py large_corpus --data tiny_shakespeare.txt
"""

import argparse
import contextlib
import json
import os
import re
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generated import TEMPLATE, generate_project, start, train

SHAPE = ["--task.context_length", 64, "--batch_size", 12, "--micro_batch_size", 12]
PRETRAINED = "distilbert/distilgpt2"


def from_scratch(project: Path, data: Path, arguments: argparse.Namespace) -> None:
    for steps in (600, 2000):
        for seed in range(arguments.seeds):
            flags = ["--task.data", data, *SHAPE, "--steps", steps, "--seed", seed]
            last = train(project, project / f"runs/{steps}_{seed}", *flags)[-1]
            loss, tokens = last["val/loss"], last["val/tokens"]
            print(f"{steps} steps, seed {seed}: {loss:.4f} over {tokens:,.0f} tokens", flush=True)


def nanogpt(project: Path, data: Path, arguments: argparse.Namespace) -> None:
    """The CPU recipe of its README, scored on all of the last tenth. It estimates on 20 batches."""
    import numpy as np
    import torch

    peer = shutil.copytree(arguments.peers / "nanoGPT", project / "nanoGPT")
    shutil.copy(data, peer / "data/shakespeare_char/input.txt")
    recipe = "config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20"
    recipe += " --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --dropout=0.0"
    recipe += " --max_iters=2000 --lr_decay_iters=2000 --log_interval=1000"
    recipe += " --always_save_checkpoint=True"
    for command in (["data/shakespeare_char/prepare.py"], ["train.py", *recipe.split()]):
        subprocess.run([sys.executable, *command], cwd=peer, check=True)

    saved = torch.load(peer / "out-shakespeare-char/ckpt.pt")
    code = runpy.run_path(str(peer / "model.py"))
    model = code["GPT"](code["GPTConfig"](**saved["model_args"])).eval()
    model.load_state_dict(saved["model"])
    held = torch.tensor(np.fromfile(peer / "data/shakespeare_char/val.bin", np.uint16).astype(int))
    total = 0.0
    for inputs, targets in zip(held[:-1].split(64), held[1:].split(64), strict=True):
        with torch.no_grad():
            total += model(inputs[None], targets[None])[1].item() * len(targets)
    print(f"nanoGPT, step {saved['iter_num']}: {total / (len(held) - 1):.4f}")


def muon(project: Path, data: Path, arguments: argparse.Namespace) -> None:
    """The two optimizers take turns, each with its defaults."""
    ratios = []
    for seed in range(arguments.seeds):
        speeds = {}
        for name in ("muon", "adamw"):
            flags = ["--task.data", data, *SHAPE, "--steps", 300, "--seed", seed]
            rows = train(project, project / f"runs/{name}_{seed}", *flags, "--optimizer.name", name)
            speeds[name] = statistics.median(row["train/tokens_per_s"] for row in rows)
            step = 1000 * 64 * 12 / speeds[name]
            print(f"{name}, seed {seed}: {rows[-1]['val/loss']:.4f}, {step:.0f} ms", flush=True)
        ratios.append(speeds["adamw"] / speeds["muon"])
    middle = statistics.median(ratios)
    print(f"Muon's step over AdamW's: {middle:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def fine_tuning(project: Path, data: Path, arguments: argparse.Namespace) -> None:
    """The reference shares no code with the project: one pass of the tokenizer, and `labels=`."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    flags = ["--task.data", data, *SHAPE, "--steps", 30, "--task.model", PRETRAINED]
    rows = train(project, project / "runs/tuned", *flags, "--eval_at_start")
    ids = AutoTokenizer.from_pretrained(PRETRAINED)(data.read_text(), verbose=False).input_ids
    held = torch.tensor(ids[int(len(ids) * 0.9) :])
    windows = held[: (len(held) - 1) // 64 * 64 + 1].unfold(0, 65, 64)
    model, total = AutoModelForCausalLM.from_pretrained(PRETRAINED), 0.0
    for batch in [*windows.split(12), held[None, len(windows) * 64 :]]:
        if targets := batch[:, 1:].numel():
            with torch.no_grad():
                total += model(batch, labels=batch.contiguous()).loss.item() * targets
    print(f"transformers: {total / (len(held) - 1):.6f} over {len(held) - 1:,} tokens")
    for row in (rows[0], rows[-1]):
        print(f"step {row['step']}: {row['val/loss']:.6f} over {row['val/tokens']:,.0f} tokens")


def large_corpus(project: Path, data: Path, arguments: argparse.Namespace) -> None:
    """All corpora hold out equally much, so that the times differ by the start alone."""
    flags = [*SHAPE, "--steps", 5, "--task.max_val_tokens", 2000]
    flags += ["--task.tokenizer", arguments.tokenizer]
    for megabytes in (100, 1000):
        corpus = project / f"{megabytes}.{arguments.format}"
        write_corpus(corpus, data.read_text(), round(megabytes * 1e6 / data.stat().st_size))
        for turn in ("first", "second"):
            run = project / f"runs/{megabytes}_{turn}"
            took, peak, cores = watch(
                project, run, "--task.data", corpus, "--task.overlap=keep", *flags
            )
            figures = f"{took:.1f} s, {peak:.2f} GB, {cores:.2f} cores busy"
            print(f"{megabytes} MB, {turn} start: {figures}", flush=True)


def write_corpus(file: Path, text: str, copies: int) -> None:
    records = [{"text": text[start : start + 4000]} for start in range(0, len(text), 4000)]
    if file.suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist(records)
        with pyarrow.parquet.ParquetWriter(file, table.schema) as writer:
            for _ in range(copies):
                writer.write_table(table)
    elif file.suffix == ".json":
        file.write_text(json.dumps(records * copies, indent=1))
    else:
        file.write_text(text * copies)


def watch(project: Path, run: Path, *flags: object) -> tuple[float, float, float]:
    """Seconds, the peak of memory in GB, and the CPU time over the seconds."""
    began, cpu_before, peak = time.perf_counter(), os.times(), 0
    process = start(project, run, *flags)
    while process.poll() is None:
        with contextlib.suppress(OSError):
            peak = max(peak, private_memory(process.pid))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    took, cpu = time.perf_counter() - began, os.times()
    cpu_seconds = sum(cpu[2:4]) - sum(cpu_before[2:4])  # the children's
    return took, peak / 1e9, cpu_seconds / took


def private_memory(process: int) -> int:
    """The bytes of a process and its workers, without mapped files, and with no page twice."""
    summary = Path(f"/proc/{process}/smaps_rollup").read_text()
    own = sum(1024 * int(size) for size in re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", summary))
    workers = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return own + sum(private_memory(int(worker)) for worker in workers)


def main() -> None:
    works = {
        work.__name__: work for work in (from_scratch, nanogpt, muon, fine_tuning, large_corpus)
    }
    parser = argparse.ArgumentParser(description="Measure a generated language-model project.")
    parser.add_argument("work", choices=works)
    parser.add_argument("--data", type=Path, required=True, help="a text file of about 1 MB")
    parser.add_argument("--peers", type=Path, default=TEMPLATE / "peers", help="of `make peers`")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--tokenizer", default="bytes", help="for large_corpus")
    parser.add_argument(
        "--format", default="txt", choices=["txt", "json", "parquet"], help="likewise"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = generate_project(Path(folder), task="language_model")
        works[arguments.work](project, arguments.data.resolve(), arguments)


if __name__ == "__main__":
    main()
