"""The time of a training step: train.py, a bare loop, Accelerate and Lightning.

All get the project's model, fused AdamW without decay on biases, clipping by norm, and a shuffling
DataLoader over data in memory. Only train.py has a schedule, keyed seeds and a log.
"""

import itertools
import json
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from generated import generate_at, generate_project
from timing import Bench, Clock, enter, run_train_py

CLASSES, IMAGES = 16, 1024


@dataclass
class Work:
    project: Path
    device: str
    batch: int
    model: str = "mlp"
    size: int = 0
    model_args: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = True
    sliced: bool = False
    """Index the tensors a batch at a time, as train.py does with a TensorDataset."""

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def build(self, steps: int) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader[Any]]:
        torch.backends.cudnn.benchmark = True
        if self.model == "mlp":
            enter(self.project)
            from tasks.custom.task import Regression

            task = Regression(None)
            model, data = task.build_model(), task.build_dataset("train")
        else:
            model = timm.create_model(self.model, num_classes=CLASSES, **self.model_args)
            images = torch.randint(256, (IMAGES, 3, self.size, self.size), dtype=torch.uint8)
            data = TensorDataset(images, torch.arange(IMAGES) % CLASSES)
        model.to(self.device, memory_format=self.layout)
        groups = param_groups_weight_decay(model, 0.05)
        workers = 8 if self.on_gpu and self.size else 0
        order = torch.utils.data.RandomSampler(data, num_samples=self.batch * (steps + 1))
        loader = DataLoader(
            data, self.batch, sampler=order, num_workers=workers, pin_memory=self.on_gpu
        )
        if self.sliced:
            batches = torch.utils.data.BatchSampler(order, self.batch, drop_last=True)
            loader = DataLoader(data, None, sampler=batches, pin_memory=self.on_gpu)
        return model, torch.optim.AdamW(groups, 1e-3, fused=True), loader

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        if self.model == "mlp":
            return (model(inputs).squeeze(1) - targets).square().mean()  # as the task writes it
        return F.cross_entropy(model((inputs.to(memory_format=self.layout) - 128.0) / 64), targets)


def ours(work: Work, flags: list[object], clock: Clock) -> None:
    steps = clock.total + 1
    flags = [*flags, "--steps", steps, "--eval_every", steps, "--device", work.device]
    flags += ["--batch_size", work.batch, "--micro_batch_size", work.batch]
    run_train_py(work.project, flags, clock.tick)


