"""Seeds that are made from keys, so that no generator's state has to be carried or saved."""

import contextlib
import hashlib
import random

import numpy as np
import torch


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed. Any two different tuples of keys give unrelated ones."""
    digest = hashlib.blake2b("\0".join(map(str, keys)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def set_random_seed(seed: int, rank: int = 0) -> None:
    """Seed Python, NumPy and torch on all devices. Give the global rank for a stream of its own.

    Before building a model leave `rank` at 0, so that all ranks draw the same weights.
    """
    seed_cpu(seed, "rank", rank)
    torch.manual_seed(derive_seed(seed, "rank", rank))


def seed_cpu(*keys: int | str) -> None:
    """Seed Python, NumPy and torch's CPU generator: cheap enough for every micro-batch."""
    seed = derive_seed(*keys)
    random.seed(seed)
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed)


def seed_device(device: torch.device, *keys: int | str) -> None:
    """Seed the CPU's generators and the device's."""
    seed_cpu(*keys)
    if device.type == "cuda":
        torch.cuda.init()
        # Counted from `device`, so every rank draws alike, and DataParallel's replicas do not.
        generators, first = torch.cuda.default_generators, device.index or 0
        for index, generator in enumerate(generators):
            generator.manual_seed(derive_seed(*keys, (index - first) % len(generators)))
    elif device.type == "mps":
        torch.mps.manual_seed(derive_seed(*keys))


def preserve_rng() -> contextlib.ExitStack[None]:
    """For a `with` block, which then leaves Python's, NumPy's and torch's generators unchanged."""
    rewind: contextlib.ExitStack[None] = contextlib.ExitStack()
    rewind.callback(random.setstate, random.getstate())
    rewind.callback(np.random.set_state, np.random.get_state())
    rewind.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()
        rewind.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(gpu), gpu)
    return rewind
