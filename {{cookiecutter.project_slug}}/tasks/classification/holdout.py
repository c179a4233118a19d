"""Pick validation images out of the training images: a share of each class, or one of k folds."""

from collections import Counter, defaultdict

import numpy as np

from tasks.classification.images import Split
from utils.errors import UsageError
from utils.seeding import derive_seed


def pick_fold(split: Split, folds: int, fold: int, seed: int) -> np.ndarray:
    """A mask. The folds cover the split once, with each class spread evenly and no group cut."""
    groups = _count_by_group(split)
    if len(groups) < folds:
        raise UsageError(f"task.folds is {folds}, but there are only {len(groups)} to deal out.")
    order = _generator(seed).permutation(sorted(groups)).tolist()
    dealt, totals = np.zeros((folds, split.labels.max() + 1), int), np.zeros(folds, int)
    chosen = []
    for group in sorted(order, key=lambda group: -groups[group].total()):  # large ones first
        classes, counts = list(groups[group]), list(groups[group].values())
        emptiest = np.lexsort((totals, dealt[:, classes] @ counts))[0]
        dealt[emptiest, classes] += counts
        totals[emptiest] += sum(counts)
        chosen += [group] * int(emptiest == fold)
    return np.isin(_groups(split), chosen)


def hold_out(split: Split, fraction: float, seed: int) -> np.ndarray:
    """A mask over `fraction` of each class. Every class keeps images to train on."""
    generator = _generator(seed)
    sizes = np.bincount(split.labels)
    wanted = np.minimum(np.maximum(1, np.round(fraction * sizes)), sizes - 1).astype(int)
    if split.groups is None:
        held = np.zeros(len(split), dtype=bool)
        by_class = np.split(np.argsort(split.labels, kind="stable"), sizes.cumsum()[:-1])
        for members, count in zip(by_class, wanted, strict=True):
            held[generator.permutation(members)[:count]] = True
    else:
        held = np.isin(split.groups, _pick_groups(split, sizes, wanted, generator))
    if not held.any():
        things = "images" if split.groups is None else "groups"
        raise UsageError(f"no class has two {things}, so none can be held out for validation.")
    return held


def _pick_groups(
    split: Split, sizes: np.ndarray, wanted: np.ndarray, generator: np.random.RandomState
) -> list[int]:
    """In random order, each that brings the counts nearer to those wanted, or adds a class."""
    groups = _count_by_group(split)
    order, held = generator.permutation(sorted(groups)).tolist(), np.zeros_like(sizes)
    picked: set[int] = set()
    for last_resort in (False, True):
        for group in order:
            counts = groups[group].items()
            gain = sum(abs(wanted[c] - held[c]) - abs(wanted[c] - held[c] - n) for c, n in counts)
            helps = any(not held[c] for c, _ in counts) if last_resort else gain > 0
            if helps and group not in picked and all(held[c] + n < sizes[c] for c, n in counts):
                picked.add(group)
                held[list(groups[group])] += list(groups[group].values())
    return sorted(picked)


def _groups(split: Split) -> np.ndarray:
    return np.arange(len(split)) if split.groups is None else split.groups


def _count_by_group(split: Split) -> dict[int, Counter[int]]:
    groups: dict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(_groups(split).tolist(), split.labels.tolist(), strict=True):
        groups[group][label] += 1
    return groups


def _generator(seed: int) -> np.random.RandomState:
    """Unlike default_rng, RandomState promises the same numbers in every NumPy version."""
    return np.random.RandomState(derive_seed(seed, "split") >> 31)
