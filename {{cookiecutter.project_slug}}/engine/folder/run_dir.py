"""The run folder: pick it, lock it, and record how the run was started. Imports no torch."""

import contextlib
import errno
import importlib.metadata
import json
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

from engine.folder.history import read_starts
from engine.folder.ownership import check_output_dir
from engine.folder.saved_run import checkpoints_by_step
from engine.settings.parsing import as_yaml
from utils.files import write_atomically
from utils.launcher import ask_slurm, submit_time
from utils.runs.folder import lock_run_dir, make_folder
from utils.storage.checkpoint_folder import NONE_YET

PROJECT = Path(__file__).parents[2]
GIT_STATE_FILE = "git_state.json"
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "numpy")


def create_run_dir(path: Path | None = None, root: Path = Path("runs")) -> Path:
    """Create and lock `path`, or else the next free `root/run_N`. Call it on one rank."""
    path = make_folder(path, root)
    check_output_dir(path)
    lock_run_dir(path)
    (path / "starts.jsonl").open("a").close()  # first of all, as it marks the folder as a run
    if not checkpoints_by_step(path / "checkpoints"):
        (path / "checkpoints").mkdir(exist_ok=True)
        (path / "checkpoints" / NONE_YET).touch()
    return path


def is_live(run_dir: Path) -> bool:
    """Whether another process holds the folder's lock."""
    try:
        with (run_dir / ".lock").open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN) and os.access(run_dir / ".lock", os.R_OK)
    return False


def record_start(
    run_dir: Path, settings: Mapping[str, Any], command: str | None = None, code: str | None = None
) -> None:
    """Add this start's command, versions and settings to starts.jsonl, and write config.yaml."""
    versions = {name: importlib.metadata.version(name) for name in LIBRARIES if name in sys.modules}
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "host": platform.node(),
        "submitted": submit_time(),
        "folder": os.getcwd(),
        "command": command or shlex.join(sys.orig_argv),
        **git_state(),
        "code": code,
        "versions": {"python": platform.python_version(), **versions},
        "settings": settings,
    }
    with (run_dir / "starts.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps(start, default=str) + "\n")

    with contextlib.suppress(OSError, yaml.YAMLError):
        if yaml.safe_load((run_dir / "config.yaml").read_bytes()) == settings:
            return  # it may have the user's comments
    write_atomically(run_dir / "config.yaml", as_yaml(settings))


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


def folder_of_job() -> str | None:
    """A requeued job must find its run again. In an interactive allocation each start is new."""
    if "SLURM_JOB_ID" not in os.environ or os.environ.get("ENVIRONMENT") != "BATCH":
        return None
    job = os.environ["SLURM_JOB_ID"]
    folder = f"runs/job_{job}"
    starts = read_starts(Path(folder))
    if not starts:
        return folder
    if ask_slurm("job", job).get("Restarts") != "0":
        return str(max(Path("runs").glob(f"job_{job}_[0-9]*"), default=folder))
    # SLURM uses ids again, so the run may be an older job's.
    return folder if starts[-1].get("submitted") == submit_time() else f"{folder}_{submit_time()}"
