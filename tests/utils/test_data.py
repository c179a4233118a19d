import itertools

import pytest
import torch

from engine.process.batch_sizes import plan_batches
from utils.data import Draw, SampleStream, draw_batches, split_evaluation
from utils.errors import UsageError


def stream(length=10, seed=0):
    return SampleStream(lambda generator: torch.randperm(length, generator=generator), seed)


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((64, 8, 2), {}, (64, 8, 4)),
        ((64, 8, 3), {}, (64, 8, 3)),
        ((64, 8, 2), {"accumulation_steps": 3, "given": []}, (48, 8, 3)),
        ((64, 8, 2), {"accumulation_steps": 2, "given": ["batch_size"]}, (64, 16, 2)),
        ((64, 8, 2), {"accumulation_steps": 4}, (64, 8, 4)),
        ((32, 32, 2), {"given": []}, (32, 16, 1)),
        ((32, 32, 3), {"given": []}, (32, 8, 2)),
        ((48, 32, 1), {"given": ["batch_size"]}, (48, 24, 2)),
        ((48, 16, 2), {"given": [], "even": True}, (48, 12, 2)),
        ((32, 32, 1), {"given": [], "devices_per_process": 4}, (32, 8, 1)),
    ],
)
def test_batch_arithmetic(sizes, options, expected):
    plan = plan_batches(*sizes, **options)
    assert (plan.batch_size, plan.micro_batch_size, plan.accumulation_steps) == expected


@pytest.mark.parametrize(
    ("sizes", "options", "advice"),
    [
        ((100, 32, 1), {}, "--micro_batch_size 20 or 25, or --batch_size 96 or 128"),
        ((12, 6, 3), {}, "--micro_batch_size 3 or 4, or --batch_size 18"),
        ((2, 1, 3), {"given": []}, "Use --batch_size 3"),
        ((12, 4, 2), {"even": True}, "SyncBatchNorm.* 3 or 6, or --batch_size 8 or 16"),
        ((50, 8, 2), {"accumulation_steps": 4, "given": ["batch_size"]}, "48 or 56"),
        ((64, 8, 2), {"accumulation_steps": 2}, "--batch_size 32"),
    ],
)
def test_sizes_that_do_not_fit_name_the_nearest_that_do(sizes, options, advice):
    with pytest.raises(UsageError, match=advice):
        plan_batches(*sizes, **options)


def test_the_stream_is_one_permutation_after_another():
    whole = stream().take(0, 40)
    epochs = [tuple(whole[start : start + 10]) for start in range(0, 40, 10)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and len(set(epochs)) == 4
    assert stream().take(17, 15) == whole[17:32] != stream(seed=1).take(17, 15)


def test_a_late_position_replays_nothing():
    drawn = []
    late = SampleStream(lambda generator: drawn.append(1) or range(10), 0)
    assert late.take(10**12 + 3, 2) == [3, 4] and len(drawn) == 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
def test_ranks_share_each_step_whole(ranks):
    plan, draws = plan_batches(12, 2, ranks), []
    for rank in range(ranks):
        sampler = draw_batches(stream(), plan, rank, start=7)
        draws += itertools.islice(sampler, 3 * len(plan.passes(rank)))
    assert sorted(draws) == [Draw(start, stream().take(start, 2)) for start in range(7, 43, 2)]


def test_data_parallel_takes_a_micro_batch_for_each_gpu():
    assert plan_batches(32, 8, devices_per_process=3).passes(0) == [range(24), range(24, 32)]


def test_epochs_become_steps():
    assert stream(245).steps_until(3, 0, 32) == 23
    assert stream(100).steps_until(1.1, 0, 10) == 11
    assert stream(100).steps_until(2, 150, 25) == 2


@pytest.mark.parametrize(("length", "ranks"), [(1, 3), (10, 2), (11, 4), (12, 3)])
def test_evaluation_deals_the_batches_of_one_process(length, ranks):
    dealt = sorted(d for rank in range(ranks) for d in split_evaluation(length, 4, rank, ranks))
    assert dealt == split_evaluation(length, 4)
    assert [index for draw in dealt for index in draw.indices] == list(range(length))


def test_an_order_that_forgets_its_generator_is_keyed_all_the_same():
    def stream():
        return SampleStream(lambda _: torch.utils.data.WeightedRandomSampler([1, 2, 3], 50), 0)

    before = torch.get_rng_state()
    first = stream().take(0, 150)
    assert torch.equal(before, torch.get_rng_state()) and first[:50] != first[50:100]
    torch.manual_seed(1)
    assert stream().take(100, 50) == first[100:]
