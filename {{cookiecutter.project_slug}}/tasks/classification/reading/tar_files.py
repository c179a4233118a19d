"""WebDataset's tar files: each sample's label, and where the bytes of its image lie."""

import os
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tasks.classification.decoding import EXTENSIONS
from tasks.classification.reading.columns import Table
from tasks.classification.settings import Settings
from utils.errors import UsageError, flag

LONGEST_LABEL = 1 << 16

Place = tuple[int, int]
"""An offset and a size."""
Parts = dict[str, Place]
"""A sample's files, by their extensions."""


def index_tar(file: Path, settings: Settings) -> tuple[Table, np.ndarray]:
    """Each extension is a column. Only the label's cells are read."""
    label = f".{settings.label_column or 'cls'}"
    wanted = {f".{settings.path_column}"} if settings.path_column else EXTENSIONS
    try:
        with file.open("rb") as raw:
            samples = _group_by_key(file, list(_list_members(file, raw)), label)
            others = {end for parts in samples.values() for end in parts.keys() - wanted}
            places, labels = [], []
            for key, parts in samples.items():
                images = sorted(parts.keys() & wanted)
                images = images or [end for end in parts if end.endswith(tuple(wanted))]
                if label not in parts and not images:
                    continue
                if label in others and label not in parts:
                    raise UsageError(f"{file}: the sample {key} has no {label} file.")
                if len(images) != 1:
                    flags = " or ".join(flag("task.path_column", end[1:]) for end in images)
                    advice = f" Name one kind, with {flags}" if images else ""
                    raise UsageError(f"{file}: the sample {key} has {len(images)} images.{advice}")
                places.append(parts[images[0]])
                labels.append(_read_text(raw, parts.get(label, (0, 0))))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error
    except tarfile.TarError as error:
        raise UsageError(
            f"{file} is cut short, or no plain tar file ({error}). If it is compressed, decompress "
            "it, as images are read by their offsets."
        ) from error
    columns = {end[1:]: labels if end == label else [""] * len(labels) for end in sorted(others)}
    return Table(file, range(len(labels)), columns), np.array(places, np.int64).reshape(-1, 2)


def _list_members(file: Path, raw: BinaryIO) -> Iterator[tuple[str, Place]]:
    places: dict[str, Place] = {}
    with tarfile.open(fileobj=raw, mode="r:") as tar:
        for member in tar:
            if member.islnk() and member.linkname in places:  # how tar stores a file's second name
                places[member.name] = places[member.linkname]
            elif member.isreg() and not member.issparse():
                places[member.name] = (member.offset_data, member.size)
            else:
                continue
            if not os.path.basename(member.name).startswith("."):
                yield member.name, places[member.name]
        # tarfile takes a missing or broken header for the end.
        raw.seek(tar.offset)
        end = raw.read(1 << 20)
        if not end or any(end):
            raise UsageError(f"{file} is cut short or damaged after byte {tar.offset:,}.")


def _group_by_key(file: Path, members: list[tuple[str, Place]], label: str) -> dict[str, Parts]:
    """`a.rgb.jpg` belongs to `a`, if that has a label."""
    labelled = {name[: -len(label)] for name, _ in members if name.lower().endswith(label)}
    samples: dict[str, Parts] = defaultdict(dict)
    for name, place in members:
        key = plain_key = os.path.splitext(name)[0]
        while key not in labelled and os.path.splitext(key)[1]:
            key = os.path.splitext(key)[0]
        key = key if key in labelled else plain_key
        extension = name[len(key) :].lower()
        if extension in samples[key]:
            raise UsageError(f"{file} holds {name} twice.")
        samples[key][extension] = place
    return samples


def _read_text(raw: BinaryIO, place: Place) -> str:
    raw.seek(place[0])
    content = raw.read(min(place[1], LONGEST_LABEL))
    text = " ".join(content.decode("utf-8-sig", errors="backslashreplace").split())
    return "" if text == "-1" else sys.intern(text)  # as in an unlabelled test split
