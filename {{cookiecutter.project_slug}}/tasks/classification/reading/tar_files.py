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


def index_tar(file: Path, settings: Settings) -> tuple[Table, np.ndarray]:
    """A sample's parts are its columns, by their extensions. Only the label's cells are read."""
    label = settings.label_column or "cls"
    wanted = {f".{settings.path_column}"} if settings.path_column else EXTENSIONS
    try:
        with file.open("rb") as raw:
            samples: dict[str, dict[str, Place]] = defaultdict(dict)
            members = list(_list_members(file, raw))
            keys = {name[: -len(label) - 1] for name, _ in members if name.endswith(f".{label}")}
            for name, place in members:
                key, extension = _split_name(name, keys)
                if extension in samples[key]:
                    raise UsageError(f"{file} holds {name} twice.")
                samples[key][extension] = place
            others = {
                extension[1:] for parts in samples.values() for extension in parts.keys() - wanted
            }
            places, labels = [], []
            for key, parts in samples.items():
                images = sorted(parts.keys() & wanted)
                images = images or [end for end in parts if end.endswith(tuple(wanted))]
                if f".{label}" not in parts and (not images or _belongs_to_another(key, samples)):
                    continue
                if len(images) != 1:
                    flags = " or ".join(flag("task.path_column", end[1:]) for end in images)
                    advice = f" Name one kind, with {flags}" if images else ""
                    raise UsageError(f"{file}: the sample {key} has {len(images)} images.{advice}")
                if label in others and f".{label}" not in parts:
                    raise UsageError(f"{file}: the sample {key} has no .{label} file.")
                places.append(parts[images[0]])
                labels.append(_read_text(raw, parts.get(f".{label}", (0, 0))))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from error
    except tarfile.TarError as error:
        raise UsageError(
            f"{file} is cut short, or no plain tar file ({error}). If it is compressed, decompress "
            "it, as images are read by their offsets."
        ) from error
    names = sorted(others)
    columns = [labels if name == label else [""] * len(labels) for name in names]
    table = Table(file, names, columns, range(1, len(labels) + 1))
    return table, np.array(places, np.int64).reshape(-1, 2)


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


def _split_name(name: str, keys: set[str]) -> tuple[str, str]:
    """The key and the extension. `a.rgb.jpg` belongs to `a`, if that has a label."""
    key = plain_key = os.path.splitext(name)[0]
    while key not in keys and os.path.splitext(key)[1]:
        key = os.path.splitext(key)[0]
    key = key if key in keys else plain_key
    return key, name[len(key) :].lower()


def _belongs_to_another(key: str, samples: dict[str, dict[str, Place]]) -> bool:
    """As 17.depth.png does to 17.jpg."""
    shorter, extra = os.path.splitext(key)
    return bool(extra) and shorter in samples


def _read_text(raw: BinaryIO, place: Place) -> str:
    raw.seek(place[0])
    content = raw.read(min(place[1], LONGEST_LABEL))
    text = " ".join(content.decode("utf-8-sig", errors="backslashreplace").split())
    return "" if text == "-1" else sys.intern(text)  # as in an unlabelled test split
