"""Find an unused column, or a part of the paths, that looks like a split or like a group."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from tasks.classification.data_checks.finding import Finding
from tasks.classification.reading.columns import is_binary
from tasks.classification.reading.labels import natural_key
from tasks.classification.reading.listings import Listing, Listings
from tasks.classification.settings import Settings
from utils.reading.leaks import are_many
from utils.reading.listing import split_in_any_name, split_in_name

Columns = dict[str, np.ndarray]

NAME_OF_A_SPLIT = re.compile("split|partition|hold|held|eval", re.IGNORECASE)
NAME_OF_AN_ID = re.compile(r"(?<![A-Za-z])[Ii][Dd]$|[a-z]I[Dd]$")
NO_GROUPS = {"group_column": "none"}
MOST_SPLITS = 6
FEWEST_GROUPS = 8
LARGEST_GROUP_OF_ONE_CLASS = 50  # larger ones are more likely finer classes
LIKE_AN_ID = re.compile(r"(?!\d+ ?x ?\d+$)\S*[A-Za-z]\S*\d\S*")  # but no size, such as 640x480


def unused_columns(listing: Listing) -> Columns:
    """The last part of a name counts the images, and so is left out."""
    return listing.unused_columns | listing.path_columns(with_last=False)


def check_splits(listings: Listings, columns: Columns, settings: Settings) -> Iterator[Finding]:
    train = listings["train"]
    if "val" in listings or settings.split_column:
        return
    for name, cells in columns.items():
        counts = Counter(cells)
        is_of_the_path = name not in train.unused_columns
        if not 2 <= len(counts) <= MOST_SPLITS or (is_of_the_path and "test" in listings):
            continue
        if len(set(zip(cells, train.split.labels, strict=True))) == len(counts):  # it is the class
            continue
        meanings = {value: split_in_name(value) for value in counts}
        if "train" in meanings.values() and {"val", "test"} & set(meanings.values()):
            is_safe = all(meanings.values())
            unknown = [value for value in counts if not meanings[value]]
            maps = [{value: split_in_any_name(value) or "train" for value in unknown}]
        elif is_binary(counts) and split_in_name(name):
            is_safe, maps = True, [{}]
        elif NAME_OF_A_SPLIT.search(name) or (not is_of_the_path and "train" in meanings.values()):
            is_safe, maps = False, guess_split_maps(counts, "val")
        else:
            continue
        values = ", ".join(f"{value!r} {count:,} times" for value, count in counts.most_common())
        message = f"{train.source}: {name!r} looks like a split ({values})."
        options = [{"split_column": name} | ({"split_map": each} if each else {}) for each in maps]
        yield Finding(message, options, {"split_column": "none"}, is_safe)


def guess_split_maps(counts: Counter[str], held_out: str) -> list[dict[str, str]]:
    """The largest part trains. Of two parts of about one size, either may."""
    (first, most), *rest = counts.most_common()
    others = sorted(value for value, _ in rest)
    if len(others) > 1:
        return [{first: "train", others[0]: "val", **dict.fromkeys(others[1:], "test")}]
    orders = [(first, others[0]), (others[0], first)][: 1 + (rest[0][1] > most / 2)]
    return [{train: "train", other: held_out} for train, other in orders]


def check_groups(listings: Listings, columns: Columns, settings: Settings) -> Iterator[Finding]:
    train = listings["train"]
    if settings.group_column or train.groups is not None:
        return
    found = [name for name, cells in columns.items() if _are_groups(train, name, cells)]
    found = [name for name in found if name in train.unused_columns] or found[:1]
    found.sort(key=lambda name: len(set(columns[name])))
    for name in found:
        if shared := _describe_shared(listings, name, columns[name]):
            message = f"{train.source}: {name!r} looks like a group, and {shared}."
            yield Finding(message, [{"group_column": name, "split_column": "none"}], NO_GROUPS)
            break
    if found and ("val" not in listings or settings.folds):
        # Keeping the largest groups whole is safe if the others lie within them.
        pairs = (set(zip(columns[found[0]], columns[name], strict=True)) for name in found)
        is_safe = all(len(each) == len({inner for _, inner in each}) for each in pairs)
        message = (
            f"{train.source}: {' and '.join(map(repr, found))} looks like a group, such as "
            f"{max(columns[found[0]])!r}, which validation must not share with training."
        )
        yield Finding(message, [{"group_column": name} for name in found], NO_GROUPS, is_safe)


def _describe_shared(listings: Listings, name: str, cells: np.ndarray) -> str | None:
    """In the data's own splits. File names often begin anew in each, and so say nothing."""
    if not name.startswith("name_") and _go_with_labels(cells, listings["train"].split.labels):
        in_training = set(cells) - {""}
        for split in sorted(listings.keys() - {"train"}):
            theirs = unused_columns(listings[split]).get(name, np.empty(0))
            if are_many(count := sum(cell in in_training for cell in theirs), len(theirs)):
                return f"{count:,} of the {len(theirs):,} {split} images share theirs with training"
    return None


def _are_groups(train: Listing, name: str, cells: np.ndarray) -> bool:
    """Values that recur, and that are ids, or go with one label, or stand side by side."""
    has_one = cells != ""
    cells, labels, values = cells[has_one], train.split.labels[has_one], set(cells) - {""}
    if not FEWEST_GROUPS <= len(values) <= 0.98 * len(cells):
        return False
    pairs, sizes = Counter(zip(cells, labels.tolist(), strict=True)), np.bincount(labels)
    # The label tells the value, as a species does its genus.
    if sum(n for (_, label), n in pairs.items() if n > 0.6 * sizes[label]) > len(labels) / 2:
        return False
    if np.mean([bool(LIKE_AN_ID.fullmatch(value)) for value in values]) > 0.9:
        return True
    if any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", value) for value in values):
        return False
    are_small = len(cells) / len(values) <= LARGEST_GROUP_OF_ONE_CLASS
    if NAME_OF_AN_ID.search(name) or (are_small and _go_with_labels(cells, labels)):
        return True
    are_numbers = all(value.removesuffix(".0").isdecimal() for value in values)
    return (are_small or are_numbers) and _stand_side_by_side(train, has_one, cells)


def _go_with_labels(cells: np.ndarray, labels: np.ndarray) -> bool:
    """Two images of one value mostly have one label."""
    cells, labels = cells[cells != ""], labels[cells != ""]
    by_chance = _count_equal_pairs(labels) / math.comb(len(labels), 2)
    in_groups = _count_equal_pairs(zip(cells, labels, strict=True)) / _count_equal_pairs(cells)
    return in_groups - by_chance >= (1 - by_chance) * 0.75


def _count_equal_pairs(values: Iterable[object]) -> int:
    return sum(math.comb(count, 2) for count in Counter(values).values())


def _stand_side_by_side(train: Listing, has_one: np.ndarray, cells: np.ndarray) -> bool:
    """In the order of the rows, or in that of the files' names."""
    names = [name.rpartition("/")[2] for name in train.split.select(has_one).names()]
    orders = [sorted(range(len(names)), key=lambda place: natural_key(names[place]))]
    if train.lines is not None:
        orders.append(np.argsort(train.lines[has_one]).tolist())
    repeats = len(cells) - len(set(cells))
    return any(np.sum(cells[order[1:]] == cells[order[:-1]]) >= 0.8 * repeats for order in orders)
