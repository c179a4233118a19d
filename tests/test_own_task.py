"""A user's own task, made from the code in the generated README."""

import re
import textwrap

import pytest
import torch

from support.processes import start_training
from support.projects import assert_same_run, generate, parameter_distance, rows, trainer

IMPORTS = """
import torch
import torch.nn.functional as F
from torch import nn
from tasks.base import Task

def MyDataset(split):
    inputs = torch.randn(100, 8, generator=torch.Generator().manual_seed(len(split)))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))
"""
GAN = """
class Gan(Task):
    def setup(self, device):
        self.critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)

    def build_model(self):
        return nn.Linear(8, 8)

    def build_dataset(self, split):
        return MyDataset(split)

    def critic_loss(self, critic, model, batch):
        fakes = model(torch.randn_like(batch[0])).detach()
        real, fake = critic(torch.cat([batch[0], fakes])).chunk(2)
        return (F.softplus(-real) + F.softplus(fake)).sum()

    def loss(self, model, batch, step):
        return F.softplus(-self.critic(model(torch.randn_like(batch[0])))).sum(), {}

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch, 0)[0]}
"""
FLAGS = ["--steps", 20, "--batch_size", 12, "--micro_batch_size", 4, "--device", "cpu"]


@pytest.fixture
def own(tmp_path):
    return generate(tmp_path, task="custom")


def snippet(project, start):
    blocks = re.findall(r"```python\n(.*?)```", (project / "README.md").read_text(), re.DOTALL)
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
            "    def evaluate(self, *_): return {'iou': torch.ones(3)}",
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


def test_a_second_optimizer_keeps_the_guarantees(own, run, tmp_path):
    (own / "tasks/custom/task.py").write_text(IMPORTS + GAN)
    source = (own / "train.py").read_text()
    for before, start, indent in [
        ("    if checkpoint:\n", "critic = ", 4),
        ("        for batch, count in zip(", "critic.requires_grad_", 8),
    ]:
        assert source.count(before) == 1
        source = source.replace(before, textwrap.indent(snippet(own, start), " " * indent) + before)
    (own / "train.py").write_text(source)

    train(own, tmp_path / "alone", *FLAGS).expect()
    train(own, tmp_path / "unbroken", *FLAGS, ranks=2).expect_clean()
    train(own, run, *FLAGS, "--stop_at", 7, ranks=2).expect()
    train(own, run, ranks=2).expect()
    train(own, tmp_path / "sharded", *FLAGS, "--parallel", "fsdp", ranks=2).expect_clean()
    assert_same_run(run, tmp_path / "unbroken")
    assert trainer(run)["critic_optimizer"]["state"][0]["step"] == 20
    for other, tolerance in [("unbroken", 0), ("alone", 1e-5), ("sharded", 1e-5)]:
        assert parameter_distance(run, tmp_path / other) <= tolerance
        ours, theirs = trainer(run)["critic"], trainer(tmp_path / other)["critic"]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
