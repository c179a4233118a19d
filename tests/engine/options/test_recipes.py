"""Muon, timm's optimizers, layer decay, the plateau schedule, --unfreeze_at and --overfit."""

import pytest
import torch

from support.processes import start_training
from support.projects import (
    TINY,
    assert_same_run,
    generate,
    logged,
    meta,
    parameter_distance,
    rows,
    weights,
)
from support.texts import TINY_GPT

PLATEAU = [
    *("--scheduler.name", "plateau", "--scheduler.plateau_patience", 2),
    *("--scheduler.plateau_factor", 0.5, "--eval_every", 1),
]
RECIPES = {
    "muon": ["--optimizer.name", "muon"],
    "lion": ["--optimizer.name", "lion", "--optimizer.lr", 1e-3],
    "layer decay": ["--optimizer.layer_decay", 0.5],
    "plateau": PLATEAU,
    "unfreeze": ["--freeze", "0,2.bias", "--unfreeze_at", 6],
    "overfit": ["--overfit", 7],
}
WORSENING = """
    def evaluate(self, model, batch):
        return {"loss": -super().evaluate(model, batch)["loss"]}
"""


@pytest.mark.cross_product
@pytest.mark.parametrize("name", RECIPES)
def test_it_resumes_exactly_and_is_one_run_under_ddp_and_fsdp(own_task, run, tmp_path, name):
    task, flags = own_task(WORSENING), RECIPES[name]
    task.train(tmp_path / "alone", *flags).expect()
    task.train(tmp_path / "unbroken", *flags, ranks=2).expect()
    task.stop_and_resume(run, *flags, at=(5, 6), ranks=2)
    task.stop_and_resume(tmp_path / "sharded", *flags, "--parallel", "fsdp", ranks=2)
    assert_same_run(run, tmp_path / "unbroken")
    assert parameter_distance(run, tmp_path / "alone") < 1e-5
    assert parameter_distance(run, tmp_path / "sharded") < 1e-5
    task.train(tmp_path / "without", "--eval_every", 1).expect()
    assert parameter_distance(run, tmp_path / "without") > 1e-4


def test_an_optimizer_that_cannot_run_is_refused_at_the_start(own_task, run):
    task, lamb = own_task(), ["--optimizer.name", "lamb"]
    task.train(run, *lamb).expect_mistake("give --optimizer.lr")
    lamb += ["--optimizer.lr", 0.01]
    task.train(run, *lamb, "--parallel", "fsdp", ranks=2).expect_mistake("Use --parallel ddp")
    task.train(run, "--optimizer.name", "loin").expect_mistake("lion")
    assert not run.exists()
    task.train(run, *lamb, "--parallel", "ddp", ranks=2).expect_clean()


def test_the_rate_falls_after_each_plateau(own_task, run):
    flags = [*PLATEAU, "--scheduler.warmup_steps", 0, "--scheduler.min_lr_ratio", 0.1]
    own_task(WORSENING).train(run, *flags, "--optimizer.lr", 0.01).expect_clean()
    factors = [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, 0.1, 0.1, 0.1]
    assert [row["train/lr"] * 100 for row in rows(run)] == pytest.approx(factors)


@pytest.mark.parametrize("ranks", [None, 2])
def test_frozen_parts_stay_as_they_are_until_they_join(train, run, ranks):
    flags = [*TINY, "--steps", 5, "--save_every", 1, "--keep_checkpoints", 9, "--eval_every", 2]
    train(run, *flags, "--freeze", "stem", "--unfreeze_at", 3, ranks=ranks).expect_clean()
    first, third, fourth = (weights(run, f"step_0000000{step}") for step in (1, 3, 4))
    stem = [key for key in first if key.startswith("stem")]
    assert any("running_mean" in key for key in stem)
    for key in first:
        assert torch.equal(first[key], third[key]) == (key in stem), key
        assert not torch.equal(third[key], fourth[key]), key


def test_unfreezing_needs_something_frozen(train, run):
    train(run, "--unfreeze_at", 3).expect_mistake("--freeze")


def test_a_few_samples_are_learnt_by_heart(train, train_text, run):
    flags = ["--overfit", 4, "--steps", 80, "--optimizer.lr", 0.03, "--eval_every", 80]
    for name, start, tiny in [("images", train, TINY), ("text", train_text, TINY_GPT)]:
        output = start(run / name, *tiny, *flags).expect().output
        assert "the validation metrics are of the 4 training samples" in output
        last = logged(run / name)[-1]
        assert last["val/samples"] == 4 and last["val/loss"] < 0.1
    train(run / "images", "--overfit", "null", "--steps", 90).expect_mistake("overfit 4")
    train(run / "all", *TINY, "--overfit", 40).expect_mistake("only 39 samples")


def test_muon_as_an_answer(corpus, run, tmp_path):
    project = generate(tmp_path, task="language_model", optimizer="muon")
    flags = [*TINY_GPT, "--task.data", corpus, "--output_dir", run, "--eval_at_start"]
    assert "Muon, cosine" in start_training(project, flags).wait().expect_clean().output
    assert meta(run)["settings"]["optimizer"]["name"] == "muon"
    assert rows(run)[-1]["val/loss"] < 0.7 * rows(run)[0]["val/loss"]
