"""The rules that a task must keep for runs to be repeatable and metrics exact."""

from itertools import islice

import pytest
import torch

from utils.seeding import seed_cpu


def load(task, split, indices):
    dataset = task.build_dataset(split)
    return task.collate([dataset[index % len(dataset)] for index in indices])


def build(task):
    seed_cpu(0)
    task.setup(torch.device("cpu"))
    return task.build_model().eval()  # so that BatchNorm does not tie the samples together


@torch.no_grad()
def test_the_seed_decides_the_data_and_the_loss(task):
    model, dataset, losses = build(task), task.build_dataset("train"), []
    for _ in range(2):
        seed_cpu(1)
        order = task.epoch_indices(dataset, torch.Generator().manual_seed(0))
        batch = task.collate([dataset[int(index)] for index in islice(order, 8)])
        losses.append(task.loss(model.train(), batch, 0)[0].item())
        model = build(task)
    assert losses[0] == losses[1], (
        "The same seed gave two results. Look for an unseeded generator, such as "
        "np.random.default_rng(), in the data set or the task: draw from the global ones."
    )


@torch.no_grad()
def test_the_loss_is_a_sum(task):
    def loss(indices, seed=0):
        seed_cpu(seed)
        return task.loss(model, load(task, "val", indices), 0)[0].item()

    model = build(task)
    hint = "loss() must return the sum over the batch, or the loop makes a mean of means."
    if all(loss(range(6)) == loss(range(6), seed) for seed in (1, 2, 3)):
        assert loss(range(6)) == pytest.approx(loss([0]) + loss(range(1, 6)), rel=1e-3), hint
    else:  # it draws random numbers, so only its size can be compared
        assert abs(loss([0, 1, 2, 3] * 8)) > 3 * abs(loss([0, 1, 2, 3])), hint


@torch.no_grad()
def test_evaluation_adds_up(task):
    def sums(indices):
        seed_cpu(0)
        batch = load(task, "val", indices)
        return {**task.evaluate(model, batch), "count": torch.as_tensor(task.count(batch) or 0)}

    model = build(task)
    whole, first, rest = sums(range(6)), sums([0]), sums(range(1, 6))
    for key, value in whole.items():
        hint = f"evaluate() must return sums, but {key} of two batches does not add up."
        torch.testing.assert_close(value, first[key] + rest[key], rtol=1e-3, atol=1e-4, msg=hint)
