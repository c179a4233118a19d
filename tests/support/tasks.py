"""A user's own tasks, written into a project that tests share."""

import hashlib
import textwrap

from support.processes import start_training

HEADER = """
import copy, random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset
from tasks.base import JointTask, Mean, Rows, Task

def points(split, size=None):
    size = size or {"train": 100}.get(split, 37)
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(len(split)))
    return inputs, inputs[:, :3].argmax(1)

class Sound:
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 3))

    def build_dataset(self, split):
        return TensorDataset(*points(split))

    def evaluate(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="sum")}

class SoundLoss(Sound):
    def loss(self, model, batch, step):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), {}
"""
SMALL = [
    *("--steps", 12, "--batch_size", 12, "--micro_batch_size", 4),
    *("--eval_every", 4, "--log_every", 1, "--device", "cpu"),
]


class OwnTask:
    """The class `Mine`: a small classifier, but for these methods. `above` goes ahead of it."""

    def __init__(self, project, methods="pass", above=""):
        bases = "Sound, JointTask" if "def joint_loss" in methods else "SoundLoss, Task"
        body = textwrap.indent(textwrap.dedent(methods), "    ")
        code = f"{HEADER}\n{textwrap.dedent(above)}\nclass Mine({bases}):\n{body}\n"
        self.project, self.name = project, "t" + hashlib.sha256(code.encode()).hexdigest()[:8]
        self.file = project / "tasks" / self.name / "task.py"
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_text(code)

    def train(self, run, *flags, ranks=None, before=()):
        flags = ["--output_dir", run, "--task.name", self.name, *SMALL, *flags]
        return start_training(self.project, flags, ranks, before).wait()

    def stop_and_resume(self, run, *flags, at=(5,), ranks=None):
        for step in at:
            self.train(run, *flags, "--stop_at", step, ranks=ranks).expect()
        return self.train(run, *flags, ranks=ranks).expect()
