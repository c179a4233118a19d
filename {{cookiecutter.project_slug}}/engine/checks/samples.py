"""Tell data apart by a few of its samples, for a task without a `fingerprint` of its own.

It imports torch only to load them, as compare.py does without.
"""

import contextlib
import json
import math
import os
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

SAMPLES, NUMBERS_OF_A_PART, MOST_PARTS = 64, 4, 4
ROUNDING = 0.01  # another decoder, or another kind of CPU
MOST_THAT_MAY_DIFFER = 1 / 16  # a rare augmentation may have a generator of its own

Samples = dict[str, list[str]]
"""By split: for each sample, a few numbers of each of its parts, as one line of JSON."""


def look_at_samples(task: Any, datasets: Mapping[str, Any]) -> Samples:
    """Streams, curricula and samples that do not repeat under one seed are left out."""
    from tasks.base import Task, find_curricula, is_stream
    from utils.seeding import preserve_rng

    found = {}
    for split, dataset in datasets.items() if type(task).fingerprint is Task.fingerprint else []:
        if not (is_stream(dataset) or find_curricula(dataset)):
            with preserve_rng(), contextlib.suppress(Exception):  # the loader names a bad sample
                if (first := list(_look(dataset))) == list(_look(dataset)):
                    found[split] = first
    return found


def _look(dataset: Any) -> Iterator[str]:
    import torch
    from torch.utils._pytree import tree_leaves

    from utils.seeding import seed_cpu

    for index in sorted({place * len(dataset) // SAMPLES for place in range(SAMPLES)}):
        seed_cpu("samples", index)
        parts = []
        for leaf in tree_leaves(dataset[index])[:MOST_PARTS]:
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                is_text = isinstance(leaf, str) and not os.path.exists(leaf)  # a file may move
                values = torch.as_tensor(zlib.crc32(leaf.encode()) if is_text else leaf)
                chunks = values.flatten().double().nan_to_num().chunk(NUMBERS_OF_A_PART)
                parts.append([float(f"{chunk.sum():.4g}") for chunk in chunks])
        yield json.dumps(parts)


def has_drawn_since(seed: int) -> bool:
    """Whether anything has used the CPU's generators since `set_random_seed(seed)`."""
    import numpy as np
    import torch

    from utils.seeding import preserve_rng, set_random_seed

    with preserve_rng():
        next_draws = random.random(), np.random.rand(), torch.rand(()).item()
        set_random_seed(seed)
        return next_draws != (random.random(), np.random.rand(), torch.rand(()).item())


def find_other_samples(before: Samples, today: Samples) -> str | None:
    """The first split in which many differ."""
    for split in (split for split in before if split in today):
        pairs = zip(before[split], today[split], strict=False)
        differing = sum(not _agree(json.loads(old), json.loads(new)) for old, new in pairs)
        if differing > MOST_THAT_MAY_DIFFER * len(before[split]):
            return split
    return None


def _agree(first: list[list[float]], second: list[list[float]]) -> bool:
    return len(first) == len(second) and all(map(are_close, first, second))


def are_close(first: list[float], second: list[float], share: float = ROUNDING) -> bool:
    allowed = share * math.hypot(*first) + 1e-5
    return len(first) == len(second) and math.dist(first, second) <= allowed
