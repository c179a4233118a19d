"""Pick validation images out of the training images: a share of each class, or one of k folds."""

import os
from collections import Counter, defaultdict

import numpy as np

from tasks.classification.images import Split
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.reading.leaks import draw_for_each, identify
from utils.reading.listing import normal_name
from utils.seeding import derive_seed


def choose_held_out(train: Split, settings: Settings) -> np.ndarray:
    """A mask."""
    labels, seed, fraction = train.strata(), settings.split_seed, settings.val_fraction or 0.1
    groups = _identities(train)
    if settings.folds:
        return pick_fold(labels, groups, settings.folds, settings.fold, seed)
    if settings.reading_rules > 1:
        held = hold_out(labels, groups, fraction, seed)
    else:
        held = _hold_out_by_first_rules(labels, train.groups, fraction, seed)
    if not held.any():
        things = "different images" if train.groups is None else "groups"
        raise UsageError(f"no class has two {things}, so none can be held out for validation.")
    return held


def _identities(split: Split) -> np.ndarray:
    """Each image's group, or else its path. Identical files go by the first one's."""
    if split.ids is None:  # as under the first rules
        return np.arange(len(split)) if split.groups is None else split.groups
    own = split.ids  # in shards and in memory, images have no path
    if split.images.ndim == 1:
        _, first, which = np.unique(split.ids, return_index=True, return_inverse=True)
        own = identify(normal_name(os.path.splitext(name)[0]) for name in split.names())
        own = own[first[which]]
    return own if split.groups is None else np.where(split.groups, split.groups, own)


def hold_out(labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Each group draws for itself, so new images never bring an old one into validation.

    Where it can, each class gets one group on either side.
    """
    names, group_of = np.unique(groups.astype(np.uint64), return_inverse=True)
    draws = draw_for_each(names, seed)
    is_held = draws < fraction
    by_draw = np.lexsort((draws[group_of], labels))
    by_class = np.split(group_of[by_draw], np.flatnonzero(np.diff(labels[by_draw])) + 1)
    for members in by_class:
        is_held[members[0]] |= members[0] != members[-1]
    for members in by_class:
        is_held[members[-1]] &= not is_held[members].all()
    return is_held[group_of]


def pick_fold(
    labels: np.ndarray, groups: np.ndarray, folds: int, fold: int, seed: int
) -> np.ndarray:
    """A mask. The folds cover the split once, with each class spread evenly and no group cut."""
    counts_of = _count_by_group(labels, groups)
    if len(counts_of) < folds:
        raise UsageError(f"task.folds is {folds}, but there are only {len(counts_of)} to deal out.")
    order = _generator(seed).permutation(np.unique(groups)).tolist()
    dealt, totals = np.zeros((folds, labels.max() + 1), int), np.zeros(folds, int)
    chosen = []
    for group in sorted(order, key=lambda group: -counts_of[group].total()):  # large ones first
        classes, counts = list(counts_of[group]), list(counts_of[group].values())
        emptiest = np.lexsort((totals, dealt[:, classes] @ counts))[0]
        dealt[emptiest, classes] += counts
        totals[emptiest] += sum(counts)
        chosen += [group] * int(emptiest == fold)
    return np.isin(groups, np.array(chosen, groups.dtype))


def _hold_out_by_first_rules(
    labels: np.ndarray, groups: np.ndarray | None, fraction: float, seed: int
) -> np.ndarray:
    """A mask over `fraction` of each class. Every class keeps images to train on."""
    generator, sizes = _generator(seed), np.bincount(labels)
    wanted = np.minimum(np.maximum(1, np.round(fraction * sizes)), sizes - 1).astype(int)
    if groups is None:
        by_class = np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])
        drawn = [generator.permutation(each)[:n] for each, n in zip(by_class, wanted, strict=True)]
        return np.isin(np.arange(len(labels)), np.concatenate(drawn))

    # In random order, each group that brings the counts nearer to those wanted, or adds a class.
    counts_of, held = _count_by_group(labels, groups), np.zeros_like(sizes)
    order = generator.permutation(np.unique(groups)).tolist()
    picked: set[int] = set()
    for last_resort in (False, True):
        for group in order:
            counts = counts_of[group].items()
            gain = sum(abs(wanted[c] - held[c]) - abs(wanted[c] - held[c] - n) for c, n in counts)
            helps = any(not held[c] for c, _ in counts) if last_resort else gain > 0
            if helps and group not in picked and all(held[c] + n < sizes[c] for c, n in counts):
                picked.add(group)
                held[list(counts_of[group])] += list(counts_of[group].values())
    return np.isin(groups, list(picked))


def _count_by_group(labels: np.ndarray, groups: np.ndarray) -> dict[int, Counter[int]]:
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        counts[group][label] += 1
    return counts


def _generator(seed: int) -> np.random.RandomState:
    """Unlike default_rng, RandomState promises the same numbers in every NumPy version."""
    return np.random.RandomState(derive_seed(seed, "split") >> 31)
