"""The parts of a path as columns, for a label, a split or a group that only the paths tell."""

import itertools
import re
from dataclasses import replace

import numpy as np

from tasks.classification.reading.listings import Listing
from tasks.classification.settings import PART_OF_A_PATH, Settings
from utils.errors import UsageError, unknown
from utils.reading.listing import normal_name, split_in_name

WORD = re.compile(r"[^\W_]+")


def path_columns(listing: Listing, with_last: bool = True) -> dict[str, np.ndarray]:
    """folder_1, folder_2 and so on, and then name_1 and so on. Shards have none."""
    folders, names = [], []
    for path in listing.split.names() if listing.split.images.ndim == 1 else []:
        *parents, file = normal_name(path).split("/")
        folders.append(parents)
        names.append(WORD.findall(file.rpartition(".")[0])[: None if with_last else -1])
    return {
        f"{kind}_{number}": np.array(cells, object)
        for kind, parts in [("folder", folders), ("name", names)]
        for number, cells in enumerate(itertools.zip_longest(*parts, fillvalue=""), 1)
    }


def use_path_columns(listings: dict[str, Listing], settings: Settings) -> dict[str, Listing]:
    """Give the parts that the settings name their roles."""
    named = {role: getattr(settings, f"{role}_column") for role in ("label", "group", "split")}
    named = {role: name for role, name in named.items() if PART_OF_A_PATH.fullmatch(name or "")}
    if not named:
        return listings
    result: dict[str, Listing] = {}
    for split, listing in listings.items():
        columns = path_columns(listing) | listing.unused_columns
        for name in named.values():
            if name not in columns and split == "train":
                raise unknown(f"part of the paths in {listing.source}:", name, columns)
        cells = {role: columns[name] for role, name in named.items() if name in columns}
        if "label" in cells:
            labels, places = np.unique(cells["label"], return_inverse=True)
            if not labels[0]:
                file = listing.split.describe(int(places.argmin()))
                raise UsageError(f"{file} has no {named['label']}, and so no label.")
            relabelled = replace(listing.split, labels=places)
            listing = replace(listing, split=relabelled, labels=labels.tolist())
        if "group" in cells:
            listing = replace(listing, groups=cells["group"])
        if "split" in cells and split == "train":
            meanings = {cell: split_in_name(cell) or "train" for cell in set(cells["split"])}
            meanings |= settings.split_map
            splits = np.array([meanings[cell] for cell in cells["split"]])
            result |= {str(name): listing.select(splits == name) for name in np.unique(splits)}
        else:
            result[split] = listing
    return result
