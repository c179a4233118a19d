import random

import numpy as np
import torch
from torch import nn

from support.processes import on_ranks
from utils.seeding import derive_seed, preserve_rng, seed_cpu, set_random_seed


def draw():
    return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()


def test_every_seed_and_rank_has_streams_of_its_own():
    def stream(seed, rank):
        set_random_seed(seed, rank)
        return draw()

    pairs = [(seed, rank) for seed in (0, 1, 2, 2**40) for rank in range(16)]
    streams = [stream(*pair) for pair in pairs]
    assert streams == [stream(*pair) for pair in pairs]
    for generator in zip(*streams, strict=True):
        assert len(set(generator)) == len(pairs)


def test_keys_decide_all_three_generators():
    seed_cpu(1, "load", 8)
    first = draw()
    seed_cpu(1, "run", 8)
    assert all(a != b for a, b in zip(first, draw(), strict=True))
    seed_cpu(1, "load", 8)
    assert draw() == first


def test_derived_seeds_never_change():
    """Stored runs go on with the seeds that they began with."""
    assert derive_seed(0, "epoch", 0) == 7581579679113185017
    assert derive_seed(1, 23) != derive_seed(12, 3)


def test_preserve_rng():
    seed_cpu(0)
    with preserve_rng():
        inside = draw()
    assert draw() == inside


def _initial_weights(world):
    torch.rand(world.rank)
    set_random_seed(5)
    return nn.Linear(3, 3).weight.tolist()


def test_initial_weights_agree_on_all_ranks():
    first, second = on_ranks(2, _initial_weights)
    assert first == second
