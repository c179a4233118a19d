from unittest import mock

import pytest
import torch

from support.processes import on_ranks
from utils.metrics import WeightedAvgStats, get_timepc


def test_averages_are_weighted():
    stats = WeightedAvgStats()
    stats.update({"loss": (1.0, 1), "accuracy": (torch.tensor(0.5), torch.tensor(2))})
    stats.update({"loss": (torch.tensor(3.0, requires_grad=True), 3)})
    assert stats.stats == stats.average_stats == {"loss": 2.5, "accuracy": 0.5}
    assert stats.tuple_stats == {"loss": (2.5, 4), "accuracy": (0.5, 2)}
    stats.reset()
    assert stats.stats == {}


@pytest.mark.parametrize("nothing", [float("nan"), torch.tensor(torch.nan)])
def test_zero_weight(nothing):
    stats = WeightedAvgStats()
    stats.update({"loss": (nothing, 0)})
    assert stats.stats == stats.average_stats == {}
    stats.update({"loss": (2.0, 1)})
    assert stats.stats == {"loss": 2}


def test_sums_stay_exact_in_half_precision_and_for_integers():
    stats = WeightedAvgStats()
    stats.update({"half": (torch.tensor(3.0).half(), 10**6), "int": (torch.tensor(2**24 + 1), 1)})
    assert stats.stats == {"half": 3, "int": 2**24 + 1}


def test_nothing_is_read_until_asked():
    stats, unreadable = WeightedAvgStats(), torch.ones((), device="meta")
    stats.update({"a": (unreadable, 2), "b": (unreadable, unreadable)})
    stats.update({"a": (unreadable, 2)})
    with pytest.raises(RuntimeError, match="meta"):
        _ = stats.stats


def _average(world):
    stats = WeightedAvgStats()
    stats.update([{"a": (1, 1), "b": (5, 2)}, {}, {"c": (7, 0), "a": (3, 3)}][world.rank])
    return stats.average_stats, stats.state_dict()


def test_ranks_may_hold_different_keys_or_none():
    results = on_ranks(3, _average)
    assert [average for average, _ in results] == [{"a": 2.5, "b": 5}] * 3
    alone = WeightedAvgStats()
    alone.load_state_dict(results[0][1])
    assert alone.stats == {"a": 2.5, "b": 5}


def test_the_clock_waits_for_the_gpu_only_if_asked():
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, synchronize=mock.DEFAULT
    ) as cuda:
        first = get_timepc()
        assert cuda["synchronize"].call_count == 0
        assert get_timepc(cuda_synchronize=True) > first
        assert cuda["synchronize"].call_count == 1
