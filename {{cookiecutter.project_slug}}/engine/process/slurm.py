"""What SLURM's variables do not tell, but its controller does. Imports no torch."""

import functools
import os
import re
import subprocess
from pathlib import Path

from engine.folder.history import read_starts


def node_address(node: str) -> str:
    """A node's name need not be a host name. Without scontrol, as in a container, it has to do."""
    return _show("node", node).get("NodeAddr", node)


def submit_time() -> str | None:
    """Of this job, in seconds. It tells jobs apart that have had one id. A requeue renews it."""
    job = os.environ.get("SLURM_JOB_ID")
    return _show("job", job).get("SubmitTime") if job else None


def folder_of_job() -> str | None:
    """A requeued job must find its run again. In an interactive allocation each start is new."""
    if "SLURM_JOB_ID" not in os.environ or os.environ.get("ENVIRONMENT") != "BATCH":
        return None
    job = os.environ["SLURM_JOB_ID"]
    folder = f"runs/job_{job}"
    starts = read_starts(Path(folder))
    if not starts:
        return folder
    if _show("job", job).get("Restarts") != "0":
        return str(max(Path("runs").glob(f"job_{job}_[0-9]*"), default=folder))
    # SLURM uses ids again, so the run may be an older job's.
    return folder if starts[-1].get("submitted") == submit_time() else f"{folder}_{submit_time()}"


@functools.cache
def _show(kind: str, name: str) -> dict[str, str]:
    command = ["scontrol", "--oneliner", "show", kind, name]
    in_seconds = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        output = subprocess.run(command, capture_output=True, env=in_seconds).stdout
    except OSError:
        return {}
    # The id of an array's last index stands for all of them.
    for line in output.decode(errors="replace").splitlines():
        if line.partition(" ")[0].endswith(f"={name}"):
            return dict(reversed(re.findall(r"(\w+)=(\S*)", line)))  # a comment may repeat a key
    return {}
