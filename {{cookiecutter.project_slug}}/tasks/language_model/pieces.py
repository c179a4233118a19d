"""Tokenise on all cores, in pieces that are kept, so that no finished work is done twice."""

import contextlib
import itertools
import json
import logging
import os
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tasks.language_model.encoding import Encoder, Piece, in_batches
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


class Job(NamedTuple):
    file: Path
    passages: list[Passage] | None
    """None if the file holds the piece already."""


@dataclass
class Pieces:
    """Each source file has a folder below `home`, with its pieces by number.

    `read.json` there says how many there are, once the file has been read to its end.
    """

    files: list[Path]
    reader: Reader
    encoder: Encoder
    home: Path
    keep: bool
    """Whether they outlive the work. They are needed again when a file is added."""

    def __iter__(self) -> Iterator[Piece]:
        groups = [(group, self._folder_of(group)) for group in _in_groups(self.files)]
        finished = {folder: record for _, folder in groups if (record := _read_record(folder))}
        missing = [file for group, folder in groups if folder not in finished for file in group]
        if finished:
            log.info("%d file(s) have their tokens already.", len(self.files) - len(missing))
        with contextlib.ExitStack() as stack:
            if missing:
                self.reader.advance = stack.enter_context(reading_progress("Tokenising", missing))
            jobs = (
                job
                for group, folder in groups
                for job in self._jobs(group, folder, finished.get(folder))
            )
            yield from _run(jobs, self.encoder, sum(file.stat().st_size for file in missing))
        for _, folder in groups:
            for other in folder.parent.glob("[!.]*/"):
                if other != folder or not self.keep:
                    discard(other)

    def _folder_of(self, group: list[Path]) -> Path:
        return self.home / f"{group[0].name[:40]}-{short_hash(group[0])}" / stamp_files(group)[:16]

    def _jobs(self, group: list[Path], folder: Path, record: dict | None) -> Iterator[Job]:
        if record:
            yield from (Job(folder / f"{number}.npz", None) for number in range(record["pieces"]))
            self.reader.notes.add(Notes(**record["notes"]))
            return
        if done := len(list(folder.glob("[!.]*.npz"))):
            log.info("%d piece(s) of %s have their tokens already.", done, group[0])
        reader = replace(self.reader, notes=Notes())
        growing = range(SMALLEST_PIECE, LARGEST_PIECE, SMALLEST_PIECE // 16)
        sizes = itertools.chain(growing, itertools.repeat(LARGEST_PIECE))
        count = 0
        for passages in in_batches(reader.read(group), sizes):
            yield Job(folder / f"{count}.npz", passages)
            count += 1
        self.reader.notes.add(reader.notes)
        if self.keep:
            with _new_file(folder / "read.json") as file:
                file.write(json.dumps({"pieces": count, "notes": asdict(reader.notes)}).encode())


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
        worker_init_fn=_use_one_thread,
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
            return self._load_or_encode(job)
        except (UsageError, OSError) as error:
            return error  # if raised in a worker, it would come back wrapped in a traceback

    def _load_or_encode(self, job: Job) -> Piece:
        try:
            with np.load(job.file) as arrays:
                return Piece(**arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile) as error:
            job.file.unlink(missing_ok=True)
            if job.passages is None:
                raise UsageError(f"{job.file} was damaged. Start again to make it anew.") from error
        piece = self.encoder.encode(job.passages)
        with _new_file(job.file) as file:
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


def _use_one_thread(worker: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
