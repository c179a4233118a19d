"""Find an unused column, or a part of the paths, that looks like a split or like a group."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tasks.classification.data_checks.doubt import Changes, Doubt
from tasks.classification.reading.columns import is_binary
from tasks.classification.reading.labels import natural_key
from tasks.classification.reading.layouts import Listings
from tasks.classification.reading.listings import Listing
from tasks.classification.reading.path_columns import path_columns
from tasks.classification.settings import Settings
from utils.reading.leaks import are_many
from utils.reading.listing import split_in_any_name, split_in_name

Columns = dict[str, np.ndarray]

NAME_OF_A_SPLIT = re.compile("split|partition|hold|held|eval", re.IGNORECASE)
MOST_SPLITS = 6
FEWEST_GROUPS = 8
LARGEST_GROUP_OF_ONE_CLASS = 50  # larger ones are more likely finer classes
LIKE_AN_ID = re.compile(r"(?!\d+ ?x ?\d+$)\S*[A-Za-z]\S*\d\S*")  # but no size, such as 640x480


def unused_columns(listing: Listing) -> Columns:
    """The last part of a name counts the images, and so is left out."""
    return listing.unused_columns | path_columns(listing, with_last=False)


def doubt_splits(listings: Listings, columns: Columns, settings: Settings) -> Iterator[Doubt]:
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
        elif is_binary(list(counts)) and split_in_name(name):
            is_safe, maps = True, [{}]
        elif NAME_OF_A_SPLIT.search(name) or (not is_of_the_path and "train" in meanings.values()):
            is_safe, maps = False, guess_split_maps(counts, "val")
        else:
            continue
        values = ", ".join(f"{value!r} {count:,} times" for value, count in counts.most_common())
        yield Doubt(
            f"{train.source}: {name!r} looks like a split ({values}).",
            [{"split_column": name} | ({"split_map": each} if each else {}) for each in maps],
            {"split_column": "none"},
            is_safe,
        )


def guess_split_maps(counts: Counter[str], held_out: str) -> list[dict[str, str]]:
    """The largest part trains. Of two parts of about one size, either may."""
    (first, most), *rest = counts.most_common()
    others = sorted(value for value, _ in rest)
    if len(others) > 1:
        return [{first: "train", others[0]: "val", **dict.fromkeys(others[1:], "test")}]
    orders = [(first, others[0]), (others[0], first)][: 1 + (rest[0][1] > most / 2)]
    return [{train: "train", other: held_out} for train, other in orders]


def doubt_groups(listings: Listings, columns: Columns, settings: Settings) -> Iterator[Doubt]:
    train = listings["train"]
    if settings.group_column or train.groups is not None:
        return
    found = [name for name, cells in columns.items() if _are_groups(train, name, cells)]
    if found := [name for name in found if name in train.unused_columns] or found[:1]:
        found.sort(key=lambda name: len(set(columns[name])))
        yield from _doubt_shared_groups(listings, columns, found)
        if "val" not in listings or settings.folds:
            # Keeping the largest groups whole is safe if the others lie within them.
            pairs = (set(zip(columns[found[0]], columns[name], strict=True)) for name in found)
            is_safe = all(len(each) == len({inner for _, inner in each}) for each in pairs)
            yield Doubt(
                f"{train.source}: {' and '.join(map(repr, found))} looks like a group, such as "
                f"{max(columns[found[0]])!r}, which validation must not share with training.",
                [{"group_column": name} for name in found],
                {"group_column": "none"},
                is_safe,
            )


def _doubt_shared_groups(listings: Listings, columns: Columns, found: list[str]) -> Iterator[Doubt]:
    """In the data's own splits. File names often begin anew in each, and so say nothing."""
    train = listings["train"]
    for name in (name for name in found if not name.startswith("name_")):
        for split in listings.keys() - {"train"}:
            cells = unused_columns(listings[split]).get(name, np.empty(0))
            in_training = set(columns[name])
            shared = sum(cell in in_training for cell in cells if cell)
            if are_many(shared, len(cells)) and _go_with_labels(columns[name], train.split.labels):
                anew: Changes = {"group_column": name, "split_column": "none"}
                yield Doubt(
                    f"{train.source}: {name!r} looks like a group, and {shared:,} of the "
                    f"{len(cells):,} {split} images share theirs with training.",
                    [anew],
                    {"group_column": "none"},
                )
                return


def _are_groups(train: Listing, name: str, cells: np.ndarray) -> bool:
    """Values that recur, and that are ids, or go with one label, or stand side by side."""
    has_one = cells != ""
    values = {value: number for number, value in enumerate(dict.fromkeys(cells[has_one]))}
    if not FEWEST_GROUPS <= len(values) <= 0.98 * has_one.sum():
        return False
    groups, labels = (
        np.array([values[cell] for cell in cells[has_one]]),
        train.split.labels[has_one],
    )
    pairs, sizes = Counter(zip(groups.tolist(), labels.tolist(), strict=True)), np.bincount(labels)
    # The label tells the value, as a species does its genus.
    if sum(n for (_, label), n in pairs.items() if n > 0.6 * sizes[label]) > len(labels) / 2:
        return False
    if np.mean([bool(LIKE_AN_ID.fullmatch(value)) for value in values]) > 0.9:
        return True
    if any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", value) for value in values):
        return False
    if re.search(r"(?<![A-Za-z])[Ii][Dd]$|[a-z]I[Dd]$", name):
        return True
    are_small = len(groups) / len(values) <= LARGEST_GROUP_OF_ONE_CLASS
    if are_small and _go_with_labels(cells, train.split.labels):
        return True
    are_numbers = all(value.removesuffix(".0").isdecimal() for value in values)
    return (are_small or are_numbers) and _stand_side_by_side(train, has_one, groups)


def _go_with_labels(cells: np.ndarray, labels: np.ndarray) -> bool:
    """Two images of one value mostly have one label."""
    cells, labels = cells[cells != ""], labels[cells != ""]
    by_chance = _equal_pairs(np.bincount(labels)) / _equal_pairs([len(labels)])
    with_one_label = _equal_pairs(list(Counter(zip(cells, labels, strict=True)).values()))
    in_groups = with_one_label / _equal_pairs(list(Counter(cells).values()))
    return in_groups - by_chance >= (1 - by_chance) * 0.75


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
