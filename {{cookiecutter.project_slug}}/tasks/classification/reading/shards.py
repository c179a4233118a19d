"""Tar and Parquet shards: indexed once, and then read by offset in any order."""

import hashlib
import json
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tasks.classification.decoding import is_image_name
from tasks.classification.images import Split, read_excerpt
from tasks.classification.reading import parquet
from tasks.classification.reading.columns import Table
from tasks.classification.reading.labels import natural_key
from tasks.classification.reading.listings import Listing, NoLabels
from tasks.classification.reading.rows import Rows
from tasks.classification.reading.tar_files import index_tar
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.files import short_hash, synced_file
from utils.reading.caching import build_once, stamp_files
from utils.reading.listing import is_folder, list_entries, split_in_name
from utils.reading.scanning import scan

log = logging.getLogger(__name__)

INDEX_VERSION = 2  # raise it when you change what an index holds
TAR_NAME = re.compile(r"\.(tar|tar\.gz|tgz)$", re.IGNORECASE)
FOLDER_LEVELS = 3  # in which shards are looked for

Index = tuple[Table, np.ndarray]
"""The samples' columns, and where their images lie."""


@dataclass(frozen=True)
class ShardSplit(Split):
    """Each row of `images` has the number of a shard, an offset in it, and a size."""

    shards: tuple[Path, ...] = ()
    column: str = ""

    def path(self, index: int) -> Path:
        """For messages."""
        shard, offset, size = self.images[index].tolist()
        place = f"row {offset + 1}" if size == parquet.IN_ROW_GROUP else f"byte {offset}"
        return Path(f"{self.shards[shard]} ({place})")

    def content(self, index: int) -> bytes:
        shard, offset, size = self.images[index].tolist()
        file = self.shards[shard]
        if size == parquet.IN_ROW_GROUP:
            return parquet.read_from_row_group(file, self.column, offset)
        try:
            with open(file, "rb", buffering=0) as opened:
                content = os.pread(opened.fileno(), size, offset)
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}.") from error
        if len(content) < size:
            raise UsageError(f"{file} has been cut short since it was indexed.")
        return content

    def excerpt(self, index: int) -> bytes:
        shard, offset, size = self.images[index].tolist()
        if size == parquet.IN_ROW_GROUP:
            return self.content(index)
        return read_excerpt(self.shards[shard], offset, size)

    def names(self) -> Iterator[str]:
        return (self.shards[shard].name for shard in self.images[:, 0])

    def places(self) -> Iterator[str]:
        real = [os.path.realpath(file) for file in self.shards]
        return (f"{real[shard]}:{offset}:{size}" for shard, offset, size in self.images)

    def files(self) -> Iterator[Path]:
        return iter(self.shards)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels_and_ids() + self.images.astype("<i8").tobytes())
        for index in self.spread(32):
            digest.update(self.content(index)[: 1 << 16])
        return f"{len(self)} images, {digest.hexdigest()[:12]}"


def is_shard(file: Path) -> bool:
    if parquet.is_parquet(file):
        return bool(parquet.image_columns(file))
    return bool(TAR_NAME.search(file.name))


def shards_by_split(root: Path) -> dict[str | None, list[Path]]:
    found = defaultdict(list)
    for file in sorted(_shards_below(root, FOLDER_LEVELS), key=lambda f: natural_key(str(f))):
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


def list_shards(files: list[Path], settings: Settings, default: str) -> dict[str, Listing]:
    """`default` is the split of all samples, unless a column says otherwise."""
    if len(set(map(parquet.is_parquet, files))) > 1:
        raise UsageError(f"{files[0].parent} has both tar and Parquet shards. Keep them apart.")
    column = _choose_image_column(files[0], settings) if parquet.is_parquet(files[0]) else ""
    key = short_hash([INDEX_VERSION, files, column, settings.path_column, settings.label_column])
    home = settings.cache_dir / "shards" / f"{default}-{key}"
    folder = build_once(home, stamp_files(files), partial(_write_index, files, column, settings))
    table, images = _read_index(files, folder)
    if not len(images):
        raise UsageError(f"{table.file} holds no images.")
    if np.mean(images[:, 2] == parquet.IN_ROW_GROUP) > 0.1 and not settings.cache_side:
        cure = "If that is too slow, --task.cache_side decodes all of them once."
        log.info("%s is compressed, so each image costs a row group. %s", files[0].name, cure)
    if not column:
        settings = replace(settings, label_column=settings.label_column or "cls")
        if settings.label_column not in table.columns:
            raise NoLabels(
                f"{table.file} has no .{settings.label_column} files, but {list(table.columns)} "
                "beside the images. Name the extension of the labels in --task.label_column."
            )

    rows, listings = Rows(table, settings, None, default), {}
    unlabelled = np.zeros(len(images), int)
    everything = ShardSplit(images, unlabelled, files[0].parent, shards=tuple(files), column=column)
    for split, indices in rows.by_split().items():
        listing = rows.listing(indices, everything.select(np.array(indices)))
        if not listing.classes and all(label.isdecimal() for label in listing.labels):
            listing = replace(listing, classes=sorted(listing.labels, key=natural_key))
        listings[split] = listing
    return listings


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


def _choose_image_column(file: Path, settings: Settings) -> str:
    found = parquet.image_columns(file)
    if settings.path_column in found or (len(found) == 1 and not settings.path_column):
        return settings.path_column or found[0]
    raise UsageError(f"{file} has images in {found}. Name one of them in --task.path_column.")


def _index_shard(files: list[Path], column: str, settings: Settings, number: int) -> Index:
    if column:
        return parquet.read_columns(files[number]), parquet.locate_images(files[number], column)
    return index_tar(files[number], settings)


def _write_index(files: list[Path], column: str, settings: Settings, folder: Path) -> str:
    """A line of JSON for each shard's columns, and one array for all images."""
    digest = hashlib.sha256()
    index = partial(_index_shard, files, column, settings)
    with synced_file(folder / "columns") as columns, synced_file(folder / "images") as images:
        for number, result in enumerate(scan(index, len(files), "Indexing", unit="shard(s)")):
            if isinstance(result, Exception):
                raise result
            table, places = result
            facts = [len(places), table.columns, table.nested, table.class_names]
            line = f"{json.dumps(facts)}\n".encode()
            rows = np.insert(places, 0, number, axis=1).tobytes()
            columns.write(line)
            images.write(rows)
            digest.update(line + rows)
    return digest.hexdigest()[:12]


def _read_index(files: list[Path], folder: Path) -> Index:
    """All shards as one table, whose lines count the samples."""
    more = f" and {len(files) - 1:,} more" if files[1:] else ""
    table = Table(Path(f"{files[0]}{more}"), range(0))
    with (folder / "columns").open() as lines:
        for file, line in zip(files, lines, strict=True):
            count, columns, nested, class_names = json.loads(line)
            before = len(table.lines)
            if before and count and class_names != table.class_names:
                raise UsageError(f"{file} names other classes than {files[0]}.")
            table.columns |= {name: [""] * before for name in columns if name not in table.columns}
            for name, cells in table.columns.items():
                cells += map(sys.intern, columns.get(name, [""] * count))  # each label once
            table.nested += nested
            table.class_names |= class_names
            table.lines = range(1, before + count + 1)
    return table, np.fromfile(folder / "images", np.int64).reshape(-1, 3)
