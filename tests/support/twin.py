"""The unbroken twin of a run of `Mine` in tasks.py, in plain PyTorch, for any trail of settings."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from utils.data import SampleStream
from utils.seeding import set_random_seed

METHODS = """
def evaluate(self, model, batch):
    logits = model(batch[0])
    loss = F.cross_entropy(logits, batch[1], reduction="sum")
    return {"loss": loss, "size": logits.abs().sum()}

def directions(self):
    return {"loss": "min", "size": "min"}
"""
BATCH, EVAL_EVERY = 12, 3
FLAGS = [
    *("--batch_size", BATCH, "--micro_batch_size", BATCH, "--device", "cpu"),
    *("--optimizer.name", "sgd", "--optimizer.weight_decay", 0, "--clip.mode", "none"),
    *("--scheduler.name", "linear", "--scheduler.warmup_steps", 0),
    *("--log_every", 1, "--eval_every", EVAL_EVERY, "--save_every", 2),
]


class Recipe(NamedTuple):
    seed: int
    lr: float
    steps: int


def points(split, size):
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(len(split)))
    return inputs, inputs[:, :3].argmax(1)


@functools.cache
def twin(trail):
    """The weights and the metrics after a step with each of these recipes."""
    set_random_seed(trail[0].seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    inputs, labels = points("train", 100)
    for step, recipe in enumerate(trail):
        stream = SampleStream(lambda draws: torch.randperm(100, generator=draws), recipe.seed)
        batch = stream.take(step * BATCH, BATCH)
        optimizer.param_groups[0]["lr"] = recipe.lr * (1 - step / recipe.steps)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    inputs, labels = points("val", 37)
    logits = model(inputs).detach()
    metrics = {"loss": F.cross_entropy(logits, labels), "size": logits.abs().sum() / 37}
    return model.state_dict(), {name: float(value) for name, value in metrics.items()}
