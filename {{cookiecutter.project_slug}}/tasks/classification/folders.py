"""Read an image folder: `train/`, `val/` and `test/` with class folders in each, or those alone."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from tasks.classification.decoding import FOREIGN_EXTENSIONS, is_image, is_image_name, suffix
from tasks.classification.images import Split
from tasks.classification.reading.listings import Listing
from utils.errors import UsageError, unknown
from utils.reading.listing import SPLIT_NAMES, is_folder, list_entries, normal_name, walk_files

log = logging.getLogger(__name__)


def list_classes(folder: Path) -> Listing | None:
    images: dict[str, list[str]] = {}
    loose, foreign, notes = [], [], []
    above = frozenset([os.path.realpath(folder)])
    for entry in list_entries(folder):
        if not is_folder(entry):
            loose += [entry.path] if is_image(entry.path) else []
            continue
        found = []
        for name in walk_files(entry.path, above):
            if is_image(path := f"{entry.path}/{name}"):
                found.append(f"{entry.name}/{name}")
            elif suffix(name) in FOREIGN_EXTENSIONS:
                foreign.append(path)
            else:
                notes.append(path)
        if found:
            images.setdefault(normal_name(entry.name), []).extend(found)
        else:
            log.info("Ignoring %s, which has no images.", entry.path)
    for skipped, what in [
        (loose if images else [], "image(s) in no class folder"),
        (foreign, "image(s) that must be converted to JPEG or PNG first"),
        (notes, "file(s) that are no images"),
    ]:
        if skipped:
            log.info("Ignoring %d %s, such as %s", len(skipped), what, skipped[0])
    if not images:
        return None
    classes = sorted(images)
    files = Split.of_files([path for name in classes for path in images[name]], folder)
    labels = np.repeat(range(len(classes)), [len(images[name]) for name in classes])
    passed_over = loose + [path for path in foreign if not _has_readable_twin(path)]
    return Listing(folder, replace(files, labels=labels), classes, passed_over=passed_over)


def folders_of_splits(root: Path) -> dict[str, Path]:
    named = [folder for folder in subfolders(root) if folder.name.lower() in SPLIT_NAMES]
    return {SPLIT_NAMES[folder.name.lower()]: folder for folder in named}


def find_splits(root: Path, needs_train: bool) -> dict[str, Path]:
    """For data in class folders. If those lie in `root` itself, it is the training split."""
    children, folders = subfolders(root), folders_of_splits(root)
    named = [child for child in children if child.name.lower() in SPLIT_NAMES]
    # A class may be called train or valid too, but holds images where a split holds folders.
    if not named or (named != children and not any(map(subfolders, named))):
        return {"train": root}
    for child in named:
        if child != (other := folders[SPLIT_NAMES[child.name.lower()]]):
            raise UsageError(f"{root} has both {child.name} and {other.name}.")
    if needs_train and "train" not in folders:
        raise unknown(f"split in {root}: no folder is called", "train", [c.name for c in children])
    return folders


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in list_entries(folder) if is_folder(entry)]


def has_class_folders(folder: Path) -> bool:
    with_images = (each for each in subfolders(folder) if any(map(is_image_name, walk_files(each))))
    return all(next(with_images, None) for _ in range(2))


def _has_readable_twin(path: str) -> bool:
    """A camera saves a JPEG beside each raw file."""
    stem = os.path.splitext(path)[0]
    return any(os.path.exists(stem + end) for end in (".jpg", ".JPG", ".jpeg", ".png"))
