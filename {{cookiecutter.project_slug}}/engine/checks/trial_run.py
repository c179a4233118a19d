"""For `--check`: two steps of the real loop. The second is made again after a resume."""

import contextlib
import copy
import logging
import math
import os
import tempfile
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from config import Config
from engine.checks.disk import check_room, find_disk, is_writable
from engine.checks.watch import find_problems
from utils.distributed import end_training
from utils.files import discard
from utils.logs import init_logger
from utils.runs.folder import read_rows, unlock_run_dirs
from utils.storage.checkpoint_files import list_checkpoints
from utils.storage.saved_states import read_model

log = logging.getLogger(__name__)

RESUME_DIFFERS = (
    "a step gave another result when it was made again after a resume. Look for an unseeded "
    "generator, and for state that is in no state_dict(): that of the task, of what its "
    "build_optimizer() or build_scheduler() gives, or of train.py."
)


class TooFewSamples(Exception):
    """A metric such as AUROC has failed on the trial's two validation samples."""


class Trial(NamedTuple):
    """What makes a start of train.py one of `--check`."""

    batch_size: int
    """The real run's, whose length the trial keeps."""
    evaluates_one_batch: bool = True
    after_update: Callable[[int], None] = lambda step: None


def check_trial(cfg: Config, train: Callable[[Config], int]) -> Iterator[str]:
    """Train, evaluate, save and resume, on the disk that the run would use."""
    disk = find_disk(cfg)
    if not is_writable(disk):
        disk = Path(tempfile.gettempdir())
    log.info("Trying two steps, an evaluation, a checkpoint and a resume")
    with tempfile.TemporaryDirectory(
        prefix=".check-", dir=disk, ignore_cleanup_errors=True
    ) as folder:
        try:
            yield from _make_the_second_step_twice(cfg, train, Path(folder), whole_splits=False)
        except TooFewSamples as error:
            log.info("Two samples may be too few (%s), so evaluating on all", error)
            discard(Path(folder, "run"))
            yield from _make_the_second_step_twice(cfg, train, Path(folder), whole_splits=True)
        trial = list_checkpoints(Path(folder, "run/checkpoints"))[-1]
        size = sum(file.stat().st_size for file in trial.iterdir())
    yield from check_room(cfg, size)


def _make_the_second_step_twice(
    cfg: Config, train: Callable[[Config], int], folder: Path, whole_splits: bool
) -> Iterator[str]:
    """First in one go with the first step, and then after a resume from that."""

    def start() -> None:
        trial = trial_settings(cfg, folder, Trial(cfg.batch_size, not whole_splits))
        with as_only_rank(cfg.quiet):
            try:
                train(trial)
            except Exception as error:
                callers = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
                if callers & {"summarize", "details"} and not whole_splits:
                    raise TooFewSamples(error) from error
                raise

    start()
    row = read_rows(folder / "run")[-1]
    not_finite = [key for key, value in row.items() if key.endswith("/loss") and value is None]
    if not_finite and "train/loss" not in not_finite and not whole_splits:
        raise TooFewSamples(f"{not_finite[0]} is not finite")
    for key in not_finite:
        yield f"{key} is not finite in the second step."

    *_, first, second = list_checkpoints(folder / "run/checkpoints")
    second.rename(folder / "unbroken")
    start()

    # A GPU may round differently each time.
    losses = [each.get("train/loss") or 0 for each in (row, read_rows(folder / "run")[-1])]
    update = _distance(first, folder / "unbroken")
    weights_differ = _distance(second, folder / "unbroken") > 0.01 * update
    if weights_differ or not math.isclose(*losses, rel_tol=1e-5):
        yield from find_problems(cfg, "state", lambda: [RESUME_DIFFERS])


def trial_settings(cfg: Config, folder: Path, kind: Trial) -> Config:
    """Two steps of two samples, which a login node can afford."""
    trial = copy.deepcopy(cfg)
    trial.output_dir = str(folder / "run")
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


@contextlib.contextmanager
def as_only_rank(quiet: bool) -> Iterator[None]:
    """A group of one, so that DDP or FSDP2 gets to object to the model."""
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"), mute_tasks():
        try:
            yield
        finally:
            end_training()
            unlock_run_dirs()
            init_logger(quiet=quiet)


@contextlib.contextmanager
def mute_tasks() -> Iterator[None]:
    """What the data has to say has been said, but --init_from's report is new."""
    logger = logging.getLogger("tasks")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _distance(first: Path, second: Path) -> float:
    """Between the weights of two checkpoints."""
    one, other = read_model(first), read_model(second)
    keys = [
        key for key, value in one.items() if torch.is_tensor(value) and value.is_floating_point()
    ]
    return math.hypot(*((one[key] - other[key]).nan_to_num(0).float().norm() for key in keys))
