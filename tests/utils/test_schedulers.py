import itertools

import pytest
import torch

from utils.schedulers import CosineScheduler, WarmupLinearScheduler, create_scheduler

DECAYING = ["cosine", "linear", "quarter_cosine", "wsd"]


def optimizer(lr=2.0):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr)


def rates(scheduler, count):
    """The rates that the optimizer really uses, as shares of a peak of 2."""
    used = []
    for _ in range(count):
        used.append(scheduler.optimizer.param_groups[0]["lr"] / 2)
        scheduler.optimizer.step()
        scheduler.step()
    return used


@pytest.mark.parametrize("name", DECAYING)
@pytest.mark.parametrize("warmup", [0, 1, 4, 19, 20])
@pytest.mark.parametrize("ratio", [0, 0.1])
def test_shape(name, warmup, ratio):
    scheduler = create_scheduler(optimizer(), 20, name, warmup, ratio)
    used = rates(scheduler, 45)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert used[:warmup] == [(step + 1) / warmup for step in range(warmup)]
    assert max(used) == 1 and min(used[:20]) > 0
    assert warmup == 20 or used[warmup] == 1
    assert all(a >= b for a, b in itertools.pairwise(used[warmup:]))
    assert used[20:] == [ratio] * 25


def test_halfway_through_the_decay():
    schedulers = [
        WarmupLinearScheduler(optimizer(), 10, 110, 0.1),
        CosineScheduler(optimizer(), 10, 110),
        CosineScheduler(optimizer(), 10, 110, quarter=True),
    ]
    assert [rates(s, 61)[60] for s in schedulers] == pytest.approx([0.55, 0.55, 0.7364], abs=1e-4)


def test_wsd_and_constant():
    wsd = rates(create_scheduler(optimizer(), 110, "wsd", 10, 0.1), 101)
    assert [wsd[10], wsd[90], wsd[100]] == pytest.approx([1, 1, 0.55])
    assert rates(create_scheduler(optimizer(), 4, "constant", 2, 0.1), 6) == [0.5, 1, 1, 1, 1, 1]


def test_last_epoch():
    whole = rates(CosineScheduler(optimizer(), 3, 20), 20)
    assert rates(CosineScheduler(optimizer(), 3, 20, last_epoch=6), 13) == whole[7:]


@pytest.mark.parametrize("name", DECAYING)
def test_a_longer_total_takes_effect_on_resume(name):
    short = create_scheduler(optimizer(), 10, name, 2, 0)
    rates(short, 10)
    longer = create_scheduler(optimizer(), 30, name, 2, 0)
    longer.load_state_dict(short.state_dict())
    assert rates(longer, 20) == rates(create_scheduler(optimizer(), 30, name, 2, 0), 30)[10:]
