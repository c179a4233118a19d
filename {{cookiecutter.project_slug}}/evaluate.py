"""Score a run's best weights exactly, alone or under a launcher. The last line is JSON.

python evaluate.py runs/run_1
python evaluate.py runs/run_1 --split test
python evaluate.py runs/run_1 --task.data other_data
torchrun --nproc-per-node 8 evaluate.py runs/run_1 --parallel fsdp
"""

from engine.after.command_line import parse_run_command, run_parser

if __name__ == "__main__":
    parser = run_parser(__doc__)
    parser.add_argument("--split", help="default: that of the best metric, or all of new data")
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
from engine.after.restoring import Trained, find_changed_result, open_run
from engine.checks.samples import find_other_samples, look_at_samples
from engine.loop.data import open_dataset
from engine.loop.evaluation import evaluate, split_and_metric
from engine.loop.loading import create_loaders
from engine.loop.task import choose_best_metric
from tasks.settings import names_for_task
from utils.errors import UsageError, check_choice
from utils.runs.exits import run_and_exit

log = logging.getLogger("evaluate")


def is_the_runs_own(run: Trained, split: str, dataset: Any) -> bool:
    if run.task.fingerprint(dataset) != run.meta["progress"]["data"].get(split):
        return False
    before = run.meta.get("history", {}).get("samples", {})
    return not (before and find_other_samples(before, look_at_samples(run.task, {split: dataset})))


def choose_dataset(run: Trained, cfg: Config, split: str | None) -> tuple[str, Any]:
    """Data at another path is scored whole, unless it is the run's own, moved."""
    task = run.task
    splits = task.validation_splits()
    if split is not None:
        check_choice("split", split, dict.fromkeys([*splits, "test"]))
        return split, task.build_dataset(split)

    split, _ = split_and_metric(choose_best_metric(task, cfg.best_metric)[0], splits)
    if cfg.task.is_other_data(names_for_task(cfg.given)):
        with contextlib.suppress(UsageError):
            dataset = task.build_dataset(split)
            if is_the_runs_own(run, split, dataset):
                log.info("This is the run's own data, so its validation split is scored.")
                return split, dataset
        return "other", task.build_other_dataset()
    if len(splits) > 1:
        log.info("Scoring %s. --split takes any of: %s.", split, ", ".join(splits))
    return split, task.build_dataset(split)


def check_for_changes(run: Trained, cfg: Config, split: str, dataset: Any) -> None:
    """The score of a validation split will pass for the run's own."""
    splits = run.task.validation_splits()
    if split not in splits:
        return
    trained_on = run.meta["progress"]["data"].get(split)
    if not is_the_runs_own(run, split, dataset):
        what = f"The {split} data is no longer what the run had ({trained_on})."
        is_meant = set(names_for_task(cfg.given)) - {*cfg.task.FIXED, *cfg.task.WITHOUT_EFFECT}
        if not (is_meant or cfg.accept_changes):
            raise UsageError(f"{what} Go back to that, or score it with --accept_changes.")
        log.warning(what)
        return
    first_set = dataset if split == splits[0] else run.task.build_dataset(splits[0])
    if change := find_changed_result(run, open_dataset(first_set, splits[0])):
        log.warning("The data, the code or a setting is not what the run had: %s.", change)


def save_picture(picture: Image.Image, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        picture.save(file)
        log.info("Wrote %s", file)
    except OSError as error:  # someone else's run can still be scored
        log.warning("Could not write %s: %s. Name another --output.", file, error.strerror)


def main(arguments: Namespace, cfg: Config) -> int:
    sharded = cfg.parallel == "fsdp" and "parallel" in cfg.given
    run = open_run(arguments, cfg, needs_data=True, sharded=sharded)
    name, dataset = choose_dataset(run, cfg, arguments.split)
    check_for_changes(run, cfg, name, dataset)
    loaders = create_loaders(cfg, run.task, run.world, sharded)
    batch_size = cfg.eval_batch_size or cfg.micro_batch_size
    loader = loaders.evaluation({name: open_dataset(dataset, name)}, batch_size)[name]
    is_logger = run.world.is_logger
    result = evaluate(
        run.task, run.model, loader, run.autocast, show_progress=is_logger, bitwise=cfg.bitwise
    )
    if result and is_logger:
        metrics = {k: v if math.isfinite(v) else None for k, v in result.metrics.items()}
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
