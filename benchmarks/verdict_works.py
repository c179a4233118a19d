"""The comparisons of `make gpu-report`. Each gives our side first, and then its peer."""

import builtins
import json
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import made_up_chats
import speed_steps
from generated import generate_project, write_tokenizer
from lora import CONTEXT, RANK, create_trl_trainer
from speed_steps import CLASSES, Work
from timing import Bench, Clock, Timing, enter

GPT2_VOCABULARY = 50_257
MOST_CORES_FOR_JPEGS = 8  # with many more, both sides would only wait for the GPU


@dataclass(frozen=True)
class Size:
    resnet: str
    image_size: int
    image_batch: int
    gpt: dict[str, int]
    context: int
    text_batch: int
    compiled: bool
    small_image_batch: int
    llama: dict[str, int]
    chat_batch: int
    block: int
    """The steps of one turn."""


GPT2 = {"layers": 12, "width": 768, "heads": 12}
SMOL_LM = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
SMOL_LM |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49_152}
TINY_GPT = {"layers": 1, "width": 16}
TINY_LLAMA = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
TINY_LLAMA |= {"num_attention_heads": 2, "vocab_size": 100}
SIZES = {
    "gpu": Size("resnet50", 224, 256, GPT2, 1024, 12, True, 512, SMOL_LM, 32, block=21),
    "cpu": Size("resnet50", 224, 8, GPT2, 1024, 2, True, 128, SMOL_LM, 8, block=2),
    "tiny": Size("test_resnet", 32, 2, TINY_GPT, 16, 2, False, 8, TINY_LLAMA, 2, block=1),
}


def _take_turns(
    bench: Bench, block: int, ours: Callable[[Clock], None], peer: Callable[[Clock], None] | None
) -> list[Timing]:
    contenders = {"train.py": ours} | ({"the peer": peer} if peer else {})
    return list(bench.time_turns(block, contenders, warm_up=max(3, block)).values())


def resnet_from_memory(bench: Bench, size: Size, peer: Path | None) -> list[Timing]:
    project = generate_project(bench.folder)
    work = Work(project, bench.device, size.image_batch, size.resnet, size.image_size)
    ours = partial(speed_steps.ours, work, speed_steps.write_images(work))
    return _take_turns(bench, size.block, ours, partial(speed_steps.bare, work))


def resnet_from_jpegs(bench: Bench, size: Size, script: Path | None) -> list[Timing]:
    """Both cut bicubic crops of 35% to 100% and flip them, with fused AdamW and clipping."""
    cores = sorted(os.sched_getaffinity(0))[:MOST_CORES_FOR_JPEGS]
    workers = len(cores) - 1
    steps = (bench.repeats + 3) * size.block + 2 * workers + 3
    data = _write_jpegs(bench, steps * size.image_batch)  # so that timm's epoch does not end

    work = Work(generate_project(bench.folder), bench.device, size.image_batch)
    flags = ["--task.data", data, "--task.model", size.resnet, "--task.crop", "resized"]
    flags += ["--task.overlap", "keep"]  # both splits repeat the same photos
    flags += ["--task.image_size", size.image_size, "--num_workers", workers]
    ours = partial(_on_cores, cores, partial(speed_steps.ours, work, flags))

    flags = ["--data-dir", data, "--val-split", "val", "--output", bench.folder / "timm"]
    flags += ["--model", size.resnet, "--num-classes", CLASSES, "--img-size", size.image_size]
    flags += ["--batch-size", size.image_batch, "--workers", workers, "--device", bench.device]
    flags += ["--opt", "adamw", "--opt-kwargs", "fused=True", "--lr", 1e-3, "--clip-grad", 1]
    flags += ["--scale", 0.35, 1, "--color-jitter", 0, "--train-interpolation", "bicubic"]
    flags += ["--channels-last", "--smoothing", 0]
    if work.on_gpu:
        flags += ["--amp", "--amp-dtype", "bfloat16", "--pin-mem"]
    theirs = partial(_on_cores, cores, partial(_run_script, script, flags)) if script else None
    return _take_turns(bench, size.block, ours, theirs)


def gpt2(bench: Bench, size: Size, script: Path | None) -> list[Timing]:
    """nanoGPT trains on one fixed batch, and does not clip. train.py loads, clips and logs."""
    project = generate_project(bench.folder, task="language_model")
    tokens = np.random.RandomState(0).randint(GPT2_VOCABULARY, size=1_000_000, dtype=np.uint16)
    tokens.tofile(project / "tokens.bin")
    tokenizer = write_tokenizer(project / "tokenizer", GPT2_VOCABULARY)
    work = Work(project, bench.device, size.text_batch)
    flags = ["--task.data", "tokens.bin", "--task.tokenizer", tokenizer, "--compile", size.compiled]
    flags += ["--task.model_args", json.dumps(size.gpt), "--task.context_length", size.context]
    flags += ["--background_save", work.on_gpu]  # on the CPU, its copy would count as memory
    ours = partial(speed_steps.ours, work, flags)

    flags = [f"--batch_size={size.text_batch}", f"--block_size={size.context}", "--real_data=False"]
    flags += [f"--device={bench.device}", f"--compile={size.compiled}"]
    theirs = partial(_run_nanogpt, script, flags) if script else None
    return _take_turns(bench, size.block if work.on_gpu else 1, ours, theirs)


