"""Tar and Parquet shards: indexed once, and then read by offset in any order."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tasks.classification.images import Split, read_excerpt
from tasks.classification.reading import parquet
from tasks.classification.reading.columns import Table, choose_roles
from tasks.classification.reading.labels import natural_key
from tasks.classification.reading.listings import Listing, NoLabels
from tasks.classification.reading.rows import Rows
from tasks.classification.reading.tar_files import index_tar
from tasks.classification.settings import Settings
from utils.errors import UsageError
from utils.files import short_hash, synced_file
from utils.reading.caching import build_once, stamp_files
from utils.reading.scanning import scan

log = logging.getLogger(__name__)

INDEX_VERSION = 1  # raise it when you change what an index holds
TAR_NAME = re.compile(r"\.(tar|tar\.gz|tgz)$", re.IGNORECASE)
LARGE_ROW_GROUP = 64_000_000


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


def list_shards(files: list[Path], settings: Settings, default: str) -> dict[str, Listing]:
    """`default` is the split of all samples, unless a column says otherwise."""
    if len(set(map(parquet.is_parquet, files))) > 1:
        raise UsageError(f"{files[0].parent} has both tar and Parquet shards. Keep them apart.")
    column = _choose_image_column(files[0], settings) if parquet.is_parquet(files[0]) else ""
    key = short_hash([INDEX_VERSION, files, column, settings.path_column, settings.label_column])
    home = Path(settings.data_dir).expanduser().absolute() / "shards" / f"{default}-{key}"
    folder = build_once(home, stamp_files(files), partial(_write_index, files, column, settings))
    table, images = _read_index(files, folder)
    if not len(images):
        raise UsageError(f"{table.file} holds no images.")

    if column:
        _advise_on_row_groups(files, images, settings)
    elif (label := settings.label_column or "cls") in table.names:
        settings = replace(settings, label_column=label)
    else:
        raise NoLabels(
            f"{table.file} has no .{label} files, but {table.names or 'only images'}. Name the "
            "extension of the labels in --task.label_column."
        )
    rows = Rows(table, choose_roles(table, settings, None, is_main=default == "train"), settings)
    listings = {}
    for split, places in rows.by_split(default).items():
        make_split = partial(
            ShardSplit, images[places], root=files[0].parent, shards=tuple(files), column=column
        )
        listing = rows.listing(places, make_split)
        if not listing.classes and all(label.isdecimal() for label in listing.labels):
            listing = replace(listing, classes=sorted(listing.labels, key=natural_key))
        listings[split] = listing
    return listings


def _choose_image_column(file: Path, settings: Settings) -> str:
    found = parquet.image_columns(file)
    if settings.path_column in found:
        return settings.path_column
    if len(found) == 1 and not settings.path_column:
        return found[0]
    raise UsageError(f"{file} has images in {found}. Name one of them in --task.path_column.")


def _advise_on_row_groups(files: list[Path], images: np.ndarray, settings: Settings) -> None:
    packed = np.mean(images[:, 2] == parquet.IN_ROW_GROUP)
    if packed > 0.1 and not settings.cache_side:
        size = parquet.largest_row_group(files[0])
        log.log(
            logging.WARNING if size > LARGE_ROW_GROUP else logging.INFO,
            "%s is compressed, so an image costs a row group of up to %.1f MB. If that is too "
            "slow, --task.cache_side decodes all of them once.",
            *(files[0].name, size / 1e6),
        )


def _index_shard(
    files: list[Path], column: str, settings: Settings, number: int
) -> tuple[Table, np.ndarray]:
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
            facts = [len(places), table.names, table.columns, table.first_lists, table.class_names]
            line = f"{json.dumps(facts)}\n".encode()
            rows = np.insert(places, 0, number, axis=1).tobytes()
            columns.write(line)
            images.write(rows)
            digest.update(line + rows)
    return digest.hexdigest()[:12]


def _read_index(files: list[Path], folder: Path) -> tuple[Table, np.ndarray]:
    """All shards as one table, whose lines count the samples."""
    more = f" and {len(files) - 1:,} more" if files[1:] else ""
    table = Table(Path(f"{files[0]}{more}"), [], [], range(0))
    texts: dict[str, str] = {}  # so that a label is in memory once
    with (folder / "columns").open() as lines:
        for file, line in zip(files, lines, strict=True):
            count, names, columns, first_lists, class_names = json.loads(line)
            before = len(table.lines)
            if before and count and class_names != table.class_names:
                raise UsageError(f"{file} names other classes than {files[0]}.")
            for name in names:
                if name not in table.names:
                    table.names.append(name)
                    table.columns.append([""] * before)
            for name in table.names:
                cells = columns[names.index(name)] if name in names else [""] * count
                table[name].extend(texts.setdefault(cell, cell) for cell in cells)
            for name, row in first_lists.items():
                table.first_lists.setdefault(name, before + row)
            table.class_names |= class_names
            table.lines = range(1, before + count + 1)
    return table, np.fromfile(folder / "images", np.int64).reshape(-1, 3)
