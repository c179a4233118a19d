"""Score a run's best weights exactly, alone or under a launcher. The last line is JSON.

python evaluate.py runs/run_1
python evaluate.py runs/run_1 --split test
python evaluate.py runs/run_1 --task.data other_data
"""

from run_cli import parse_run_command, run_parser

if __name__ == "__main__":
    parser = run_parser(__doc__)
    parser.add_argument("--split", choices=["val", "test"], help="default: val, or all of new data")
    parser.add_argument("--output", help="the folder for pictures; default: the run's evaluation/")
    arguments, config = parse_run_command(parser)

import contextlib
import json
import logging
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from PIL import Image

from config import Config
from trained import Trained, open_run
from utils.errors import UsageError
from utils.evaluation import evaluate
from utils.exits import run_and_exit
from utils.loading import Loaders

log = logging.getLogger("evaluate")


def choose_dataset(run: Trained, cfg: Config, split: str | None) -> tuple[str, Any]:
    """Data at another path is scored whole, unless it is the run's own, moved."""
    task, trained_on = run.task, run.meta["progress"]["data"]["val"]
    if split is None and "task.data" in cfg.given:
        with contextlib.suppress(UsageError):
            if task.fingerprint(dataset := task.build_dataset("val")) == trained_on:
                log.info("This is the run's own data, so its validation split is scored.")
                return "val", dataset
        return "other", task.build_other_dataset()
    dataset = task.build_dataset(split or "val")
    if split is None and task.fingerprint(dataset) != trained_on:
        log.warning("The validation data is no longer what the run had (%s).", trained_on)
    return split or "val", dataset


def save_picture(picture: Image.Image, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        picture.save(file)
        log.info("Wrote %s", file)
    except OSError as error:  # someone else's run can still be scored
        log.warning("Could not write %s: %s. Name another --output.", file, error.strerror)


def main(arguments: Namespace, cfg: Config) -> int:
    run = open_run(arguments, cfg, needs_data=True)
    name, dataset = choose_dataset(run, cfg, arguments.split)
    skip = cfg.unreadable == "skip"
    loaders = Loaders(run.task.collate, run.world, cfg.seed, cfg.num_workers, skip_unreadable=skip)
    loader = loaders.evaluation(dataset, cfg.eval_batch_size or cfg.micro_batch_size)
    result = evaluate(run.task, run.model, loader, run.autocast, show_progress=run.world.is_logger)
    if result and run.world.is_logger:
        metrics: dict[str, Any] = {
            k: v if math.isfinite(v) else None for k, v in result.metrics.items()
        }
        folder = Path(arguments.output or run.folder / "evaluation")
        for key, detail in run.task.details(result.totals).items():
            if isinstance(detail, Image.Image):
                save_picture(detail, folder / f"{name}_{key}.png")
            else:
                metrics[key] = detail
        print(json.dumps(metrics), flush=True)
    return 0


if __name__ == "__main__":
    run_and_exit(lambda: main(arguments, config))
