"""Tokenise on all cores, in pieces that are kept, so that no finished work is done twice.

Each source file has a folder with its pieces by number. `read.json` there says how many there are,
once the file has been read to its end.
"""

import contextlib
import json
import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tasks.language_model.encoding import Encoder, Piece
from tasks.language_model.passages import Notes, Passage, Reader
from tasks.language_model.progress import reading_progress
from utils.errors import UsageError
from utils.files import discard, short_hash, synced_file
from utils.launcher import cpus_per_process, find_launcher
from utils.reading.caching import publish, stamp_files
from utils.runs.signals import shield_children
from utils.storage.shared_disks import private_folder

log = logging.getLogger("tokenising")

# In characters. Small pieces keep all cores busy on a small file, and large ones need fewer files.
SMALLEST_PIECE, LARGEST_PIECE = 1 << 18, 1 << 21
BYTES_FOR_A_WORKER = 1 << 20
MOST_GROUPS = 1024

Job = tuple[Path, list[Passage] | None]
"""A piece's file, and its passages unless the file is known to be there."""


def tokenise(
    files: list[Path], reader: Reader, encoder: Encoder, home: Path, keep: bool
) -> Iterator[Piece]:
    """`keep` lets the pieces outlive the work. They are needed again when a file is added."""
    groups = {
        home / f"{group[0].name[:40]}-{short_hash(group[0])}" / stamp_files(group)[:16]: group
        for group in _in_groups(files)
    }
    finished = {folder: record for folder in groups if (record := _read_record(folder))}
    missing = [file for folder in groups if folder not in finished for file in groups[folder]]
    if finished:
        log.info("%d file(s) have their tokens already.", len(files) - len(missing))

    def jobs() -> Iterator[Job]:
        for folder, group in groups.items():
            if record := finished.get(folder):
                yield from ((folder / f"{number}.npz", None) for number in range(record["pieces"]))
                reader.notes.add(Notes(**record["notes"]))
                continue
            if done := len(list(folder.glob("[!.]*.npz"))):
                log.info("%d piece(s) of %s have their tokens already.", done, group[0])
            own, count = replace(reader, notes=Notes()), 0
            for passages in _in_pieces(own.read(group)):
                yield folder / f"{count}.npz", passages
                count += 1
            reader.notes.add(own.notes)
            if keep:
                with _new_file(folder / "read.json") as file:
                    file.write(json.dumps({"pieces": count, "notes": asdict(own.notes)}).encode())

    progress = reading_progress("Tokenising", missing) if missing else contextlib.nullcontext()
    with progress as reader.advance:
        yield from _run(jobs(), encoder, sum(file.stat().st_size for file in missing))
    for folder in groups:
        for other in folder.parent.glob("[!.]*/"):
            if other != folder or not keep:
                discard(other)


def _in_pieces(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    piece, size, limit = [], 0, SMALLEST_PIECE
    for passage in passages:
        piece.append(passage)
        size += len(passage.text) + len(passage.prompt or "")
        size += 64 + 256 * len(passage.messages or [])  # each takes time, however short
        if size >= limit:
            yield piece
            piece, size, limit = [], 0, min(limit + SMALLEST_PIECE // 16, LARGEST_PIECE)
    if piece:
        yield piece


def _in_groups(files: list[Path]) -> Iterator[list[Path]]:
    """Each on its own, unless there are very many. A new file changes only its own group."""
    files_in_a_group = 1 << (len(files) // MOST_GROUPS).bit_length()
    group = []
    for file in files:
        group.append(file)
        if zlib.crc32(bytes(file)) % files_in_a_group == 0:
            yield group
            group = []
    if group:
        yield group


def _read_record(folder: Path) -> dict | None:
    """None unless all the pieces are there. Clusters purge old files one at a time."""
    try:
        record = json.loads((folder / "read.json").read_text())
    except (OSError, ValueError):
        return None
    is_whole = all((folder / f"{number}.npz").exists() for number in range(record["pieces"]))
    return record if is_whole else None


def _run(jobs: Iterator[Job], encoder: Encoder, size: int) -> Iterator[Piece]:
    """In order. One process of a node does the work while the others wait, so it takes all CPUs."""
    cpus = cpus_per_process(replace(find_launcher(), local_world_size=1))
    workers = min(cpus, size // BYTES_FOR_A_WORKER)
    loader: DataLoader = DataLoader(
        _Worker(encoder),
        sampler=jobs,
        num_workers=workers if workers > 1 else 0,
        collate_fn=list,
        generator=torch.Generator(),
    )
    with shield_children():
        results: Any = iter(loader)
    try:
        for (result,) in results:
            if isinstance(result, Exception):
                raise result
            yield result
    finally:  # an error's traceback would keep the workers alive
        if loader.num_workers:
            results._shutdown_workers()


@dataclass
class _Worker(Dataset[Piece | Exception]):
    encoder: Encoder

    def __getitem__(self, job: Job) -> Piece | Exception:
        try:
            return self._load_or_encode(*job)
        except (UsageError, OSError) as error:
            return error  # if raised in a worker, it would come back wrapped in a traceback

    def _load_or_encode(self, path: Path, passages: list[Passage] | None) -> Piece:
        try:
            with np.load(path) as arrays:
                return Piece(**arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile) as error:
            path.unlink(missing_ok=True)
            if passages is None:
                raise UsageError(f"{path} was damaged. Start again to make it anew.") from error
        piece = self.encoder.encode(passages)
        with _new_file(path) as file:
            np.savez(file, **piece._asdict())
        return piece


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """It appears whole or not at all, also if two processes write it."""
    with private_folder(path.parent) as private:
        with synced_file(private / path.name) as file:
            yield file
        with contextlib.suppress(FileNotFoundError):  # the other has finished, and cleared up
            publish(private, path.parent)
