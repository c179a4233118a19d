"""Read an image folder: `train/`, `val/` and `test/` with class folders in each, or those alone."""

import logging
import os
from pathlib import Path

import numpy as np

from tasks.classification.decoding import FOREIGN_EXTENSIONS, is_image, is_image_name, suffix
from tasks.classification.images import Split
from tasks.classification.reading.listings import Listing
from utils.errors import UsageError, unknown
from utils.reading.listing import SPLIT_NAMES, is_folder, list_entries, normal_name, walk_files

log = logging.getLogger(__name__)


def list_classes(folder: Path) -> Listing | None:
    files, passed_over = _files_by_class(folder)
    if not files:
        return None
    classes = sorted(files)
    paths = np.array([os.fsencode(path) for name in classes for path in files[name]])
    labels = np.repeat(range(len(classes)), [len(files[name]) for name in classes])
    return Listing(folder, Split(paths, labels, folder), classes, passed_over=passed_over)


def list_training_folder(folder: Path, known: list[str] | None) -> Listing | None:
    listing = list_classes(folder)
    count = len(listing.labels) if listing else 0
    if not known and count < 2:
        raise UsageError(
            f"{folder} needs a folder of images for each of at least two classes, as in "
            f"cat/1.jpg and dog/1.jpg, but has {count}. If the labels are in a table, give that "
            "file as --task.data."
        )
    return listing


def find_splits(root: Path, needs_train: bool) -> dict[str, Path]:
    children = subfolders(root)
    named = [child for child in children if child.name.lower() in SPLIT_NAMES]
    others = [child.name for child in children if child not in named]
    # A class may be called train or valid too, but holds images where a split holds folders.
    if others and not any(map(subfolders, named)):
        return {"train": root}
    folders: dict[str, Path] = {}
    for child in named:
        if (split := SPLIT_NAMES[child.name.lower()]) in folders:
            raise UsageError(f"{root} has both {folders[split].name} and {child.name}.")
        folders[split] = child
    if needs_train and named and "train" not in folders:
        raise unknown(f"split in {root}: no folder is called", "train", [c.name for c in children])
    if with_images := [name for name in others if has_images(root / name)]:
        names = ", ".join(with_images)
        log.info("Ignoring in %s what is not train, val or test: %s", root, names)
    return folders or {"train": root}


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in list_entries(folder) if is_folder(entry)]


def has_images(folder: Path) -> bool:
    return any(is_image_name(name) for name in walk_files(folder))


def _files_by_class(folder: Path) -> tuple[dict[str, list[str]], list[str]]:
    """Also gives the images that are passed over."""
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
    # A camera saves a JPEG beside each raw file.
    foreign = [path for path in foreign if not _has_readable_twin(os.path.splitext(path)[0])]
    return images, loose + foreign


def _has_readable_twin(stem: str) -> bool:
    return any(os.path.exists(stem + end) for end in (".jpg", ".JPG", ".jpeg", ".png"))
