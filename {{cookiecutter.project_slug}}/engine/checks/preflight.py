"""`train.py --check`: find what would stop or corrupt a run, before it waits in a queue."""

import contextlib
import copy
import json
import logging
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from config import Config
from engine.checks.estimates import Estimate, Sizes, find_sizes, fits_here, time_the_disk
from engine.checks.largest_batch import find_largest
from engine.checks.probe import build_probe
from engine.checks.state import Recording, check_resume, record
from engine.checks.task_rules import check_task
from engine.folder.progress import Progress
from engine.folder.resuming import create_reference, note_changes
from engine.folder.run_dir import unlock_run_dirs
from engine.folder.saved_run import SavedRun, pick_checkpoint
from engine.process.hardware import BATCH_SCRIPT, find_hardware
from tasks.base import find_task_class
from utils.checkpoint import load_checkpoint, read_weights
from utils.data import plan_batches
from utils.distributed import end_training, pick_device
from utils.errors import RunError, UnreadableSample, UsageError
from utils.fsdp.shard_files import read_whole
from utils.launcher import Launch, find_launcher
from utils.logs import init_logger
from utils.sharding import count_shards
from utils.signals import EXIT_STATUS, stop_signals
from utils.storage.checkpoint_files import (
    OpenCheckpoint,
    checkpoints_by_step,
    find_damage,
    list_checkpoints,
)
from utils.storage.shared_disks import discard

log = logging.getLogger("preflight")


class TooFewSamples(Exception):
    """A metric such as AUROC has failed on the trial's two validation samples."""


class Fitted(Exception):
    """It ends a try of a micro-batch size, ahead of the evaluation and the save."""


def check_run(cfg: Config, train: Callable[[Config], int]) -> int:
    """Report all problems at once, and return the exit status. `train` is the real loop."""
    if find_launcher().world_size > 1:
        raise UsageError("--check is for plain python. It reads the batch script by itself.")
    if threading.current_thread() is threading.main_thread():
        for number in stop_signals():  # nothing to save, but a folder to remove
            signal.signal(
                number, lambda received, _: sys.exit(EXIT_STATUS[signal.Signals(received)])
            )
    init_logger(stdout_only=True, quiet=cfg.quiet)
    warnings = {name: _keep_warnings(name) for name in ("tasks", "estimates")}
    problems: dict[str, None] = {}
    for findings in _list_checks(cfg, train):
        try:
            for problem in findings:
                problems[problem] = None
        except (UsageError, RunError) as error:
            problems[str(error)] = None
        except Exception as error:
            traceback.print_exception(error)
            problems[f"{type(error).__name__}: {error} (see the traceback above)"] = None
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise UsageError(f"{len(problems)} problem(s) would stop or corrupt the run:{listed}")
    doubts = ""
    if warnings["estimates"].buffer:
        doubts = ", but read the warnings above"
    elif warnings["tasks"].buffer:
        doubts = ", but read the warnings about the data above"
    log.info("No problems found%s.", doubts)
    return 0


def _keep_warnings(logger: str) -> MemoryHandler:
    handler = MemoryHandler(capacity=0)  # with no target it never lets go
    handler.setLevel(logging.WARNING)
    logging.getLogger(logger).addHandler(handler)
    return handler


def _list_checks(cfg: Config, train: Callable[[Config], int]) -> Iterator[Iterator[str]]:
    """Each is run before the next is asked for."""
    yield check_batches(cfg)
    yield check_data(cfg)
    try:
        with _mute_tasks():
            sizes = find_sizes(cfg, find_hardware(BATCH_SCRIPT))
    except Exception as error:  # if the task is at fault, the trials say how
        log.info("No estimate of memory, because of %s.", type(error).__name__)
        sizes = None
    if sizes:
        yield check_estimates(cfg, sizes)
    if sizes and not fits_here(sizes, _tries_on_cpu(cfg)):
        logging.getLogger("estimates").warning(
            "This machine cannot hold the whole model, so neither the task's rules nor a step, a "
            "save or a resume are tried. Run --check once more, with a smaller model of its kind."
        )
        yield check_room(cfg, sizes.checkpoint)
        return
    yield check_contract(cfg)
    yield check_trial(cfg, train)
    yield check_checkpoint(cfg)
    yield check_memory(cfg, train)


