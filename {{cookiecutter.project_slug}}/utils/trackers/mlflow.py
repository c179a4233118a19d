"""MLflow: to MLFLOW_TRACKING_URI, or else to a file `mlflow.db`."""

import os
import re
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from ..storage.shared_disks import take_turns


class Tracker:
    def __init__(
        self, project: str, run_dir: Path, settings: dict[str, Any], id: str | None
    ) -> None:
        # SQLite's locks do not hold among nodes, so a SLURM job gets a store of its own.
        own_store = run_dir.absolute() / "mlflow.db"
        begins_in_a_job = id is None and "SLURM_JOB_ID" in os.environ
        if not os.environ.get("MLFLOW_TRACKING_URI") and (begins_in_a_job or own_store.exists()):
            mlflow.set_tracking_uri(f"sqlite:///{own_store}")
        # Runs that start together would each create the database and the experiment.
        with take_turns(Path(".mlflow.lock")):
            mlflow.set_experiment(project)
        id = id if id and _is_in_store(id) else None
        run = mlflow.start_run(id, run_name=None if id else run_dir.name)
        self.id, known = run.info.run_id, run.data.params
        # A parameter can never change, so what a resume changes becomes a tag.
        mlflow.log_params({key: value for key, value in settings.items() if key not in known})
        mlflow.set_tags({k: v for k, v in settings.items() if known.get(k, str(v)) != str(v)})

    def log(self, step: int, row: dict[str, float]) -> None:
        mlflow.log_metrics({_allowed_name(name): value for name, value in row.items()}, step)

    def finish(self, failed: bool) -> None:
        mlflow.end_run("FAILED" if failed else "FINISHED")


def _is_in_store(id: str) -> bool:
    try:
        mlflow.get_run(id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    return True


def _allowed_name(name: str) -> str:
    """`recall@5` becomes `recall_at_5`. Any other sign that MLflow refuses becomes its number."""
    return re.sub(r"[^/\w.\- :]", lambda sign: f"_{ord(sign[0]):x}_", name.replace("@", "_at_"))
