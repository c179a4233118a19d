"""Find the data that the settings name, and see to it that there is a validation split."""

import logging
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from tasks.classification.cache import with_cache
from tasks.classification.folders import read_folder
from tasks.classification.images import Split
from tasks.classification.named import DATASETS, read_named
from tasks.classification.sample import write_sample
from tasks.classification.settings import Settings
from tasks.classification.tables import read_table
from utils.distributed import run_on_rank
from utils.errors import UsageError
from utils.seeding import derive_seed

log = logging.getLogger(__name__)


def load_splits(settings: Settings) -> tuple[list[str], dict[str, Split]]:
    """The class names, and `train`, `val` and perhaps `test`."""
    classes, splits = _read(settings)
    if side := settings.cache_side:
        home, source = Path(settings.data_dir).expanduser(), str(settings.data)
        splits = {
            name: with_cache(split, name, side, home, source) for name, split in splits.items()
        }
    if "val" in splits:
        if settings.val_fraction:
            log.warning("Ignoring task.val_fraction, because the data has a validation split.")
    elif "test" in splits and settings.val_fraction is None:
        log.warning(
            "The test split stands in for validation, so the best checkpoint is chosen on test "
            "data. Report the last step's figures, or hold data out with --task.val_fraction 0.1."
        )
        splits["val"] = splits["test"]
    else:
        train = splits["train"]
        held = hold_out(train, settings.val_fraction or 0.1, settings.split_seed)
        splits["train"], splits["val"] = train.select(~held), train.select(held)
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    names = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    log.info("Data: %s; %d classes: %s", sizes, len(classes), names)
    return classes, splits


def _read(settings: Settings) -> tuple[list[str], dict[str, Split]]:
    data_dir = Path(settings.data_dir).expanduser()
    if settings.data in DATASETS:
        return read_named(settings.data, data_dir)
    path = Path(settings.data or write_sample(data_dir / "shapes"))
    # One rank looks, which spares a shared file system as many walks as there are ranks.
    return run_on_rank(
        0, lambda: read_folder(path) if path.is_dir() else read_table(path, settings)
    )


def hold_out(split: Split, fraction: float, seed: int) -> np.ndarray:
    """A mask over `fraction` of each class. Every class keeps images to train on."""
    # Unlike default_rng, RandomState promises the same numbers in every NumPy version.
    generator = np.random.RandomState(derive_seed(seed, "split") >> 31)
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
    groups: dict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(np.asarray(split.groups).tolist(), split.labels.tolist(), strict=True):
        groups[group][label] += 1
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