def check_batches(cfg: Config) -> Iterator[str]:
    if cfg.bitwise:
        from engine.options.bitwise import fix_settings

        fix_settings(cfg)
    nodes, tasks, gpus = read_hardware()
    where = "scripts/slurm.sbatch" if BATCH_SCRIPT.exists() else "this machine"
    if 0 < gpus < tasks and cfg.device != "cpu":
        yield f"{where} starts {tasks} tasks on a node with {gpus} GPU(s)."
    if cfg.parallel == "dp" and nodes * tasks > 1:
        yield f"parallel dp is for one process, but {where} starts {nodes * tasks}."
    if not gpus and (cfg.device.startswith("cuda") or cfg.batch_norm == "sync"):
        yield f"device {cfg.device} with batch_norm {cfg.batch_norm} needs GPUs; {where} has none."
    if cfg.logger_rank >= nodes * tasks:
        yield f"logger_rank is {cfg.logger_rank}, but {where} starts {nodes * tasks} process(es)."
    if cfg.parallel == "fsdp":
        try:
            count_shards(cfg.shard_size, nodes * tasks)
        except UsageError as error:
            yield str(error)
    drives_all = nodes * tasks == 1 and cfg.parallel in ("auto", "dp") and not cfg.bitwise
    try:
        plan = plan_batches(
            cfg.batch_size,
            cfg.micro_batch_size,
            nodes * tasks,
            accumulation_steps=cfg.accumulation_steps,
            devices_per_process=max(1, gpus) if drives_all else 1,
            given=cfg.given,
            even=cfg.batch_norm == "sync",
        )
        log.info("On the %d node(s) of %s: %s", nodes, where, plan)
    except UsageError as error:
        yield f"on the {nodes} node(s) of {where}, {error}"


def read_hardware() -> tuple[int, int, int]:
    """The nodes, and each one's tasks and GPUs: the batch script's, or else this machine's."""
    hardware = find_hardware(BATCH_SCRIPT)
    return hardware.nodes, hardware.tasks, hardware.gpus


def check_data(cfg: Config) -> Iterator[str]:
    skipped = 0
    for finding in find_task_class(cfg.task.name).audit(copy.deepcopy(cfg.task)):
        if isinstance(finding, UnreadableSample) and cfg.unreadable == "skip":
            log.warning("Unreadable: %s", finding)
            skipped += 1
        else:
            yield str(finding)
    if skipped:
        log.warning("A run will skip those %d unreadable sample(s).", skipped)


def check_estimates(cfg: Config, sizes: Sizes) -> Iterator[str]:
    estimate = Estimate(cfg, find_hardware(BATCH_SCRIPT), sizes)
    yield from estimate.check_device()
    yield from estimate.check_host()
    if _is_writable(disk := _find_disk(cfg)):
        estimate.note_save_time(time_the_disk(disk, sizes.checkpoint))


def check_contract(cfg: Config) -> Iterator[str]:
    log.info("Fetching the model, and testing the task on a few samples")
    device = pick_device("cpu" if _tries_on_cpu(cfg) else cfg.device, Launch())
    with _mute_tasks():
        yield from check_task(cfg.task, device, cfg.batch_norm)


def check_trial(cfg: Config, train: Callable[[Config], int]) -> Iterator[str]:
    """Train, evaluate, save and resume, on the disk that the run would use."""
    disk = _find_disk(cfg)
    if not _is_writable(disk):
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
        size = _bytes_in(trial)
    yield from check_room(cfg, size)


