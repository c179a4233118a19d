"""Read an image folder: `train/`, `val/` and `test/` with class folders in each, or those alone."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tasks.classification.images import Split
from utils.errors import UsageError, unknown

log = logging.getLogger(__name__)

EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def read_folder(root: Path) -> tuple[list[str], dict[str, Split]]:
    """The class names, which come from the training images, and the splits that are there."""
    folders: dict[str, Path] = {}
    children = [Path(entry) for entry in _entries(root) if entry.is_dir()]
    for child in children:
        if split := SPLIT_NAMES.get(child.name.lower()):
            if split in folders:
                raise UsageError(f"{root} has both {folders[split].name} and {child.name}.")
            folders[split] = child
    if "train" not in folders:
        if "val" in folders:
            raise unknown(
                f"split in {root}: no folder is called", "train", [c.name for c in children]
            )
        folders = {"train": root}
    elif others := [child.name for child in children if child not in folders.values()]:
        log.warning("Ignoring in %s what is not train, val or test: %s", root, ", ".join(others))

    files = {split: _files_by_class(folder) for split, folder in folders.items()}
    classes = list(files["train"])
    if len(classes) < 2:
        raise UsageError(
            f"{folders['train']} needs a folder of images for each of at least two classes, as in "
            f"cat/1.jpg and dog/1.jpg, but has {len(classes)}."
        )
    for name, found in files["train"].items():
        if all(path.count("/") > 1 for path in found):
            log.warning(
                "%s counts as one class, though its images all lie in folders below it, as in %s. "
                "If those are the classes, point --task.data further down, or name it train.",
                *(name, found[0]),
            )
            break
    if "val" in files and not files["val"]:
        raise UsageError(f"{folders['val']} has no images in class folders.")
    if "test" in files and not files["test"]:
        log.warning("Ignoring %s, which has no images in class folders.", folders["test"])
    return classes, {
        split: _label(found, classes, folders[split]) for split, found in files.items() if found
    }


def _label(files: dict[str, list[str]], classes: list[str], folder: Path) -> Split:
    numbers = {name: number for number, name in enumerate(classes)}
    for name in files.keys() - numbers.keys():
        raise unknown(f"class in {folder}: no training images are of", name, classes)
    paths = [path.encode(errors="surrogateescape") for found in files.values() for path in found]
    labels = [numbers[name] for name, found in files.items() for _ in found]
    return Split(np.array(paths), np.array(labels), folder)


def _files_by_class(folder: Path) -> dict[str, list[str]]:
    files = {}
    entries = _entries(folder)
    for entry in entries:
        if not entry.is_dir():
            continue
        if found := list(_walk(Path(entry), entry.name, {folder.resolve()})):
            files[entry.name] = found
        else:
            log.warning("Ignoring %s, which has no images.", entry.path)
    loose = sum(entry.name.lower().endswith(EXTENSIONS) and entry.is_file() for entry in entries)
    if files and loose:
        log.warning("Ignoring %d image(s) in %s that are in no class folder.", loose, folder)
    return files


def _walk(folder: Path, relative: str, parents: set[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in parents:  # a link that leads back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(Path(entry), f"{relative}/{entry.name}", parents | {real})
        elif entry.name.lower().endswith(EXTENSIONS):
            yield f"{relative}/{entry.name}"


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted, so that the order never depends on the file system, and without hidden ones."""
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder}: {error.strerror}.") from error
    return sorted(shown, key=lambda entry: entry.name)
