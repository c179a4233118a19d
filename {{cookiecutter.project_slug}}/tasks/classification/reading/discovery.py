"""Look into a data set's folder for class folders, tables and shards, and each one's split."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tasks.classification.decoding import is_image_name
from tasks.classification.folders import has_images, subfolders
from tasks.classification.reading.columns import has_named_label
from tasks.classification.reading.labels import natural_key
from tasks.classification.reading.shards import is_shard
from tasks.classification.reading.table_files import TABLE_NAME
from tasks.classification.settings import Settings
from tasks.classification.tables import ImageTable
from utils.errors import UsageError
from utils.reading.listing import SPLIT_NAMES, is_folder, list_entries, split_in_name

MOST_TABLES_IN_A_FOLDER = 50  # more are a text file beside each image
LEVELS_OF_SHARDS = 3


def has_class_folders(folder: Path) -> bool:
    with_images = filter(has_images, subfolders(folder))
    return all(next(with_images, None) for _ in range(2))


def folders_of_splits(root: Path) -> dict[str, Path]:
    named = [folder for folder in subfolders(root) if folder.name.lower() in SPLIT_NAMES]
    return {SPLIT_NAMES[folder.name.lower()]: folder for folder in named}


def table_files(folder: Path) -> list[Path]:
    entries = [entry for entry in list_entries(folder) if TABLE_NAME.search(entry.name)]
    files = [Path(entry) for entry in entries if not is_folder(entry)]
    if len(files) > MOST_TABLES_IN_A_FOLDER:
        files = [file for file in files if file.suffix != ".txt" or file.stem in SPLIT_NAMES]
    return files


def tables_by_split(root: Path, look_deeper: bool) -> dict[str | None, list[Path]]:
    """By their names, or by the folders that they are in. They need not be tables of images."""
    found = defaultdict(list)
    for file in table_files(root):
        found[split_in_name(file.name)].append(file)
    for folder in subfolders(root):
        if split := SPLIT_NAMES.get(folder.name.lower()):
            found[split] += table_files(folder)
        elif look_deeper:
            for file in table_files(folder):
                found[split_in_name(file.name)].append(file)
    return found


def open_only_table(files: list[Path], settings: Settings, root: Path) -> ImageTable | None:
    """The one that lists images. Of several, `train.csv` wins over `train_boxes.csv`."""
    tables = []
    for file in files:
        if "submission" in file.name.lower():  # a competition's form, filled with placeholders
            continue
        try:
            table = ImageTable(file, settings, root)
        except UsageError:
            if _is_named_as_a_split(file) and file.suffix != ".txt" and not _is_a_shard(file):
                raise
            continue
        if table.names_images():
            tables.append(table)
    tables = [table for table in tables if _is_named_as_a_split(table.file)] or tables
    tables = [each for each in tables if has_named_label(each.table, settings)] or tables
    if tables[1:]:
        raise UsageError(
            f"{root} has several tables for one split, such as {tables[0].file.name} and "
            f"{tables[1].file.name}. Name yours in --task.data and --task.val_data."
        )
    return tables[0] if tables else None


def shards_by_split(root: Path) -> dict[str | None, list[Path]]:
    found = defaultdict(list)
    for file in sorted(_shards_below(root, LEVELS_OF_SHARDS), key=lambda f: natural_key(str(f))):
        splits = map(split_in_name, file.relative_to(root).parts)
        found[next(filter(None, splits), None)].append(file)
    for split, files in found.items():
        families = list({_family(file.relative_to(root)): file for file in files}.values())
        if split and families[1:]:
            raise UsageError(
                f"{families[0]} and {families[1]} seem to be of two data sets. Point --task.data "
                f"at one, or put the shards that belong together into a folder {split}/."
            )
    return found


def _shards_below(folder: Path, levels: int) -> Iterator[Path]:
    for entry in list_entries(folder):
        if is_folder(entry):
            yield from _shards_below(Path(entry), levels - 1) if levels > 1 else []
        elif not is_image_name(entry.name) and is_shard(Path(entry)):
            yield Path(entry)


def _family(shard: Path) -> tuple[str, ...]:
    """What the shards of one split share: their split's folder, or their name up to the number."""
    for place, part in enumerate(shard.parts[:-1]):
        if split_in_name(part):
            return shard.parts[: place + 1]
    name = re.sub(r"-\d+-of-.*|\d+", "", shard.name.partition(".")[0])
    return (*shard.parts[:-1], name)


def _is_named_as_a_split(file: Path) -> bool:
    return file.name.partition(".")[0].lower() in SPLIT_NAMES


def _is_a_shard(file: Path) -> bool:
    with contextlib.suppress(UsageError):
        return is_shard(file)
    return False
