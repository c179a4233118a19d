"""An edit of a minimal project's train.py is right, or it is caught."""

import subprocess

import pytest
import torch
import torch.nn.functional as F

from support.projects import weights
from utils.errors import UsageError
from utils.runs.checks import check_means

LOSS = "F.cross_entropy(logits, labels)"
STATE = '    state |= {"scaler": scaler, "stats": stats}\n'
SCALE = ("CLASSES = 8\n", "CLASSES = 8\nscale = nn.ParameterList([torch.ones(1)])\n")
SCALED = ("logits = model(images)", "logits = model(images) * scale[0]")
ITS_OPTIMIZER = '    state["other"] = torch.optim.SGD(scale.parameters())\n'
CAUGHT = {
    "a sum": ([(LOSS, 'F.cross_entropy(logits, labels, reduction="sum")')], "loss is a sum"),
    "no optimizer": ([SCALE, SCALED], "shape (1,) is trainable, but no optimizer"),
    "no module": ([SCALE, SCALED, (STATE, STATE + ITS_OPTIMIZER)], "but no module in `state`"),
    "optimizer left out": ([('"optimizer": optimizer, ', "")], "but no optimizer in `state`"),
}


@pytest.mark.parametrize("name", CAUGHT)
def test_a_mistake_stops_the_run(edited, run, name):
    edits, words = CAUGHT[name]
    edited(*edits).train(run).expect_mistake(words)


def test_a_frozen_batch_norm_stays_frozen(edited, run):
    frozen = """model = timm.create_model(cfg.task.model, num_classes=CLASSES)
    model.bn1.eval()
    return model"""
    edited(
        ("return timm.create_model(cfg.task.model, num_classes=CLASSES)", frozen),
    ).train(run).expect_clean()
    counts = [weights(run)[f"{layer}.num_batches_tracked"] for layer in ("bn1", "layer1.0.bn1")]
    assert counts == [0, 36]


def test_ranks_that_drift_apart_stop_the_run(edited, run):
    minimal = edited(("compute_metrics(wrapped,", "compute_metrics(model,"))
    assert "has drifted apart" in minimal.train(run, ranks=2).expect(1).output
    assert not list(run.glob("checkpoints/step_*"))


@pytest.mark.slow
def test_its_own_tests_catch_state_that_is_left_out(edited, tmp_path):
    minimal = edited((', "scheduler": scheduler}', "}"))
    command = ["pytest", "--tb=line", "-k", "resumed", "--basetemp", tmp_path / "scratch"]
    result = subprocess.run(command, cwd=minimal.project, capture_output=True, text=True)
    assert "not in `state`" in result.stdout and "1 failed" in result.stdout


def similarities(x, noise):
    return F.normalize(x) @ F.normalize(x + noise * x.roll(1, 1).flip(1)).T


def info_nce(x, noise):
    return F.cross_entropy(20 * similarities(x, noise), torch.arange(len(x)))


def siglip(x, noise):
    signs = 2 * torch.eye(len(x)) - 1
    return -F.logsigmoid(signs * (10 * similarities(x, noise) - 8)).sum() / len(x)


MEANS = {
    "over samples": lambda x: x.square().mean(),
    "over tokens": lambda x: x[x > 0.5].mean(),
    "with noise": lambda x: (x[:, 0] - torch.randn(len(x))).square().mean(),
    "around zero": lambda x: (x[:, 0] + torch.randn(len(x))).mean(),
    "of rare hits": lambda x: (torch.rand(len(x)) < 0.05).float().mean(),
    "of nothing": lambda x: x[x > 99].mean(),
    "InfoNCE, untrained": lambda x: info_nce(x, 100),
    "InfoNCE, trained": lambda x: info_nce(x, 0.1),
    "SigLIP, untrained": lambda x: siglip(x, 100),
    "SigLIP, with embeddings that are all alike": lambda x: siglip(x + 5, 0),
    "that needs five samples": lambda x: (x @ x.T).topk(5).values.mean(),
    "SigLIP, trained": lambda x: siglip(x, 0.1),
}
SUMS = {
    "over samples": lambda x: x.square().sum(),
    "over tokens": lambda x: x[x > 0.5].sum(),
    "negative": lambda x: -x.abs().sum(),
    "with noise": lambda x: (x - torch.randn_like(x)).square().sum(),
    "of hits": lambda x: (x[:, 0] > 0).sum(),
    "over a constant": lambda x: x.square().sum() / 32,
    "as a small term": lambda x: x.square().mean() + x.abs().sum() / 1e4,
    "with a small mean": lambda x: x.square().sum() + x.abs().mean(),
}


def check(loss, seed):
    torch.manual_seed(seed)
    check_means(lambda samples: {"loss": loss(torch.stack(samples))}, torch.randn(500, 64))


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_or_a_contrastive_loss_passes(name):
    for seed in range(20):
        check(MEANS[name], seed)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_found(name):
    for seed in range(20):
        with pytest.raises(UsageError, match="loss is a sum"):
            check(SUMS[name], seed)
