"""For `--check`: two steps of the real loop. The second is made again after a resume."""

import copy
import logging
import math
import os
import tempfile
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from config import Config
from engine.checks.estimates import check_room, find_disk, is_writable
from engine.checks.watch import find_problems
from utils.distributed import end_training
from utils.files import discard
from utils.logs import init_logger
from utils.runs.folder import read_rows, unlock_run_dirs
from utils.storage.checkpoint_files import list_checkpoints
from utils.storage.saved_states import read_model

log = logging.getLogger(__name__)

Row = dict[str, Any]
Train = Callable[[Config], int]
RESUME_DIFFERS = (
    "a step gave another result when it was made again after a resume. Look for an unseeded "
    "generator, and for state that is in no state_dict(): that of the task, of what its "
    "build_optimizer() or build_scheduler() gives, or of train.py."
)


class Trial(NamedTuple):
    """What makes a start of train.py one of `--check`."""

    batch_size: int
    """The real run's, whose length the trial keeps."""
    evaluates_one_batch: bool = True
    after_update: Callable[[int], None] = lambda step: None


def check_trial(cfg: Config, train: Train) -> Iterator[str]:
    """Train, evaluate, save and resume, on the disk that the run would use."""
    log.info("Trying two steps, an evaluation, a checkpoint and a resume")
    disk = find_disk(cfg) if is_writable(find_disk(cfg)) else None
    with tempfile.TemporaryDirectory(prefix=".check-", dir=disk, ignore_cleanup_errors=True) as tmp:
        kind, run, unbroken = Trial(cfg.batch_size), Path(tmp, "run"), Path(tmp, "unbroken")

        def start() -> Row:
            train_alone(train, trial_settings(cfg, tmp, kind), cfg.quiet)
            return read_rows(run)[-1]

        if not (row := _unless_too_few_samples(start)):
            log.info("Two samples may be too few for a metric, so evaluating on all")
            discard(run)
            kind = Trial(cfg.batch_size, evaluates_one_batch=False)
            row = start()
        yield from (f"{key} is not finite in the second step." for key in _find_bad_losses(row))

        *_, first, second = list_checkpoints(run / "checkpoints")
        second.rename(unbroken)
        losses = [each.get("train/loss") or 0 for each in (row, start())]
        # A GPU may round differently each time.
        weights_differ = _distance(second, unbroken) > 0.01 * _distance(first, unbroken)
        if weights_differ or not math.isclose(*losses, rel_tol=1e-5):
            yield from find_problems(cfg, "state", [RESUME_DIFFERS])
        size = sum(file.stat().st_size for file in second.iterdir())
    yield from check_room(cfg, size)


def _unless_too_few_samples(start: Callable[[], Row]) -> Row | None:
    """A metric such as AUROC may fail on the trial's two validation samples."""
    try:
        row = start()
    except Exception as error:
        callers = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if callers & {"summarize", "details"}:
            return None
        raise
    bad = _find_bad_losses(row)
    return None if bad and "train/loss" not in bad else row


def _find_bad_losses(row: Row) -> list[str]:
    return [key for key, value in row.items() if key.endswith("/loss") and value is None]


def trial_settings(cfg: Config, folder: str, kind: Trial) -> Config:
    """Two steps of two samples, which a login node can afford."""
    trial = copy.deepcopy(cfg)
    trial.output_dir = f"{folder}/run"
    trial.dist_url = f"file://{folder}/meeting-{uuid.uuid4()}"
    trial.batch_size = trial.eval_batch_size = 2
    trial.micro_batch_size = min(2, cfg.micro_batch_size, cfg.batch_size)  # BatchNorm may mind one
    trial.accumulation_steps = None
    trial.steps = max(cfg.steps or 0, 2)
    trial.stop_at = trial.keep_checkpoints = 2
    trial.eval_every = trial.save_every = 1
    trial.unfreeze_at = 1 if cfg.unfreeze_at else None
    trial.eval_at_start = trial.profile = False
    trial.logger_rank = trial.num_workers = 0
    trial.quiet = trial.stdout_only = True
    trial.tracker.name = "none"
    trial.patience = trial.branch_from = trial.keep_every = trial.shard_size = None
    trial.saved, trial.trial = {}, kind
    if not kind.evaluates_one_batch:
        trial.eval_batch_size = cfg.eval_batch_size or cfg.micro_batch_size
    if cfg.saved and not Path(cfg.init_from or "").exists():  # a resume no longer needs it
        trial.init_from = None
    if tries_on_cpu(cfg):
        trial.device, trial.precision, trial.compile = "cpu", "fp32", False
        trial.batch_norm = "reduce" if cfg.batch_norm == "sync" else cfg.batch_norm
    return trial


def tries_on_cpu(cfg: Config) -> bool:
    return cfg.device == "cpu" or not torch.cuda.is_available()


def train_alone(train: Train, trial: Config, quiet: bool) -> None:
    """In a group of one, so that DDP or FSDP2 gets to object to the model."""
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):
        try:
            train(trial)
        finally:
            end_training()
            unlock_run_dirs()
            init_logger(quiet=quiet)


def _distance(first: Path, second: Path) -> float:
    """Between the weights of two checkpoints."""
    one, other = read_model(first), read_model(second)
    keys = [key for key in one if torch.is_tensor(one[key]) and one[key].is_floating_point()]
    return math.hypot(*((one[key] - other[key]).nan_to_num(0).float().norm() for key in keys))
