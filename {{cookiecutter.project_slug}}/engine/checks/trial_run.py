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
from unittest import mock

import torch

from config import Config
from engine.checks.disk import check_room, find_disk, is_writable
from engine.checks.snapshots import Snapshot, changed_paths, is_scratch, roots_of, take_snapshot
from engine.checks.state import check_wrapped, describe_unsaved_state
from engine.checks.watch import Watch, find_problems
from utils.distributed import end_training
from utils.files import discard
from utils.logs import init_logger
from utils.runs.folder import read_rows, unlock_run_dirs
from utils.storage.checkpoint_files import list_checkpoints
from utils.storage.saved_states import read_model

log = logging.getLogger(__name__)


class TooFewSamples(Exception):
    """A metric such as AUROC has failed on the trial's two validation samples."""


class Recorder(Watch):
    """The watch of a trial. It also notes what the task and its model hold."""

    def __init__(self, cfg: Config, evaluates_one_batch: bool = True) -> None:
        """`cfg` is that of the real run, whose length the trial keeps."""
        self.batch_size, self.evaluates_one_batch = cfg.batch_size, evaluates_one_batch
        self.before_updates: list[Snapshot] = []
        self.at_the_end: Snapshot = {}

    def check_new_run(self, total_steps: int) -> None:
        """The others have been made, and on more samples."""
        self.check_schedule(total_steps)

    def before_update(self) -> None:
        self.before_updates.append(self.snapshot())

    def check_state(self) -> None:
        super().check_state()
        if self.cfg.parallel != "dp":
            self._stop_for("ranks", lambda: check_wrapped(self.state, self.stepped))

    def snapshot(self) -> Snapshot:
        model = self.state["model"]
        roots = roots_of(self.task) | {"model": model}
        return take_snapshot(roots, skip=model.state_dict(keep_vars=True).values())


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

    def start() -> Recorder:
        trial = trial_settings(cfg, folder, Recorder(cfg, not whole_splits))
        with as_only_rank(cfg.quiet):
            try:
                train(trial)
            except Exception as error:
                callers = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
                if callers & {"summarize", "details"} and not whole_splits:
                    raise TooFewSamples(error) from error
                raise
        trial.recorder.at_the_end = trial.recorder.snapshot()
        return trial.recorder

    unbroken = start()
    row = read_rows(folder / "run")[-1]
    not_finite = [key for key, value in row.items() if key.endswith("/loss") and value is None]
    if not_finite and "train/loss" not in not_finite and not whole_splits:
        raise TooFewSamples(f"{not_finite[0]} is not finite")
    for key in not_finite:
        yield f"{key} is not finite in the second step."

    *_, first, second = list_checkpoints(folder / "run/checkpoints")
    second.rename(folder / "unbroken")
    resumed = start()

    # A GPU may round differently each time.
    losses = [each.get("train/loss") or 0 for each in (row, read_rows(folder / "run")[-1])]
    update = _distance(first, folder / "unbroken")
    weights_differ = _distance(second, folder / "unbroken") > 0.01 * update
    results_differ = weights_differ or not math.isclose(*losses, rel_tol=1e-5)
    yield from find_problems(
        cfg, "state", lambda: _compare_starts(unbroken, resumed, results_differ)
    )


def _compare_starts(unbroken: Recorder, resumed: Recorder, results_differ: bool) -> Iterator[str]:
    """`unbroken` made two updates, and `resumed` made the second one again."""
    lost = []
    if len(unbroken.before_updates) == 2 and resumed.before_updates:
        at_start, after_one = unbroken.before_updates
        lost = changed_paths(after_one, resumed.before_updates[0])
        changes = changed_paths(at_start, after_one)
        lost = [path for path in lost if path in changes] or (lost if results_differ else [])

    # What the next step writes anew is not missed, unless that step's results say so.
    ends = unbroken.at_the_end, resumed.at_the_end
    in_both = [path for path in lost if all(path in end for end in ends)]
    missed = [path for path in in_both if ends[0][path] != ends[1][path] and not is_scratch(path)]
    if results_differ:
        missed = missed or lost

    if missed:
        yield describe_unsaved_state(unbroken.name, missed, ends[0])
    elif results_differ:
        yield (
            "a step gave another result when it was made again after a resume. Look for an "
            "unseeded generator, and for state that is in no state_dict(): that of the task, of "
            "what its build_optimizer() or build_scheduler() gives, or of train.py."
        )


def trial_settings(cfg: Config, folder: Path, recorder: Recorder) -> Config:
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
    trial.saved, trial.recorder = {}, recorder
    if not recorder.evaluates_one_batch:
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
