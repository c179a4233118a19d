"""Seeds that are made from keys, so that no generator's state has to be carried or saved."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator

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


@contextlib.contextmanager
def preserve_rng() -> Iterator[None]:
    """Leave Python's, NumPy's and torch's generators as this block found them."""
    rewind = remember_rng()
    try:
        yield
    finally:
        rewind()


def remember_rng() -> Callable[[], None]:
    """A function that puts those generators back to where they are now."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    cpu_state = torch.get_rng_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    gpu_states = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def rewind() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        for gpu, state in gpu_states.items():
            torch.cuda.set_rng_state(state, gpu)

    return rewind
