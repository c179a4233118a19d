"""The numeric test of a new run, on many models and data sets: no false alarm, and few misses."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from engine.checks.losses import check_loss
from engine.checks.probe import Probe
from tasks.base import Mean, Task

CLASSES = 6
ce = F.cross_entropy
ce_sum = partial(F.cross_entropy, reduction="sum")


def balance(z):
    return (F.one_hot(z.argmax(1), CLASSES).float().mean(0) * z.softmax(1).mean(0)).sum()


def importance(z):
    load = z.softmax(1).sum(0)
    return load.var() / load.mean() ** 2


def dice(z, y):
    guess, truth = z.sigmoid(), F.one_hot(y, CLASSES)
    return 1 - (2 * (guess * truth).sum() * 20 + 1) / ((guess + truth).sum() * 20 + 1)


def tokens(z, x):
    return (z[:, :1] - x).square()[mask(x)]


def mask(x):
    return torch.arange(8) <= (x[:, 7:].abs() * 50).long() % 8


def like_tokens(z, x):
    """All near ln(50,000), as an untrained language model's are."""
    return (10.8 + 0.1 * (z[:, :1] - x))[mask(x)]


def noisy(z):
    return z + torch.randn_like(z)


def mixup(z, y):
    share, other = random.betavariate(0.4, 0.4), torch.randperm(len(y))
    return share * ce(z.lerp(z[other], 1 - share), y) + (1 - share) * ce(z, y[other])


def contrast(z):
    return ce(z @ z.T, torch.arange(len(z)))


def slope(z, x):
    (gradient,) = torch.autograd.grad(z.sum(), x, create_graph=True)
    return gradient.square().sum(1)


SOUND = {
    "a gradient penalty": lambda z, x, y: Mean(slope(z, x).mean()),
    "sum": lambda z, x, y: ce_sum(z, y),
    "Mean": lambda z, x, y: Mean(ce(z, y, label_smoothing=0.1)),
    "Mean times n": lambda z, x, y: len(z) * ce(z, y),
    "counted tokens": lambda z, x, y: Mean(tokens(z, x).mean()),
    "balance": lambda z, x, y: Mean(ce(z, y) + 0.01 * balance(z)),
    "balance alone": lambda z, x, y: Mean(balance(z)),
    "counted tokens and balance": lambda z, x, y: Mean(tokens(z, x).mean() + 0.1 * balance(z)),
    "importance": lambda z, x, y: ce_sum(z, y) + len(z) * importance(z),
    "importance alone": lambda z, x, y: Mean(importance(z)),
    "Dice beside cross-entropy": lambda z, x, y: Mean(ce(z, y) + dice(z, y)),
    "batch norm": lambda z, x, y: ce_sum(F.batch_norm(z, None, None, training=True), y),
    "standardised": lambda z, x, y: ce_sum((z - z.mean(0)) / (z.std(0) + 0.1), y),
    "a penalty times n": lambda z, x, y: ce_sum(z, y) + len(z) * 0.3,
    "noise": lambda z, x, y: Mean(noisy(z)[:, 0].square().mean()),
    "heavy noise": lambda z, x, y: (z * (2 * torch.randn(len(z), 1)).exp()).square().sum(),
    "noise around zero": lambda z, x, y: (z[:, 0] * torch.randn(len(z))).sum(),
    "rare noise": lambda z, x, y: (z[:, 0].exp() * (torch.rand(len(z)) < 0.05)).sum(),
    "one draw a batch": lambda z, x, y: ce_sum(z, y) * (1 + 9 * (random.random() < 0.2)),
    "an unseeded generator": lambda z, x, y: ce_sum(z, y) * random.Random().uniform(0.5, 2),
    "mixup": lambda z, x, y: Mean(mixup(z, y)),
}
# Each with the words of its message, and the share of the starts that must find it.
FAULTS = {
    "mean of gradients": (lambda z, x, y: slope(z, x).mean(), "is a mean", 1),
    "mean": (lambda z, x, y: ce(z, y, label_smoothing=0.1), "is a mean", 1),
    "two means": (lambda z, x, y: 0.7 * ce(z, y) + 0.3 * z.abs().mean(), "is a mean", 1),
    "mean of tokens": (lambda z, x, y: tokens(z, x).mean(), "is a mean", 1),
    "mean and balance": (lambda z, x, y: ce(z, y) + 0.01 * balance(z), "is a mean", 1),
    "mean and Dice": (lambda z, x, y: ce(z, y) + dice(z, y), "is a mean", 1),
    "a small mean": (lambda z, x, y: ce_sum(z, y) + 0.01 * z.abs().mean(), "is a mean", 1),
    "a penalty": (lambda z, x, y: ce_sum(z, y) + 0.1, "is a mean", 1),
    "noisy mean": (lambda z, x, y: ce(noisy(z), y), "is a mean", 1),
    "very noisy mean": (lambda z, x, y: noisy(z)[:, 0].square().mean(), "is a mean", 0.8),
    "mixup mean": (lambda z, x, y: mixup(z, y), "is a mean", 1),
    "contrastive mean": (lambda z, x, y: contrast(z), "is a mean", 1),
    "contrastive Mean": (lambda z, x, y: Mean(contrast(z)), "JointTask", 1),
    "RMSE": (lambda z, x, y: Mean(z.square().mean().sqrt()), "function of one", 0.8),
    "perplexity": (lambda z, x, y: Mean(ce(z, y).exp()), "function of one", 0.8),
    "PSNR": (lambda z, x, y: Mean(-10 * z.square().mean().log10()), "function of one", 0.8),
    "Mean of a sum": (lambda z, x, y: Mean(ce_sum(z, y)), "take Mean() off", 1),
    "noisy Mean of a sum": (lambda z, x, y: Mean(ce_sum(noisy(z), y)), "take Mean() off", 1),
    "Mean of tokens": (lambda z, x, y: Mean(tokens(z, x).mean()), "other than count", 0.95),
    "Mean of like tokens": (lambda z, x, y: Mean(like_tokens(z, x).mean()), "other than", 0.95),
    "counted, Mean of samples": (lambda z, x, y: Mean(ce(z, y)), "other than count", 0.95),
    "Mean by class": (lambda z, x, y: Mean(ce(z, y, 2.0 ** torch.arange(6))), "other than", 0.95),
}


class Mine(Task):
    build_model = build_dataset = evaluate = None

    def loss(self, model, batch, step):
        return self.function(model(batch[0].requires_grad_()), *batch), {}

    def count(self, batch):
        return mask(batch[0]).sum() if self.counts_tokens else None


def problems_of_starts(name, function, starts=5):
    task = Mine(None)
    task.function, task.counts_tokens = function, name.startswith("counted")
    for seed in range(starts):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, CLASSES))
        data = TensorDataset(torch.randn(50, 8), torch.randint(CLASSES, [50]))
        yield "".join(check_loss(Probe(task, model, {"train": data}), samples=8))


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loss_always_starts(name):
    assert not [*filter(None, problems_of_starts(name, SOUND[name]))]


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_one_is_stopped(name):
    function, words, share = FAULTS[name]
    found = [words in problem for problem in problems_of_starts(name, function)]
    assert sum(found) >= share * len(found), sum(found)
