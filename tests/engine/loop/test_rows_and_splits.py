"""Metrics that are no sums, against scikit-learn and SciPy; and several validation sets."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import label_ranking_average_precision_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from engine.loop.task import choose_best_metric
from engine.loop.totals import Totals
from support.projects import assert_same_run, meta, rows, script, tensorboard_steps, weights
from tasks.base import Rows
from utils.errors import UsageError

METRICS = """
    def evaluate(self, model, batch):
        x, y = batch
        return {**super().evaluate(model, batch), "x": Rows(x), "y": Rows(y), "z": Rows(model(x))}

    def summarize(self, totals):
        x, y, z = totals["x"], totals["y"], totals["z"].double()
        assert torch.equal(x, points("val")[0]) and type(totals["z"]) is torch.Tensor
        ranks = torch.stack([z[:, 0], x[:, 0]]).argsort().argsort().double()
        scores = z @ x[:, :3].double().T
        distances = torch.cdist(z, z).fill_diagonal_(torch.inf)
        return {
            "loss": totals["loss"] / totals["count"],
            "auroc": (z[y == 0, 0, None] > z[y != 0, 0]).double().mean(),
            "spearman": ranks.corrcoef()[0, 1],
            "mrr": (1 / (scores >= scores.diagonal()[:, None]).sum(1).double()).mean(),
            "knn": (y[distances.argmin(1)] == y).double().mean(),
        }
"""
SPLITS = """
    def validation_splits(self):
        return ["near", "far"]

    def build_dataset(self, split):
        x, y = points(split, {"far": 11}.get(split))
        return TensorDataset(x, (y + 1) % 3 if split == "far" else y)
"""


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (None, []),
        (3, ["--eval_batch_size", 5]),
        (3, ["--eval_batch_size", 20]),  # one rank has no batch
        (3, ["--eval_batch_size", 5, "--parallel", "fsdp"]),  # one has a filler
    ],
)
@torch.no_grad()
def test_rows_give_the_references_metrics(own_task, run, ranks, flags):
    own_task(METRICS).train(run, *flags, ranks=ranks).expect_clean()
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 3))
    model.load_state_dict(weights(run))
    x = torch.randn(37, 8, generator=torch.Generator().manual_seed(3))
    y, z = x[:, :3].argmax(1), model(x)
    expected = {
        "val/auroc": roc_auc_score(y == 0, z[:, 0]),
        "val/spearman": spearmanr(z[:, 0], x[:, 0]).statistic,
        "val/mrr": label_ranking_average_precision_score(np.eye(37), z @ x[:, :3].T),
        "val/knn": KNeighborsClassifier(1).fit(z, y).score(None, y),
    }
    assert {key: rows(run)[-1][key] for key in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (Rows(torch.ones(2)), Rows(torch.ones(3)), "one row for each sample"),
        (Rows(torch.ones(2, 3)), Rows(torch.ones(2, 4)), "one fixed length"),
        (Rows(torch.ones(2)), torch.ones(()), "in every batch or in none"),
    ],
)
def test_rows_that_do_not_fit_are_refused(first, second, words):
    totals = Totals()
    with pytest.raises(UsageError, match=words):
        totals.add_batch({"mine": first}, position=0, samples=2, count=2)
        totals.add_batch({"mine": second}, position=2, samples=2, count=2)
        totals.tensors()


def test_each_split_is_logged_and_any_can_choose_the_best(own_task, run, tmp_path):
    task, flags = own_task(SPLITS), ["--optimizer.lr", 0.02]
    task.train(run, "--check").expect_clean()
    output = task.train(run, *flags, ranks=2).expect_clean().output
    last = rows(run)[-1]
    assert (last["near/samples"], last["far/samples"]) == (37, 11) and "val/loss" not in last
    assert tensorboard_steps(run, "far/loss") == [4, 8, 12]
    assert meta(run, "best")["step"] == 12 and "best near/loss" in output

    flags += ["--best_metric", "far/loss"]
    task.train(tmp_path / "unbroken", *flags).expect()
    task.stop_and_resume(tmp_path / "far", *flags)
    assert_same_run(tmp_path / "far", tmp_path / "unbroken")
    assert meta(tmp_path / "far", "best")["step"] == 4
    best = rows(tmp_path / "far")[3]
    for split, choice in [("far", []), ("near", ["--split", "near"])]:
        output = script(task.project, "evaluate.py", tmp_path / "far", *choice).expect().output
        assert json.loads(output.splitlines()[-1])["loss"] == pytest.approx(best[f"{split}/loss"])
    task.train(tmp_path / "typo", "--best_metric", "fra/loss").expect_mistake("near, far")


def test_a_split_cannot_take_the_place_of_training():
    task = SimpleNamespace(validation_splits=lambda: ["train"])
    with pytest.raises(UsageError, match=r"validation_splits\(\).*not 'train'"):
        choose_best_metric(task, None)
