"""Pick validation images out of the training images: a share of each class, or one of k folds."""

import os
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from tasks.classification.images import Split
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.reading.leaks import draw_for_each, identify
from utils.reading.listing import normal_name
from utils.seeding import derive_seed


def choose_held_out(train: Split, settings: Settings) -> np.ndarray:
    """A mask."""
    split, seed = replace(train, labels=train.strata()), settings.split_seed
    if settings.reading_rules > 1:
        split = replace(split, groups=_identities(train))
    if settings.folds:
        return pick_fold(split, settings.folds, settings.fold, seed)
    choose = hold_out if settings.reading_rules > 1 else _hold_out_by_first_rules
    held = choose(split, settings.val_fraction or 0.1, seed)
    if not held.any():
        things = "different images" if train.groups is None else "groups"
        raise UsageError(f"no class has two {things}, so none can be held out for validation.")
    return held


def _identities(split: Split) -> np.ndarray:
    """Each image's group, or else its path. Identical files go by the first one's."""
    assert split.ids is not None
    own = split.ids  # in shards and in memory, images have no path
    if split.images.ndim == 1:
        _, first, which = np.unique(split.ids, return_index=True, return_inverse=True)
        own = identify(normal_name(os.path.splitext(name)[0]) for name in split.names())
        own = own[first[which]]
    return own if split.groups is None else np.where(split.groups, split.groups, own)


def hold_out(split: Split, fraction: float, seed: int) -> np.ndarray:
    """Each group draws for itself, so new images never bring an old one into validation.

    Where it can, each class gets one group on either side.
    """
    groups, group_of = np.unique(_groups(split).astype(np.uint64), return_inverse=True)
    draws = draw_for_each(groups, seed)
    is_held = draws < fraction
    by_draw = np.lexsort((draws[group_of], split.labels))
    by_class = np.split(group_of[by_draw], np.flatnonzero(np.diff(split.labels[by_draw])) + 1)
    for members in by_class:
        is_held[members[0]] |= members[0] != members[-1]
    for members in by_class:
        is_held[members[-1]] &= not is_held[members].all()
    return is_held[group_of]


def pick_fold(split: Split, folds: int, fold: int, seed: int) -> np.ndarray:
    """A mask. The folds cover the split once, with each class spread evenly and no group cut."""
    groups = _count_by_group(split)
    if len(groups) < folds:
        raise UsageError(f"task.folds is {folds}, but there are only {len(groups)} to deal out.")
    names = sorted(groups)
    order = [names[place] for place in _generator(seed).permutation(len(names))]
    dealt, totals = np.zeros((folds, split.labels.max() + 1), int), np.zeros(folds, int)
    chosen = []
    for group in sorted(order, key=lambda group: -groups[group].total()):  # large ones first
        classes, counts = list(groups[group]), list(groups[group].values())
        emptiest = np.lexsort((totals, dealt[:, classes] @ counts))[0]
        dealt[emptiest, classes] += counts
        totals[emptiest] += sum(counts)
        chosen += [group] * int(emptiest == fold)
    return np.isin(_groups(split), np.array(chosen, _groups(split).dtype))


def _hold_out_by_first_rules(split: Split, fraction: float, seed: int) -> np.ndarray:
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
