"""Exact resume, any number of processes and exact evaluation, on the real train.py."""

import json
import operator

import pytest
import torch

from utils.storage.saved_states import read_model


def weights(run):
    return read_model(run / "checkpoints/latest")


def column(run, key):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def on_two_processes(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("two"), processes=2)


def test_a_resumed_run_is_the_unbroken_run(task, train, unbroken, tmp_path):
    train(tmp_path, "--stop_at", 2)
    train(tmp_path, "--num_workers", 1)
    hint = (
        "The resumed run differs. Look for an unseeded generator, or for state that changes in "
        "training but is in neither train.py's `state` nor the task's state_dict()."
    )
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), rtol=0, atol=0, msg=hint)
    for key in ("train/loss", *(f"{split}/loss" for split in task.validation_splits())):
        assert column(tmp_path, key) == column(unbroken, key), hint


def test_two_processes_make_the_same_updates(task, unbroken, on_two_processes):
    hint = (
        "Two processes trained differently from one. Look for an unseeded generator, or for a "
        "mean of means: the summed loss must be divided by the count of the whole step."
    )
    for key in ("train/loss", "train/grad_norm"):
        assert column(on_two_processes, key) == pytest.approx(column(unbroken, key), rel=1e-2), hint
    one, two = weights(unbroken), weights(on_two_processes)
    task.setup(torch.device("cpu"))
    for name, _ in task.build_model().named_parameters():
        torch.testing.assert_close(two[name], one[name], rtol=0, atol=1e-5, msg=hint)


def test_every_validation_sample_counts_once(task, train, on_two_processes, tmp_path):
    splits = task.validation_splits()
    for split in splits:
        dataset = task.build_dataset(split)
        samples = operator.length_hint(dataset) or sum(1 for _ in dataset)
        assert column(on_two_processes, f"{split}/samples") == [samples]
    # One process that starts from those weights, and leaves them as they are.
    still = ["--steps", 1, "--optimizer.lr", 1e-30, "--batch_norm", "frozen"]
    train(tmp_path, "--init_from", on_two_processes, *still)
    for key in (f"{split}/{name}" for split in splits for name in task.directions()):
        hint = f"{key} depends on the number of processes. evaluate() must return sums."
        assert column(tmp_path, key) == pytest.approx(column(on_two_processes, key), rel=1e-4), hint
