"""Stop in the middle of an epoch and resume: this template beside Lightning and Accelerate.

pip install lightning accelerate
python benchmarks/peer_resume.py

All three train the same network, with dropout and BatchNorm, on the same shuffled and augmented
images for 20 AdamW steps, and stop after 7 of the epoch's 30. Each peer resumes by its documented
recipe, and is compared with its own unbroken run.
"""

import importlib
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import lightning
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from generated import generate_project

STEPS, STOP = 20, 7
Weights = dict[str, Tensor]


def parts(project: Path) -> tuple[nn.Module, DataLoader[Any]]:
    lightning.seed_everything(0, verbose=False)
    steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = datasets.ImageFolder(project / "data/shapes/train", transforms.Compose(steps))
    model = timm.create_model("compact_cnn", num_classes=6, drop_rate=0.2)
    return model, DataLoader(images, 32, shuffle=True)


def ours(project: Path, folder: Path, steps: int) -> Weights:
    flags = ["--steps", STEPS, "--stop_at", steps, "--output_dir", folder, "--dropout", 0.2]
    flags += ["--scheduler.name", "constant", "--device", "cpu", "--quiet"]
    subprocess.run([sys.executable, "train.py", *map(str, flags)], cwd=project, check=True)
    return torch.load(folder / "checkpoints/latest/model.pt")


class Module(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def with_lightning(project: Path, folder: Path, steps: int) -> Weights:
    model, loader = parts(project)
    trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", barebones=True)
    checkpoint = folder / "last.ckpt"
    trainer.fit(Module(model), loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)
    return model.state_dict()


def with_accelerate(project: Path, folder: Path, steps: int) -> Weights:
    model, loader = parts(project)
    seedable = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=seedable)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    done = STOP if folder.exists() else 0
    if done:
        accelerator.load_state(str(folder))
        loader = accelerator.skip_first_batches(loader, done)
    for step, (images, labels) in enumerate(loader, done + 1):
        accelerator.backward(F.cross_entropy(model(images), labels))
        optimizer.step()
        optimizer.zero_grad()
        if step == steps:
            break
    accelerator.save_state(str(folder))
    return model.state_dict()


def distance(first: Weights, second: Weights) -> float:
    keys = [key for key in first if key.endswith(("weight", "bias"))]
    return max((first[key] - second[key]).abs().max().item() for key in keys)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    trainers: dict[str, Callable[[Path, Path, int], Weights]] = {
        "this template": ours,
        f"Lightning {lightning.__version__}": with_lightning,
        f"Accelerate {accelerate.__version__}": with_accelerate,
    }
    with tempfile.TemporaryDirectory() as folder:
        project = generate_project(Path(folder))
        sys.path.insert(0, str(project))
        importlib.import_module("tasks.classification.network")
        for name, train in trainers.items():
            unbroken, again = (train(project, project / f"{name} {n}", STEPS) for n in (1, 2))
            train(project, project / name, STOP)
            resumed = train(project, project / name, STEPS)
            print(
                f"{name}: largest parameter difference {distance(unbroken, resumed):.1e} after a "
                f"resume, {distance(unbroken, again):.1e} between two unbroken runs"
            )


if __name__ == "__main__":
    main()