def check_room(cfg: Config, size: int) -> Iterator[str]:
    """For checkpoints of so many bytes."""
    disk = _find_disk(cfg)
    if not _is_writable(disk):
        yield f"cannot write the run to {disk}."
        return
    earlier = list_checkpoints(Path(cfg.output_dir or "runs", "checkpoints"))
    # Beside those that are kept: the best, and the one that is being written.
    milestones = (cfg.steps or 0) // cfg.keep_every if cfg.keep_every else 0
    needed = size * max(1, cfg.keep_checkpoints + milestones + 2 - len(earlier))
    free = shutil.disk_usage(disk).free
    room = f"checkpoints of {size / 1e6:,.1f} MB need {needed / 1e6:,.1f} MB"
    room += f", and the disk of {disk} has {free / 1e6:,.0f} MB free (your quota was not measured)"
    if needed > free:
        yield f"{room}. Lower --keep_checkpoints, or use another --output_dir."
    else:
        log.info("There is room: %s.", room)


def _find_disk(cfg: Config) -> Path:
    """The run's folder, or the nearest above it that exists."""
    run_dir = Path(cfg.output_dir or "runs").absolute()
    return next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())


def _is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def check_checkpoint(cfg: Config) -> Iterator[str]:
    """Whether the one that the run would go on from fits today's data and code."""
    directory = Path(cfg.output_dir or "", "checkpoints")
    own = checkpoints_by_step(directory).values() if cfg.output_dir else []
    checkpoint = next((folder for folder in reversed([*own]) if not find_damage(folder)), None)
    if checkpoint is None and own:
        yield f"every checkpoint in {directory} is damaged."
    if not own and cfg.branch_from:
        checkpoint = pick_checkpoint(Path(cfg.branch_from))
    if checkpoint is None:
        return

    cfg = copy.deepcopy(cfg)
    device = pick_device("cpu" if _tries_on_cpu(cfg) else cfg.device, Launch())
    with _mute_tasks():
        probe = build_probe(cfg.task, device, cfg.seed)
    task, val_sets = probe.task, dict(probe.datasets)
    progress = Progress.of(SavedRun(checkpoint))
    progress.check_data({split: task.fingerprint(data) for split, data in val_sets.items()})
    load_checkpoint(checkpoint, {"model": probe.model, "task": task, **task.extra_state()})
    train_set = val_sets.pop("train")
    reference = create_reference(cfg, task, probe.model, train_set, val_sets)
    note_changes(cfg, checkpoint, progress, reference)


def check_memory(cfg: Config, train: Callable[[Config], int]) -> Iterator[str]:
    """Two steps of the real loop for each size. One process cannot show what FSDP2 would need."""
    if _tries_on_cpu(cfg) or cfg.parallel == "fsdp":
        return
    task_class = find_task_class(cfg.task.name)
    after_update = task_class.after_update

    def end_after_two_steps(task: Any, model: Any, step: int) -> None:
        after_update(task, model, step)
        if step == 2:
            raise Fitted

    def try_size(size: int) -> None:
        log.info("Trying a micro-batch of %d", size)
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            mock.patch.object(task_class, "after_update", end_after_two_steps),
            _as_only_rank(cfg.quiet),
            contextlib.suppress(Fitted),
        ):
            trial = _trial_settings(cfg, Path(folder), whole_splits=False)
            # With two passes, as the second has the gradients of the first beside it.
            trial.micro_batch_size, trial.batch_size = size, 2 * size
            trial.eval_every = trial.save_every = trial.steps
            trial.compile = trial.background_save = False
            train(trial)

    size = min(cfg.micro_batch_size, cfg.batch_size)
    largest = find_largest(size, try_size)
    if largest is None:
        yield "not even one sample fits into this GPU's memory. Try --parallel fsdp on several."
    elif largest < size:
        log.warning("A micro-batch of %d is too much for this GPU's memory, or nearly so.", size)
    if largest:
        log.info(
            "The largest that fitted into nine tenths of this GPU, uncompiled: "
            "--micro_batch_size %d. It must divide the batch_size, with one for each process.",
            largest,
        )


