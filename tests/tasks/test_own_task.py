"""A user's own task, made from the code in the manual."""

import re

import pytest

from support.processes import start_training
from support.projects import generate, rows

IMPORTS = """
import torch
import torch.nn.functional as F
from torch import nn
from tasks.base import Mean, Task

def MyDataset(split):
    inputs = torch.randn(100, 8, generator=torch.Generator().manual_seed(len(split)))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))
"""
FLAGS = ["--steps", 20, "--batch_size", 12, "--micro_batch_size", 4, "--device", "cpu"]


@pytest.fixture
def own(tmp_path):
    return generate(tmp_path, task="custom")


def snippet(project, start):
    blocks = re.findall(r"```python\n(.*?)```", (project / "docs/tasks.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if block.startswith(start))
    return block


def train(project, run, *flags, ranks=None):
    return start_training(project, ["--output_dir", run, *flags], ranks).wait()


def test_the_shipped_task_learns(custom_project, run):
    train(custom_project, run, "--device", "cpu", "--eval_at_start").expect_clean()
    assert rows(run)[-1]["val/loss"] < 0.1 * rows(run)[0]["val/loss"]


def test_the_walkthrough_gives_a_task_with_settings(own, run):
    time_first = """
    def collate(self, samples):
        assert self.settings.width == 7
        return [torch.zeros(50, len(samples)), *super().collate(samples)]
"""
    code = snippet(own, "class Mine").replace("inputs, labels = batch", "_, inputs, labels = batch")
    (own / "tasks/custom/task.py").write_text(IMPORTS + code + time_first)
    (own / "tasks/custom/settings.py").write_text(snippet(own, "from dataclasses"))
    train(own, run, *FLAGS, "--task.width", 7, "--optimizer.lr", 0.2, ranks=2).expect_clean()
    assert 0.8 < rows(run)[-1]["val/accuracy"] <= 1  # so the 50 was not taken for the samples


@pytest.mark.parametrize(
    ("code", "settings", "words"),
    [
        (
            "def summarise(self, totals): ...\n"
            "    def evaluate(self, _, batch): return {'iou': batch[0][:, :3].sum(0)}",
            "",
            ["Did you mean summarize?", "'iou' has 3 values"],
        ),
        ("", "    hidden = 32", ["hidden in tasks/custom/settings.py", "needs a type"]),
        ("def directions(self): return {'iou': 'max'}", "", ["summarize()", "'iou'"]),
    ],
    ids=["misspelt", "no type", "no such metric"],
)
def test_a_newcomers_mistake_is_explained(own, run, code, settings, words):
    (own / "tasks/custom/task.py").write_text(f"{IMPORTS}{snippet(own, 'class Mine')}    {code}")
    (own / "tasks/custom/settings.py").write_text(snippet(own, "from dataclasses") + settings)
    train(own, run, *FLAGS).expect_mistake(*words)
