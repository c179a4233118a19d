"""Freeze the code and flags of a SLURM job, as slurm.sbatch calls it: `snapshot.py DIR FLAGS`."""

import os
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PROJECT))

from train import DEFAULTS, Config
from utils.errors import UsageError
from utils.runs.exits import run_and_exit
from utils.runs.folder import make_folder
from utils.runs.snapshots import new_job_folder, write_snapshot
from utils.runs.starting import as_yaml, read_settings


def main(snapshot: Path, flags: list[str]) -> int:
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        raise UsageError("this project has no array jobs. Submit a job for each run.")
    cfg = read_settings(Config, DEFAULTS, flags)
    run_dir = os.path.expanduser(cfg.output_dir or new_job_folder(snapshot))
    command = ["--config", str(snapshot / "job.yaml"), "--output_dir", run_dir]
    data = {Path(word).resolve() for word in flags if os.path.exists(word)}
    draft = make_folder(snapshot.with_suffix(".draft"))
    (draft / "job.yaml").write_text(as_yaml(cfg), "utf-8")
    write_snapshot(PROJECT, snapshot, draft, {0: command}, data)
    return 0


if __name__ == "__main__":
    run_and_exit(lambda: main(Path(sys.argv[1]), sys.argv[2:]))