def _make_the_second_step_twice(
    cfg: Config, train: Callable[[Config], int], folder: Path, whole_splits: bool
) -> Iterator[str]:
    """First in one go with the first step, and then after a resume from that."""
    task_class = find_task_class(cfg.task.name)

    def start() -> Recording:
        with _as_only_rank(cfg.quiet), record(task_class) as recording:
            try:
                train(_trial_settings(cfg, folder, whole_splits))
            except Exception as error:
                callers = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
                if callers & {"summarize", "details"} and not whole_splits:
                    raise TooFewSamples(error) from error
                raise
        return recording

    unbroken = start()
    row = _last_row(folder / "run")
    not_finite = [key for key, value in row.items() if key.endswith("/loss") and value is None]
    if not_finite and "train/loss" not in not_finite and not whole_splits:
        raise TooFewSamples(f"{not_finite[0]} is not finite")
    for key in not_finite:
        yield f"{key} is not finite in the second step."

    *_, first, second = list_checkpoints(folder / "run/checkpoints")
    second.rename(folder / "unbroken")
    resumed = start()

    # A GPU may round differently each time.
    losses = [each.get("train/loss") or 0 for each in (row, _last_row(folder / "run"))]
    update = _distance(first, folder / "unbroken")
    weights_differ = _distance(second, folder / "unbroken") > 0.01 * update
    results_differ = weights_differ or not math.isclose(*losses, rel_tol=1e-5)
    yield from check_resume(task_class.__name__, unbroken, resumed, results_differ)


def _trial_settings(cfg: Config, folder: Path, whole_splits: bool) -> Config:
    """Two steps of two samples, which a login node can afford."""
    trial = copy.deepcopy(cfg)
    trial.output_dir = str(folder / "run")
    trial.dist_url = f"file://{folder}/meeting-{uuid.uuid4()}"
    trial.batch_size = trial.eval_batch_size = 2
    trial.micro_batch_size = min(2, cfg.micro_batch_size, cfg.batch_size)  # BatchNorm may mind one
    trial.accumulation_steps = None
    trial.steps = max(cfg.steps or 1000, 2)  # a task's own schedule may need some length
    trial.stop_at = trial.keep_checkpoints = 2
    trial.eval_every = trial.save_every = 1
    trial.unfreeze_at = 1 if cfg.unfreeze_at else None
    trial.eval_at_start = trial.profile = False
    trial.logger_rank = trial.num_workers = 0
    trial.quiet = trial.stdout_only = True
    trial.tracker.name = "none"
    trial.patience = trial.branch_from = trial.keep_every = trial.shard_size = None
    trial.saved = {}
    if whole_splits:
        trial.check = False
        trial.eval_batch_size = cfg.eval_batch_size or cfg.micro_batch_size
    if cfg.saved and not Path(cfg.init_from or "").exists():  # a resume no longer needs it
        trial.init_from = None
    if _tries_on_cpu(cfg):
        trial.device, trial.precision, trial.compile = "cpu", "fp32", False
        trial.batch_norm = "reduce" if cfg.batch_norm == "sync" else cfg.batch_norm
    return trial


def _tries_on_cpu(cfg: Config) -> bool:
    return cfg.device == "cpu" or not torch.cuda.is_available()


@contextlib.contextmanager
def _as_only_rank(quiet: bool) -> Iterator[None]:
    """A group of one, so that DDP or FSDP2 gets to object to the model."""
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"), _mute_tasks():
        try:
            yield
        finally:
            end_training()
            unlock_run_dirs()
            init_logger(stdout_only=True, quiet=quiet)


@contextlib.contextmanager
def _mute_tasks() -> Iterator[None]:
    """What the data has to say has been said, but --init_from's report is new."""
    logger = logging.getLogger("tasks")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _last_row(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])


def _distance(first: Path, second: Path) -> float:
    """Between the weights of two checkpoints."""
    one, other = (
        read_whole(read_weights(OpenCheckpoint(folder), mmap=True, check=False))
        for folder in (first, second)
    )
    keys = [
        key for key, value in one.items() if torch.is_tensor(value) and value.is_floating_point()
    ]
    return math.hypot(*((one[key] - other[key]).nan_to_num(0).float().norm() for key in keys))


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
