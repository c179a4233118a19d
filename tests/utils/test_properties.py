"""What must hold for all sizes: of the batch arithmetic, the sampler and the schedules."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.process.batch_sizes import plan_batches
from tasks.language_model.shuffling import Shuffled
from utils.data import SampleStream, draw_batches, split_evaluation
from utils.errors import UsageError
from utils.schedulers import create_scheduler

sizes, ranks = st.integers(1, 64), st.integers(1, 9)


@given(sizes, sizes, ranks, st.booleans(), st.booleans())
def test_a_plan_covers_the_batch_or_every_size_that_it_suggests_does(
    batch, micro, ranks, fixed, even
):
    options = {"even": even, "given": ["batch_size", *["micro_batch_size"] * fixed]}
    try:
        plans = [plan_batches(batch, micro, ranks, **options)]
        assert plans[0].batch_size == batch
        assert plans[0].micro_batch_size == micro if fixed else plans[0].micro_batch_size <= micro
    except UsageError as error:
        sizes = {"batch_size": batch, "micro_batch_size": micro}
        plans = [
            plan_batches(**sizes | {name: int(size)}, world_size=ranks, even=even)
            for name, listed in re.findall(r"--(\w+) (\d+(?: or \d+)?)", str(error))
            for size in listed.split(" or ")
        ]
        assert plans
    for plan in plans:
        dealt = [plan.passes(rank) for rank in range(ranks)]
        assert sorted(i for own in dealt for each in own for i in each) == [*range(plan.batch_size)]
        assert min(map(len, dealt)) >= max(1, plan.accumulation_steps - (not even))


@given(sizes, st.integers(1, 5), ranks, st.integers(0, 4), st.integers(0, 500), st.integers(0))
def test_any_ranks_from_any_position_read_one_stream(length, micro, ranks, more, start, seed):
    def stream():
        return SampleStream(lambda generator: torch.randperm(length, generator=generator), seed)

    plan = plan_batches(micro * (ranks + more), micro, ranks)
    draws = []
    for rank in range(ranks):
        sampler = draw_batches(stream(), plan, rank, start)
        draws += itertools.islice(sampler, 3 * len(plan.passes(rank)))
    seen = [index for draw in sorted(draws) for index in draw.indices]
    assert seen == stream().take(start, 3 * plan.batch_size)
    assert sorted(stream().take(start // length * length, length)) == [*range(length)]


@given(st.integers(0, 200), sizes, ranks)
def test_evaluation_sees_each_sample_once(length, batch, ranks):
    draws = [draw for rank in range(ranks) for draw in split_evaluation(length, batch, rank, ranks)]
    assert sorted(index for draw in draws for index in draw.indices) == [*range(length)]


@given(
    st.sampled_from(["cosine", "linear", "quarter_cosine", "wsd", "constant"]),
    st.integers(0, 40),
    st.integers(1, 40),
    st.floats(0, 1),
    st.floats(0.01, 1),
)
def test_a_schedule_rises_to_the_peak_and_falls_to_the_floor(name, warmup, decay, floor, share):
    optimizer, total = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0), warmup + decay
    scheduler, rates = create_scheduler(optimizer, total, name, warmup, floor, share), []
    for _ in range(total + 3):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert min(rates[:total]) > 0 and max(rates) == pytest.approx(1)
    assert all(a < b for a, b in itertools.pairwise(rates[:warmup]))
    assert all(a >= b - 1e-12 for a, b in itertools.pairwise(rates[warmup:]))
    assert rates[total:] == pytest.approx([1 if name == "constant" else floor] * 3)


@given(st.integers(1, 300), st.integers(0, 2**32))
def test_a_lazy_shuffle_is_a_permutation(length, seed):
    items = range(5, 5 + 3 * length, 3)
    assert sorted(Shuffled(items, torch.Generator().manual_seed(seed))) == [*items]


@pytest.mark.parametrize("length", [10**4, 10**12])
def test_a_lazy_shuffle_has_no_pattern(length):
    order = torch.tensor(Shuffled(range(length), torch.Generator().manual_seed(0))[:3001]).double()
    for values in (order[1:], order.diff() % length):
        assert (values.histc(10, 0, length) - 300).abs().max() < 60
