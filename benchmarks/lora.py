"""Fine-tune a chat model with LoRA, here and with TRL's SFTTrainer, on the same chats.

pip install trl
python benchmarks/lora.py --data code_alpaca_2k.json
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from generated import generate_project, read_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, BATCH, RATE, CONTEXT, HELD_OUT = 16, 8, 5e-4, 1024, 16
QUESTIONS = ["Write a Python function that doubles a number.", "Count the rows of a SQL table."]


def write_chats(data: Path, folder: Path, steps: int) -> None:
    """Both sides make one pass over train.jsonl, each in its own order."""
    records = json.loads(data.read_text())
    for name, part in [("train", records[: steps * BATCH]), ("val", records[-HELD_OUT:])]:
        with (folder / f"{name}.jsonl").open("w") as file:
            for record in part:
                question = "\n\n".join(filter(None, [record["instruction"], record["input"]]))
                turns = [("user", question), ("assistant", record["output"])]
                messages = [{"role": role, "content": content} for role, content in turns]
                print(json.dumps({"messages": messages}), file=file)


def read_chats(file: Path) -> Any:
    from datasets import Dataset

    return Dataset.from_list(list(map(json.loads, file.read_text().splitlines())))


def create_trl_trainer(
    model: str, chats: Path, run: Path, batch: int, val: Path | None = None, **more: Any
) -> Any:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    options = SFTConfig(
        output_dir=str(run),
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        learning_rate=RATE,
        max_length=CONTEXT,
        assistant_only_loss=True,
        model_init_kwargs={"dtype": "float32", "use_kernels": False},  # which need the hub
        disable_tqdm=True,
        **more,
    )
    adapters = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    data = {"train_dataset": read_chats(chats), "eval_dataset": read_chats(val) if val else None}
    return SFTTrainer(model, options, peft_config=adapters, **data)


def train_with_trl(folder: Path, run: Path, checkpointing: bool) -> None:
    options: dict[str, Any] = {"num_train_epochs": 1, "gradient_checkpointing": checkpointing}
    options |= {"bf16": False, "use_cpu": True}
    chats, val = folder / "train.jsonl", folder / "val.jsonl"
    trainer = create_trl_trainer(MODEL, chats, run, BATCH, val, **options)
    trainer.train()
    trainer.evaluate()  # as our side does


def score(folder: Path, adapter: Path | None) -> float:
    """transformers' loss on the held-out answers and their end tokens, for either side alike."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    total, count = 0.0, 0
    for line in (folder / "val.jsonl").read_text().splitlines():
        question, answer = json.loads(line)["messages"]
        asked = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        wanted = tokenizer.encode(answer["content"] + "<|im_end|>")
        labels = torch.tensor([[-100] * len(asked) + wanted])
        with torch.no_grad():
            total += model(torch.tensor([asked + wanted]), labels=labels).loss.item() * len(wanted)
        count += len(wanted)
    return total / count


def adapter_of(side: str, project: Path, run: Path) -> Path:
    if side == "TRL":
        return next(run.glob("checkpoint-*"))
    adapter = run.with_name(f"{run.name}_adapter")
    measure(["export.py", run, "--format", "adapter", "--output", adapter], project)
    return adapter


def command_of(side: str, folder: Path, run: Path, checkpointing: bool) -> list[object]:
    if side == "TRL":
        flags = ["--data", folder, "--as_trl", run, *(["--checkpointing"] if checkpointing else [])]
        return [Path(__file__).resolve(), *flags]
    return [
        *("train.py", "--output_dir", run, "--task.data", folder, "--task.model", MODEL),
        *("--task.lora_rank", RANK, "--task.context_length", CONTEXT, "--task.sample_length", 0),
        *("--task.activation_checkpointing", checkpointing, "--optimizer.lr", RATE),
        *("--batch_size", BATCH, "--micro_batch_size", BATCH, "--device", "cpu"),
        *("--steps", len((folder / "train.jsonl").read_text().splitlines()) // BATCH),
    ]


def measure(command: list[object], project: Path) -> tuple[float, float]:
    """The whole process's seconds, and its peak of resident memory in GB."""
    began, peak = time.perf_counter(), 0
    arguments = [sys.executable, *map(str, command)]
    process = subprocess.Popen(arguments, cwd=project, stdout=subprocess.DEVNULL)
    while process.poll() is None:  # ru_maxrss would start from this process's own peak
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - began, peak * 1024 / 1e9


def compare(project: Path, folder: Path, checkpointing: bool, turns: int) -> None:
    print(f"With{'' if checkpointing else 'out'} activation checkpointing:")
    ratios = []
    for turn in range(turns):
        results = {}
        for side in ("ours", "TRL"):
            run = project / f"runs/{side}_{checkpointing}_{turn}"
            seconds, peak = measure(command_of(side, folder, run, checkpointing), project)
            results[side], loss = (seconds, peak), score(folder, adapter_of(side, project, run))
            print(f"  {side}: {seconds:.0f} s, {peak:.2f} GB, loss {loss:.6f}", flush=True)
        ratios.append([ours / theirs for ours, theirs in zip(*results.values(), strict=True)])
    time_ratio, memory_ratio = map(statistics.median, zip(*ratios, strict=True))
    print(f"  ours over TRL's: time {time_ratio:.2f}, memory {memory_ratio:.2f}", flush=True)


def compare_with_whole_model(project: Path, folder: Path, adapted: Path) -> None:
    run = project / "runs/whole"
    flags = ["--task.lora_rank", "null", "--steps", 1, "--eval_at_start"]
    measure([*command_of("ours", folder, run, checkpointing=False), *flags], project)
    first, last = read_rows(run)[0]["val/loss"], read_rows(adapted)[-1]["val/loss"]
    print(f"The loss at step 0: {first:.6f}; by transformers: {score(folder, None):.6f}")
    print(f"The last loss that our run has logged: {last:.6f}")
    small, large = (
        sum(file.stat().st_size for file in each.glob("checkpoints/latest/*")) / 1e6
        for each in (adapted, run)
    )
    print(f"A checkpoint: {small:.0f} MB; of the whole model: {large:.0f} MB")


def show_answers(project: Path, run: Path) -> None:
    from transformers import pipeline

    base = pipeline("text-generation", MODEL, dtype="float32")
    for question in QUESTIONS:
        chat = base([{"role": "user", "content": question}], max_new_tokens=60, do_sample=False)
        print(f"Before: {chat[0]['generated_text'][-1]['content']!r}")
        flags = ["--chat", "--temperature", "0", "--length", "60", "--quiet"]
        command = [sys.executable, "predict.py", str(run), question, *flags]
        print(f"After: {subprocess.check_output(command, cwd=project, text=True)!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a LoRA fine-tune beside TRL's.")
    parser.add_argument("--data", type=Path, required=True, help="a JSON array in Alpaca's form")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--as_trl", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--checkpointing", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_trl:
        train_with_trl(arguments.data, arguments.as_trl, arguments.checkpointing)
        return
    with tempfile.TemporaryDirectory() as temporary:
        project = generate_project(Path(temporary), task="language_model")
        (folder := project / "chats").mkdir()
        write_chats(arguments.data, folder, arguments.steps)
        for checkpointing in (False, True):
            compare(project, folder, checkpointing, arguments.turns)
        compare_with_whole_model(project, folder, project / "runs/ours_False_0")
        show_answers(project, project / "runs/ours_False_0")


if __name__ == "__main__":
    main()
