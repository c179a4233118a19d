"""The run folder: pick it, lock it, and record how the run was started. Imports no torch."""

import errno
import fcntl
import importlib.metadata
import itertools
import json
import logging
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from utils.errors import UsageError
from utils.files import write_atomically

log = logging.getLogger(__name__)

PROJECT = Path(__file__).parent.parent
GIT_STATE_FILE = "git_state.json"

_locks: dict[Path, int] = {}


def create_run_dir(path: Path | None = None, root: Path = Path("runs")) -> Path:
    """Create and lock `path`, or else the next free `root/run_N`. Call it on one rank."""
    try:
        path = path or _create_numbered(root)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {path or root}: {error.strerror}.") from error
    lock_run_dir(path)
    return path


def _create_numbered(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    taken = [folder.name.removeprefix("run_") for folder in root.glob("run_*")]
    for number in itertools.count(max((int(n) for n in taken if n.isdecimal()), default=0) + 1):
        try:
            (root / f"run_{number}").mkdir()  # of runs that start together, only one succeeds
        except FileExistsError:
            continue
        break
    return root / f"run_{number}"


def lock_run_dir(run_dir: Path) -> None:
    """Hold the folder until this process ends, however it ends."""
    if run_dir.resolve() in _locks:
        return
    try:
        descriptor = os.open(run_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UsageError(f"cannot write to {run_dir}: {error.strerror}.") from error
    try:
        # Unlike flock, lockf is not inherited by loader workers, which might outlive this process.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            os.close(descriptor)
            raise UsageError(
                f"{run_dir} is in use by a live run. Stop that one, or use another --output_dir."
            ) from error
        log.warning("This file system has no locks: do not start a second run in %s.", run_dir)
    _locks[run_dir.resolve()] = descriptor


def record_start(run_dir: Path, settings: Mapping[str, Any]) -> None:
    """Write config.yaml, and add this start's command, versions and commit to starts.jsonl."""
    text = yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
    write_atomically(run_dir / "config.yaml", text)
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "host": platform.node(),
        "folder": os.getcwd(),
        "command": shlex.join(sys.orig_argv),
        **git_state(),
        "versions": {"python": platform.python_version(), **_versions()},
    }
    with (run_dir / "starts.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps(start) + "\n")


def git_state() -> dict[str, str | None]:
    """The commit and the edited files: now or, for a job's snapshot, when that was taken."""
    if (PROJECT / GIT_STATE_FILE).exists():
        return json.loads((PROJECT / GIT_STATE_FILE).read_text())
    changes = _git("status", "--short", "--untracked-files=no")
    return {"git_commit": _git("rev-parse", "HEAD"), "git_changes": changes}


def _git(*arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(PROJECT), *arguments]
    try:
        result = subprocess.run(command, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):  # no git, or no repository
        return None
    return result.stdout.decode(errors="replace").strip()


def _versions() -> dict[str, str]:
    libraries = ("torch", "torchvision", "timm", "transformers", "numpy")
    return {name: importlib.metadata.version(name) for name in libraries if name in sys.modules}
