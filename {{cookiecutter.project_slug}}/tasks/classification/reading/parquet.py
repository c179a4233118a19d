"""Parquet files: their columns as text, and where the bytes of each image lie. Needs pyarrow."""

import functools
import json
import mmap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tasks.classification.reading.columns import Table
from utils.errors import UsageError
from utils.reading.tables import open_parquet

ROWS_AT_ONCE = 64
IN_ROW_GROUP = -1
"""In place of an image's size, if it is compressed. Its offset is then its row."""


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def image_columns(file: Path) -> list[str]:
    """Those of plain bytes, or of `bytes` and `path` as the Hugging Face hub has them."""
    with open_parquet(file) as parquet:
        leaves = [parquet.schema.column(place) for place in range(len(parquet.schema))]
    raw = [c for c in leaves if (c.physical_type, c.logical_type.type) == ("BYTE_ARRAY", "NONE")]
    return [leaf.path.removesuffix(".bytes") for leaf in raw]


def read_columns(file: Path) -> Table:
    """All but the images."""
    images = {name.partition(".")[0] for name in image_columns(file)}
    with open_parquet(file) as parquet:
        table = Table(file, range(1, parquet.metadata.num_rows + 1))
        table.class_names = _read_class_names(parquet.schema_arrow.metadata or {})
        for name in parquet.schema_arrow.names:
            if name not in images:
                values = parquet.read([name], use_threads=False).column(name)
                table.add_column(name, values.to_pylist())
    return table


def locate_images(file: Path, column: str) -> np.ndarray:
    """Each row's offset and size. An image that is stored as it is can be read without pyarrow."""
    places: list[tuple[int, int]] = []
    with (
        open_parquet(file) as parquet,
        file.open("rb") as raw,
        mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        for group in range(parquet.num_row_groups):
            start, end = _byte_range(parquet.metadata.row_group(group), column)
            for image in _images_in(parquet, group, column):
                if image is None:
                    raise UsageError(f"{file}, row {len(places) + 1}: {column!r} holds no bytes.")
                offset = _find(image, content, start, end)
                places.append((offset, len(image)) if offset >= 0 else (len(places), IN_ROW_GROUP))
                start = max(start, offset + len(image)) if offset >= 0 else start
    return np.array(places, np.int64).reshape(-1, 2)


def read_from_row_group(file: Path, column: str, row: int) -> bytes:
    facts = _read_metadata(file)
    for group in range(facts.num_row_groups):
        if row < facts.row_group(group).num_rows:
            break
        row -= facts.row_group(group).num_rows
    return _read_row_group(file, column, group)[row].as_py()


def _find(image: bytes, content: mmap.mmap, start: int, end: int) -> int:
    """It lies a few bytes after the one before, or after a page's header, unless it is packed."""
    end = min(end, start + len(image) + (1 << 16))
    while (start := content.find(image[:256], start, end)) >= 0:
        if content[start : start + len(image)] == image:
            break
        start += 1
    return start


def _byte_range(group: Any, column: str) -> tuple[int, int]:
    chunks = (group.column(place) for place in range(group.num_columns))
    chunk = next(chunk for chunk in chunks if chunk.path_in_schema in (column, f"{column}.bytes"))
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return start, start + chunk.total_compressed_size


def _images_in(parquet: Any, group: int, column: str) -> Iterator[bytes | None]:
    for batch in parquet.iter_batches(ROWS_AT_ONCE, [group], [column], use_threads=False):
        yield from _bytes_of(batch.column(0)).to_pylist()


@functools.lru_cache(maxsize=1)  # a pass in order, such as an evaluation, reads each group once
def _read_row_group(file: Path, column: str, group: int) -> Any:
    with open_parquet(file, metadata=_read_metadata(file)) as parquet:
        return _bytes_of(parquet.read_row_group(group, [column], use_threads=False).column(0))


@functools.lru_cache(maxsize=4096)
def _read_metadata(file: Path) -> Any:
    with open_parquet(file) as parquet:
        return parquet.metadata


def _bytes_of(array: Any) -> Any:
    return array.flatten()[array.type.get_field_index("bytes")] if array.type.num_fields else array


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(names := feature.get("names"), list):
            # ImageNet has two classes called crane.
            counts = Counter(names)
            found[column] = [n if counts[n] == 1 else f"{n} ({i})" for i, n in enumerate(names)]
    return found
