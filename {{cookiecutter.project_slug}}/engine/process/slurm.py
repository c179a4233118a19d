"""The run folder of a SLURM job, which a requeue must find again. Imports no torch."""

import os
from pathlib import Path

from engine.folder.history import read_starts
from utils.launcher import ask_slurm


def submit_time() -> str | None:
    """Of this job, in seconds. It tells jobs apart that have had one id. A requeue renews it."""
    job = os.environ.get("SLURM_JOB_ID")
    return ask_slurm("job", job).get("SubmitTime") if job else None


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
