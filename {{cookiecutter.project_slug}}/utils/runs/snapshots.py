"""Freeze the code and the flags of a SLURM job, for scripts/slurm.sbatch. Imports no torch."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..launcher import submit_time

LARGEST_CODE_FILE = 5 << 20
NOT_CODE = ("data", "runs", "tests", "slurm-*.out", "*.db")  # at the project's top


def new_job_folder(snapshot: Path) -> Path:
    folder = Path("runs", snapshot.name)
    return Path(f"{folder}_{submit_time()}") if folder.exists() else folder


def write_snapshot(
    project: Path, snapshot: Path, draft: Path, commands: Mapping[int, list[str]], data: set[Path]
) -> None:
    """Fill the folder `draft`, which then takes the name `snapshot` unless another has.

    It gets the code without `data`, and `flags/N`: the arguments of array index N, each ended by a
    NUL. The file `submitted_SECONDS` tells this job from an older one of its id.
    """
    for file in _code_files(project, {path for path in data if project in path.parents}):
        (draft / file.relative_to(project)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, draft / file.relative_to(project))
    (draft / f"submitted_{submit_time()}").touch()
    (draft / "flags").mkdir(exist_ok=True)
    for index, words in commands.items():
        (draft / "flags" / str(index)).write_bytes(b"".join(os.fsencode(w) + b"\0" for w in words))
    try:
        draft.rename(snapshot)
    except OSError:
        if not snapshot.is_dir():
            raise


def _code_files(project: Path, data: set[Path]) -> Iterator[Path]:
    """The small files at the top, in configs/, and below any folder that holds Python code."""
    for path in project.iterdir():
        if any(map(path.match, NOT_CODE)):
            continue
        holds_python = any(path.glob("*.py")) or any(path.glob("*/*.py"))
        if path.is_file() or path.name == "configs" or holds_python:
            for file in _small_files(path):
                if file.suffix == ".py" or data.isdisjoint([file, *file.parents]):
                    yield file


def _small_files(path: Path) -> Iterator[Path]:
    is_run_or_venv = (path / "starts.jsonl").exists() or (path / "pyvenv.cfg").exists()
    if path.name.startswith((".", "__pycache__")) or is_run_or_venv:
        return
    if path.is_dir() and not (path.is_symlink() and path.resolve() in path.parents):
        for child in path.iterdir():
            yield from _small_files(child)
    elif path.is_file() and path.stat().st_size <= LARGEST_CODE_FILE:
        yield path
