"""Measure FSDP2 on CPU processes: how long a save stops training, and each rank's peak memory.

python benchmarks/sharding.py saves
python benchmarks/sharding.py memory
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from generated import generate_at, generate_project, train, write_tokenizer

# Appended to the project's task. It notes the peak of resident memory in each phase, with mapped
# files and shared pages, and the seconds of each save once the write before it is done.
PROBE = """

import atexit, json, os, re, time
from engine.folder.saving import Saver

_found = {"peaks": {}, "saves": []}

def end_phase(name):
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    _found["peaks"][name] = max(peak, _found["peaks"].get(name, 0))
    Path("/proc/self/clear_refs").write_text("5")

def enter(saver):
    end_phase("resume" if saver.progress.step else "start")
    return saver

def save(saver, save=Saver.save):
    saver._writer._join()
    end_phase("save" if _found["saves"] else "step")
    torch.distributed.barrier()
    began, before = time.perf_counter(), saver._saved_steps
    save(saver)
    if saver._saved_steps != before:
        _found["saves"].append(time.perf_counter() - began)

@atexit.register
def report():
    end_phase("save" if _found["saves"] else "export")
    Path(f"found_{os.getpid()}.json").write_text(json.dumps(_found))

Saver.__enter__, Saver.save = enter, save
"""
# The first release has no Saver.
PROBE_OF_THE_RELEASE = """

import __main__, json, os, time

_saves = []

def save(*arguments, save=__main__.save_checkpoint, **options):
    torch.distributed.barrier()
    began = time.perf_counter()
    save(*arguments, **options)
    _saves.append(time.perf_counter() - began)
    Path(f"found_{os.getpid()}.json").write_text(json.dumps({"saves": _saves}))

__main__.save_checkpoint = save
"""
RELEASE = "0b059d4"
FLAGS = [
    *("--task.context_length", 8, "--task.max_val_tokens", 9, "--task.sample_length", 0),
    *("--batch_size", 4, "--micro_batch_size", 1, "--device", "cpu", "--keep_checkpoints", 1),
]
GPT_101M = ["--task.model_args", "{layers: 8, width: 1024, heads: 8}"]
TINY_GPT = ["--task.model_args", "{layers: 1, width: 16, heads: 1}"]
PHASES = ["start", "step", "save", "resume", "export"]
STATE_BYTES, COPY_BYTES = 16, 12  # of a parameter with AdamW; the copy has no gradient


def collect(project: Path) -> list[dict[str, Any]]:
    files = list(project.glob("found_*.json"))
    found = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    return found


def add_probe(project: Path, probe: str) -> Path:
    with (project / "tasks/language_model/task.py").open("a") as file:
        file.write(probe)
    return project


def time_saves(project: Path, more_flags: list[str], processes: int) -> list[float]:
    """The slowest rank's seconds in each."""
    flags = [*FLAGS, *GPT_101M, "--parallel", "fsdp", *more_flags]
    flags += ["--steps", 99, "--stop_at", 6, "--save_every", 1]
    train(project, project / "run", *flags, processes=processes)
    shutil.rmtree(project / "run")
    return list(map(max, zip(*(rank["saves"] for rank in collect(project)), strict=True)))


def measure_saves(project: Path) -> None:
    release = generate_at(RELEASE, project.parent, task="language_model")
    contenders = {
        "sharded": (project, ["--checkpoint_format", "sharded"]),
        "whole": (project, ["--checkpoint_format", "whole"]),
        "the first release": (add_probe(release, PROBE_OF_THE_RELEASE), []),
    }
    for processes in (2, 4):
        medians = {}
        for name, (where, flags) in contenders.items():
            first, *later = time_saves(where, flags, processes)
            medians[name] = statistics.median(later)
            print(
                f"{name} on {processes}: {medians[name]:.2f} s a save, the first {first:.2f} s; "
                f"sharded takes {medians['sharded'] / medians[name]:.2f} of that"
            )


def write_llama(folder: Path, width: int, layers: int, vocabulary: int) -> list[object]:
    """Published in bf16, as most are. It gives the flags that name it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": width * 11 // 4}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 8, "vocab_size": vocabulary}
    model: Any = LlamaForCausalLM(LlamaConfig(**sizes))
    model.to(torch.bfloat16).save_pretrained(folder)
    return ["--task.model", write_tokenizer(folder, vocabulary)]


def find_peaks(
    project: Path, model: list[object], export: str, processes: int
) -> tuple[dict[str, int], int]:
    """The fullest rank's bytes in each phase, and the model's parameters."""
    run, output = project / "run", project / "exported"
    flags = [*FLAGS, *model, "--parallel", "fsdp", "--checkpoint_format", "sharded"]
    flags += ["--steps", 99, "--save_every", 2]
    for stop_at in (3, 4):
        train(project, run, *flags, "--stop_at", stop_at, processes=processes)
    command = ["export.py", str(run), "--format", export, "--output", str(output / "model")]
    subprocess.run([sys.executable, *command, "--quiet"], cwd=project, check=True)

    outline = torch.load(run / "checkpoints/latest/trainer.pt", weights_only=True)
    shutil.rmtree(run)
    shutil.rmtree(output)
    found = [rank["peaks"] for rank in collect(project)]
    peaks = {phase: max(rank.get(phase, 0) for rank in found) for phase in PHASES}
    return peaks, sum(tensor.numel() for tensor in set(outline["model"].values()))


def measure_memory(project: Path) -> None:
    words = " ".join(f"w{number % 97}" for number in range(4000))
    (project / "words.txt").write_text(words)
    data = ["--task.data", project / "words.txt", "--task.overlap", "keep"]
    tiny_llama = write_llama(project / "tiny", 16, 1, 100) + data
    # The embedding and the output layer are an eighth of it, as in Llama 3's 8 B.
    llama = write_llama(project / "llama", 1024, 14, 13_000) + data
    models: dict[str, Any] = {
        "GPT": (TINY_GPT, GPT_101M, "safetensors"),
        "Llama": (tiny_llama, llama, "hub"),
    }
    print("model, ranks, limit,", ", ".join(PHASES), "(GB above a tiny model's)")
    for name, (tiny, large, export) in models.items():
        libraries, _ = find_peaks(project, tiny, export, 2)
        for processes in (2, 4):
            peaks, parameters = find_peaks(project, large, export, processes)
            limit = (1.5 * STATE_BYTES + COPY_BYTES) * parameters / processes
            own = [limit, *(peaks[phase] - libraries[phase] for phase in PHASES)]
            figures = ", ".join(f"{size / 1e9:.3f}" for size in own)
            print(f"{name} of {parameters / 1e6:.0f} M, {processes}, {figures}", flush=True)
        print(f"the libraries: {max(libraries.values()) / 1e9:.2f} GB", flush=True)


def main() -> None:
    measures = {"saves": measure_saves, "memory": measure_memory}
    parser = argparse.ArgumentParser(description="Measure FSDP2's saves or its memory.")
    parser.add_argument("what", choices=measures)
    measure = measures[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as folder:
        measure(add_probe(generate_project(Path(folder), task="language_model"), PROBE))


if __name__ == "__main__":
    main()
