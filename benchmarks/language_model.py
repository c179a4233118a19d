"""Measure a freshly generated language-model project.

python benchmarks/language_model.py from_scratch --data tiny_shakespeare.txt
python benchmarks/language_model.py muon --data tiny_shakespeare.txt --seeds 5
python benchmarks/language_model.py fine_tuning --data tiny_shakespeare.txt
python benchmarks/language_model.py large_corpus --data tiny_shakespeare.txt
"""

import argparse
import contextlib
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from generated import generate_project, start, train

SHAPE = ["--task.context_length", 64, "--batch_size", 12, "--micro_batch_size", 12]
PRETRAINED = "distilbert/distilgpt2"


def from_scratch(project: Path, data: Path, arguments: argparse.Namespace) -> None:
    for steps in (600, 2000):
        for seed in range(arguments.seeds):
            flags = ["--task.data", data, *SHAPE, "--steps", steps, "--seed", seed]
            last = train(project, project / f"runs/{steps}_{seed}", *flags)[-1]
            loss, tokens = last["val/loss"], last["val/tokens"]
            print(f"{steps} steps, seed {seed}: {loss:.4f} over {tokens:,.0f} tokens", flush=True)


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
    """Both corpora hold out equally much, so that the times differ by the start alone."""
    large, text = project / "large.txt", data.read_bytes()
    with large.open("wb") as file:
        while file.tell() < 10**9:
            file.write(text)
    flags = [*SHAPE, "--steps", 5, "--task.max_val_tokens", 2000]
    flags += ["--task.tokenizer", arguments.tokenizer]
    seconds: dict[Path, list[float]] = {data: [], large: []}
    for turn in range(4):
        for corpus, times in seconds.items():
            run = project / f"runs/{corpus.stem}_{turn}"
            took, peak = watch(project, run, "--task.data", corpus, *flags)
            times.append(took)
            size = corpus.stat().st_size / 1e6
            print(f"{size:.0f} MB, start {turn + 1}: {took:.1f} s, {peak:.2f} GB", flush=True)
    small, big = (statistics.median(times[1:]) for times in seconds.values())
    print(f"later starts, median: {small:.1f} s and {big:.1f} s")


def watch(project: Path, run: Path, *flags: object) -> tuple[float, float]:
    """Seconds, and the peak of private memory in GB: all that is resident but mapped files."""
    began, peak = time.perf_counter(), 0
    process = start(project, run, *flags)
    while process.poll() is None:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - began, peak * 1024 / 1e9


def main() -> None:
    works = {work.__name__: work for work in (from_scratch, muon, fine_tuning, large_corpus)}
    parser = argparse.ArgumentParser(description="Measure a generated language-model project.")
    parser.add_argument("work", choices=works)
    parser.add_argument("--data", type=Path, required=True, help="a text file of about 1 MB")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--tokenizer", default="bytes", help="for large_corpus")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = generate_project(Path(folder), task="language_model")
        works[arguments.work](project, arguments.data.resolve(), arguments)


if __name__ == "__main__":
    main()