def small_images(bench: Bench, size: Size, release: Path | None) -> list[Timing]:
    """compact_cnn with the default shifts and flips, from the cache of decoded images."""

    def contender(project: Path) -> Callable[[Clock], None]:
        work = Work(project, bench.device, size.small_image_batch, "compact_cnn", 32)
        flags = [*speed_steps.write_images(work), "--task.crop", "padded", "--task.hflip", 0.5]
        return partial(speed_steps.ours, work, flags)

    ours = contender(generate_project(bench.folder))
    theirs = contender(generate_project(bench.folder / "old", release.parent)) if release else None
    return _take_turns(bench, 5 * size.block, ours, theirs)


def lora_on_chats(bench: Bench, size: Size, peer: Path | None) -> list[Timing]:
    """Adapters of rank 16 on every linear layer, without recomputed activations."""
    project = generate_project(bench.folder, task="language_model")
    model = made_up_chats.write_model(project / "model", size.llama)
    count = size.chat_batch * (size.block * (bench.repeats + 1) + 4)
    chats = made_up_chats.write_chats(project / "chats.jsonl", count, size.llama["vocab_size"])
    flags: list[object] = ["--task.model", model, "--task.data", chats, "--task.lora_rank", RANK]
    flags += ["--task.context_length", CONTEXT]
    ours = partial(speed_steps.ours, Work(project, bench.device, size.chat_batch), flags)
    theirs = partial(_run_trl, model, chats, size.chat_batch) if find_spec("trl") else None
    return _take_turns(bench, size.block, ours, theirs)


def late_reading(bench: Bench, size: Size, peer: Path | None) -> list[Timing]:
    """The guard against NaN as it is, and made to wait for the GPU in each step."""
    project = generate_project(bench.folder)
    work = Work(project, bench.device, size.image_batch, size.resnet, size.image_size)
    ours = partial(speed_steps.ours, work, speed_steps.write_images(work))
    return _take_turns(bench, size.block, ours, partial(_with_a_plain_wait, project, ours))


def _with_a_plain_wait(project: Path, contender: Callable[[Clock], None], clock: Clock) -> None:
    enter(project)
    with mock.patch("engine.loop.nonfinite.takes_found_inf", return_value=False):
        contender(clock)


def _run_trl(model: Path, chats: Path, batch: int, clock: Clock) -> None:
    options: dict[str, Any] = {"max_steps": clock.total + 1, "gradient_checkpointing": False}
    options |= {"bf16": clock.device == "cuda", "use_cpu": clock.device == "cpu"}
    trainer = create_trl_trainer(str(model), chats, chats.with_name("trl"), batch, **options)
    register_optimizer_step_post_hook(clock.tick)
    trainer.train()


def _write_jpegs(bench: Bench, count: int) -> Path:
    """Links to the given photos, or else to made-up ones of ImageNet's usual size."""
    photos = [photo.resolve() for photo in bench.photos]
    for number in range(0 if photos else 64):
        noise = np.random.RandomState(number).randint(0, 256, (150, 200, 3), np.uint8)
        photos.append(bench.folder / f"{number}.jpg")
        Image.fromarray(noise).resize((500, 375)).save(photos[-1], quality=85)
    for split, images in [("train", max(count, CLASSES)), ("val", CLASSES)]:
        for number in range(images):
            folder = bench.folder / f"jpegs/{split}/class_{number % CLASSES}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").symlink_to(photos[number % len(photos)])
    return bench.folder / "jpegs"


def _on_cores(cores: list[int], contender: Callable[[Clock], None], clock: Clock) -> None:
    os.sched_setaffinity(0, cores)
    contender(clock)


def _run_script(script: Path, flags: list[object], clock: Clock, **names: object) -> None:
    """A peer's own file, unchanged. Its optimizer's steps drive the clock."""
    enter(script.parent)
    register_optimizer_step_post_hook(clock.tick)
    sys.argv = [script.name, *map(str, flags)]
    runpy.run_path(script.name, names, run_name="__main__")


def _run_nanogpt(script: Path, flags: list[object], clock: Clock) -> None:
    """bench.py has its number of steps written in, and takes a GPU for granted."""
    if clock.device == "cpu":
        torch.cuda.synchronize = lambda device=None: None
    _run_script(script, flags, clock, range=lambda steps: builtins.range(clock.total + 1))