def bare(work: Work, clock: Clock) -> None:
    model, optimizer, loader = work.build(clock.total)
    parameters = list(model.parameters())
    for batch in loader:
        if work.on_gpu:
            batch = [tensor.cuda(non_blocking=True) for tensor in batch]
            with torch.autocast("cuda", torch.bfloat16):
                loss = work.loss(model, batch)
        else:
            loss = work.loss(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


def with_accelerate(work: Work, clock: Clock) -> None:
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(
        cpu=not work.on_gpu,
        mixed_precision="bf16" if work.on_gpu else "no",
        dataloader_config=DataLoaderConfiguration(non_blocking=work.on_gpu),
    )
    model, optimizer, loader = accelerator.prepare(*work.build(clock.total))
    parameters = list(model.parameters())
    for batch in itertools.islice(loader, clock.total):
        accelerator.backward(work.loss(model, batch))
        accelerator.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


def with_lightning(work: Work, clock: Clock) -> None:
    import lightning

    model, optimizer, loader = work.build(clock.total)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return work.loss(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # its own refuses a fused optimizer

        def on_train_batch_end(self, *_: Any) -> None:  # type: ignore[override]
            clock.tick()

    trainer = lightning.Trainer(
        accelerator=work.device,
        devices=1,
        precision="bf16-mixed" if work.on_gpu else "32-true",
        max_steps=clock.total,
        barebones=True,
    )
    trainer.fit(Module(), loader)


def contenders(work: Work, flags: list[object]) -> dict[str, Callable[[Clock], None]]:
    peers = {"bare loop": bare, "Accelerate": with_accelerate, "Lightning": with_lightning}
    return {"train.py": partial(ours, work, flags)} | {
        n: partial(f, work) for n, f in peers.items()
    }


def mlp(bench: Bench) -> None:
    work = Work(generate_project(bench.folder, task="custom"), bench.device, 32)
    entries = contenders(work, [])
    entries["bare loop, batches sliced"] = partial(bare, replace(work, sliced=True))
    if bench.beside:
        earlier = generate_at(bench.beside, bench.folder, task="custom")
        entries[f"train.py of {bench.beside}"] = partial(ours, replace(work, project=earlier), [])
    bench.take_turns("A tiny MLP, batch 32", 200, entries)


def write_images(work: Work) -> list[object]:
    """Gives the flags with which train.py reads them, from its cache and without augmentation."""
    generator = np.random.RandomState(0)
    for number in range(IMAGES):
        (folder := work.project / f"images/{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        pixels = generator.randint(0, 256, (work.size, work.size, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.bmp")
    flags: list[object] = ["--task.data", "images", "--task.model", work.model]
    flags += ["--task.model_args", json.dumps(work.model_args)]
    flags += ["--task.image_size", work.size, "--task.cache_side", work.size]
    return [*flags, "--task.crop", "none", "--task.hflip", 0, "--task.val_fraction", 0.01]


def resnet(bench: Bench) -> None:
    project = generate_project(bench.folder)
    if bench.device == "cuda":
        work = Work(project, "cuda", 128, "resnet50", 224)
    else:
        work = Work(project, "cpu", 16, "resnet18", 112)
    flags = write_images(work)
    entries = contenders(work, flags)
    # Two controls: how far equal processes lie apart, and what logging costs.
    entries["bare loop, a second process"] = partial(bare, work)
    entries["train.py, never logging"] = partial(ours, work, [*flags, "--log_every", 10**9])
    if not work.on_gpu:
        entries["bare loop, channels first"] = partial(bare, replace(work, channels_last=False))
    title = f"{work.model} at {work.size} pixels, batch {work.batch}"
    bench.take_turns(title, 100 if work.on_gpu else 2, entries)


def dispatch(bench: Bench) -> None:
    """resnet50's layers with next to no arithmetic: what is left when a GPU outruns its host."""
    project = generate_project(bench.folder)
    work = Work(project, bench.device, 2, "resnet50", 16, {"channels": [4] * 4})
    title = "resnet50 narrowed to 4 channels, at 16 pixels, batch 2"
    bench.take_turns(title, 20, contenders(work, write_images(work)))


def _minimal_train_py(project: Path, device: str, clock: Clock) -> None:
    enter(project)
    import utils.clipping

    clip = utils.clipping.dispatch_clip_grad

    def clip_and_tick(*arguments: Any) -> Tensor:
        grad_norm = clip(*arguments)
        clock.tick()
        return grad_norm

    utils.clipping.dispatch_clip_grad = clip_and_tick
    steps = str(clock.total + 1)
    sys.argv = ["train.py", "--steps", steps, "--eval_every", steps, "--device", device]
    sys.argv += ["--precision", "fp32", "--num_workers", "0"]
    runpy.run_path("train.py", run_name="__main__")


def _minimal_bare(project: Path, device: str, clock: Clock) -> None:
    """With the same model, data and micro-batches. It keeps freed memory too."""
    enter(project)
    from train import Stripes
    from utils.launcher import keep_freed_memory

    keep_freed_memory()
    model = timm.create_model("resnet10t", num_classes=8).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    data = Stripes(range(2048), 32)
    order = torch.utils.data.RandomSampler(data, num_samples=128 * (clock.total + 1))
    for number, (images, labels) in enumerate(DataLoader(data, 32, sampler=order), start=1):
        (F.cross_entropy(model(images.to(device)), labels.to(device)) / 4).backward()
        if number % 4 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            clock.tick()
            optimizer.step()
            optimizer.zero_grad()


def minimal(bench: Bench) -> None:
    project = generate_project(bench.folder, task="minimal")
    loops = {"train.py": _minimal_train_py, "bare loop": _minimal_bare}
    entries = {name: partial(loop, project, bench.device) for name, loop in loops.items()}
    bench.take_turns("The default run of task=minimal", 2, entries)
