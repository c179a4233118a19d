"""MLflow: to MLFLOW_TRACKING_URI, or else to mlflow.db in the folder where training starts."""

from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock


class Tracker:
    def __init__(
        self, project: str, run_dir: Path, settings: dict[str, Any], id: str | None
    ) -> None:
        # Runs that start together would each create the database and the experiment.
        with FileLock(".mlflow.lock"):
            mlflow.set_experiment(project)
        run = mlflow.start_run(id, run_name=None if id else run_dir.name)
        self.id, known = run.info.run_id, run.data.params
        # A parameter can never change, so what a resume changes becomes a tag.
        mlflow.log_params({key: value for key, value in settings.items() if key not in known})
        mlflow.set_tags({k: v for k, v in settings.items() if known.get(k, str(v)) != str(v)})

    def log(self, step: int, row: dict[str, float]) -> None:
        mlflow.log_metrics(row, step)

    def finish(self, failed: bool) -> None:
        mlflow.end_run("FAILED" if failed else "FINISHED")
