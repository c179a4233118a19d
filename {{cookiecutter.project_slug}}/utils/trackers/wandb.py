"""Weights & Biases. Its own variables apply, such as WANDB_MODE=offline and WANDB_ENTITY."""

from pathlib import Path
from typing import Any

import wandb


class Tracker:
    def __init__(
        self, project: str, run_dir: Path, settings: dict[str, Any], id: str | None
    ) -> None:
        self.run = wandb.init(
            project=project, name=run_dir.name, dir=run_dir, id=id, resume="allow"
        )
        self.run.config.update(settings, allow_val_change=True)
        self.id = self.run.id

    def log(self, step: int, row: dict[str, float]) -> None:
        self.run.log(row, step=step, commit=True)

    def finish(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))
