"""Warn of an unused column that looks like a split, like a group, or like the label's siblings."""

import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Callable

import numpy as np

from tasks.classification.reading.columns import TRUTH, is_binary
from tasks.classification.reading.labels import natural_key
from tasks.classification.reading.listings import Listing
from tasks.classification.settings import Settings
from utils.reading.listing import SPLIT_NAMES, split_in_name

log = logging.getLogger(__name__)

MOST_SPLITS = 6
FEWEST_GROUPS = 8
LARGEST_GROUP_OF_ONE_CLASS = 50  # larger ones are more likely finer classes
LIKE_AN_ID = re.compile(r"(?!\d+ ?x ?\d+$)\S*[A-Za-z]\S*\d\S*")  # but no size, such as 640x480


def doubt_columns(
    train: Listing, settings: Settings, hold_out: Callable[[], np.ndarray] | None
) -> None:
    """`hold_out` gives the images that validation takes, unless the data has its own split."""
    columns = train.unused_columns
    flags = [
        name for name, cells in columns.items() if is_binary(list(cells)) and len(set(cells)) == 2
    ]
    if siblings := _find_siblings(train, flags):
        log.warning(
            "%s: the label %r is one of several columns of 0 and 1, with %s. To learn them all, "
            "replace --task.label_column by --task.label_columns %s.",
            *(train.source, train.label_column, ", ".join(siblings[:8])),
            shlex.quote(",".join([train.label_column or "", *siblings])),
        )
    for name, cells in columns.items():
        if hold_out is None or name in siblings:
            continue
        if not settings.split_column:
            _doubt_split(train, name, cells, is_only_flag=flags == [name])
        if not settings.group_column and train.groups is None and _are_groups(train, name, cells):
            _doubt_group(train, name, cells, hold_out())


def doubt_settings(listings: dict[str, Listing], settings: Settings) -> None:
    if settings.named_columns and all(listing.lines is None for listing in listings.values()):
        log.warning(
            "Ignoring %s, as no table was read in %s. Name the table in --task.data.",
            *(" and ".join(settings.named_columns), listings["train"].source),
        )


def _find_siblings(train: Listing, flags: list[str]) -> list[str]:
    """The flags that are set exactly where the label, itself a flag, is not."""
    if not is_binary(train.labels) or len(train.labels) != 2:
        return []
    others = [name for name in flags if not split_in_name(name)]
    total = np.array([TRUTH[label.lower()] for label in train.labels], int)[train.split.labels]
    for name in others:
        total += [TRUTH[cell.lower()] for cell in train.unused_columns[name]]
    return others if len(others) > 1 and (total == 1).all() else []


def _doubt_split(train: Listing, name: str, cells: np.ndarray, is_only_flag: bool) -> None:
    counts = Counter(cells)
    if not 2 <= len(counts) <= MOST_SPLITS:
        return
    meanings = {value: split_in_name(value) for value in counts}
    if "train" in meanings.values() and {"val", "test"} & set(meanings.values()):
        unusual = {
            v: split or "train" for v, split in meanings.items() if v.lower() not in SPLIT_NAMES
        }
    elif len(counts) == 2 and is_binary(list(counts)) and split_in_name(name):
        unusual = {}
    elif is_only_flag and _is_a_sample_of_each_class(train, cells == counts.most_common()[1][0]):
        unusual = dict(zip(dict(counts.most_common()), ["train", "val"], strict=True))
    else:
        return
    values = ", ".join(f"{value!r} {count:,} times" for value, count in counts.most_common())
    split_map = f" --task.split_map {shlex.quote(json.dumps(unusual))}" if unusual else ""
    log.warning(
        "%s: the unused column %r looks like a split (%s), and training takes all its rows. To "
        "follow it, add --task.split_column %s%s. If it is none, add --task.split_column none.",
        *(train.source, name, values, shlex.quote(name), split_map),
    )


def _is_a_sample_of_each_class(train: Listing, is_marked: np.ndarray) -> bool:
    labels = train.split.labels
    in_both = set(labels[is_marked]) & set(labels[~is_marked])
    return 0.05 <= is_marked.mean() <= 0.4 and bool(np.isin(labels, list(in_both)).mean() > 0.8)


def _are_groups(train: Listing, name: str, cells: np.ndarray) -> bool:
    """Values that recur, and that are ids, or go with one label, or stand side by side."""
    has_one = cells != ""
    values, groups = np.unique(cells[has_one], return_inverse=True)
    labels = train.split.labels[has_one]
    if not FEWEST_GROUPS <= len(values) <= 0.98 * len(groups):
        return False
    pairs = Counter(zip(groups.tolist(), labels.tolist(), strict=True))
    if len(pairs) == len(set(labels)):  # the label tells the value, as a species does its genus
        return False
    if np.mean([bool(LIKE_AN_ID.fullmatch(value)) for value in values]) > 0.9:
        return True
    if any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", value) for value in values):
        return False
    if re.search(r"(?<![A-Za-z])[Ii][Dd]$|[a-z]I[Dd]$", name):
        return True

    by_chance = _equal_pairs(np.bincount(labels)) / _equal_pairs([len(labels)])
    in_groups = _equal_pairs(list(pairs.values())) / _equal_pairs(np.bincount(groups))
    are_small = len(groups) / len(values) <= LARGEST_GROUP_OF_ONE_CLASS
    if are_small and in_groups - by_chance >= (1 - by_chance) * 0.75:
        return True
    are_numbers = all(value.removesuffix(".0").isdecimal() for value in values)
    return (are_small or are_numbers) and _stand_side_by_side(train, has_one, groups)


def _equal_pairs(sizes: np.ndarray | list[int]) -> float:
    return float(np.sum(np.multiply(sizes, np.subtract(sizes, 1)))) / 2


def _stand_side_by_side(train: Listing, has_one: np.ndarray, groups: np.ndarray) -> bool:
    """In the order of the rows, or in that of the files' names."""
    names = [name.rpartition("/")[2] for name in train.split.select(has_one).names()]
    orders = [sorted(range(len(names)), key=lambda place: natural_key(names[place]))]
    if train.lines is not None:
        orders.append(np.argsort(train.lines[has_one]).tolist())
    repeats = len(groups) - len(set(groups))
    return any(np.sum(np.diff(groups[order]) == 0) >= 0.8 * repeats for order in orders)


def _doubt_group(train: Listing, name: str, cells: np.ndarray, is_held: np.ndarray) -> None:
    in_training = set(cells[~is_held]) - {""}
    if shared := sum(cell in in_training for cell in cells[is_held]):
        log.warning(
            "%s: the unused column %r looks like a group, and %s of the %s validation images share "
            "theirs with training, which flatters the score. To keep each group on one side, add "
            "--task.group_column %s. If it is none, add --task.group_column none.",
            *(train.source, name, f"{shared:,}", f"{is_held.sum():,}", shlex.quote(name)),
        )
