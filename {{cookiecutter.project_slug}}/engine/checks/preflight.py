"""`train.py --check`: find what would stop or corrupt a run, before it waits in a queue."""

import copy
import logging
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from config import Config
from engine.checks.changed_code import create_reference
from engine.checks.estimates import check_estimates, check_room, fits_here
from engine.checks.largest_batch import check_memory
from engine.checks.losses import check_evaluation, check_loss
from engine.checks.probe import build_probe, start_task
from engine.checks.randomness import check_seeding
from engine.checks.sizes import Sizes
from engine.checks.state import check_buffers
from engine.checks.trial_run import Train, check_trial, tries_on_cpu
from engine.checks.watch import find_problems
from engine.folder.progress import Progress
from engine.folder.resuming import find_newest_sound
from engine.folder.revising import check_samples, note_changes
from engine.folder.saved_run import SavedRun, pick_checkpoint
from engine.loop.data import open_dataset
from engine.loop.model import build_model, finish_init
from engine.loop.task import find_task_class
from engine.process.batch_sizes import describe_plan
from engine.process.hardware import Hardware, find_hardware
from engine.process.layout import count_shards, fit_batches
from utils.checkpoint import load_checkpoint
from utils.distributed import pick_device, use_deterministic_kernels
from utils.errors import RunError, UnreadableSample, UsageError
from utils.launcher import Launch, find_launcher
from utils.logs import init_logger, kept_records
from utils.runs.signals import EXIT_STATUS, stop_signals

log, tasks_log = logging.getLogger("preflight"), logging.getLogger("tasks")


def check_run(cfg: Config, train: Train) -> int:
    """Report all problems at once, and return the exit status. `train` is the real loop."""
    if find_launcher().world_size > 1:
        raise UsageError("--check is for plain python. It reads the batch script by itself.")
    if threading.current_thread() is threading.main_thread():
        for number in stop_signals():  # nothing to save, but a folder to remove
            signal.signal(number, lambda got, _: sys.exit(EXIT_STATUS[signal.Signals(got)]))
    init_logger(quiet=cfg.quiet)
    if cfg.deterministic:  # ahead of the trial run's init_training, as the checks use the GPU first
        use_deterministic_kernels()
    problems: dict[str, None] = {}
    has_warned, level = False, tasks_log.level
    try:
        for findings in _list_checks(cfg, train):
            problems |= dict.fromkeys(_with_errors(findings))
            has_warned |= any(record.levelno >= logging.WARNING for record in kept_records())
    finally:
        tasks_log.setLevel(level)
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise UsageError(f"{len(problems)} problem(s) would stop or corrupt the run:{listed}")
    log.info("No problems found%s.", ", but read the warnings above" if has_warned else "")
    return 0


def _with_errors(findings: Iterator[str]) -> Iterator[str]:
    try:
        yield from findings
    except (UsageError, RunError) as error:
        yield str(error)
    except Exception as error:
        traceback.print_exception(error)
        yield f"{type(error).__name__}: {error} (see the traceback above)"


def _list_checks(cfg: Config, train: Train) -> Iterator[Iterator[str]]:
    """Each is run before the next is asked for."""
    hardware = find_hardware()
    yield check_batches(cfg, hardware)
    yield check_data(cfg)
    tasks_log.setLevel(logging.ERROR)  # the data's report has been given
    try:
        sizes = Sizes(cfg, hardware)
    except Exception as error:  # if the task is at fault, the trials say how
        log.info("No estimate of memory, because of %s.", type(error).__name__)
    else:
        yield check_estimates(cfg, hardware, sizes)
        if not fits_here(sizes, tries_on_cpu(cfg)):
            log.warning(
                "This machine cannot hold the whole model, so the task and a trial run are not "
                "tested. Run --check once more, with a smaller model of its kind."
            )
            yield check_room(cfg, sizes.checkpoint)
            return
    yield check_task(cfg)
    yield check_trial(cfg, train)
    yield check_checkpoint(cfg)
    yield check_memory(cfg, train)


def _device(cfg: Config) -> torch.device:
    return pick_device("cpu" if tries_on_cpu(cfg) else cfg.device, Launch())


def check_batches(cfg: Config, hardware: Hardware) -> Iterator[str]:
    nodes, tasks, gpus, where = hardware.nodes, hardware.tasks, hardware.gpus, hardware.source
    if 0 < gpus < tasks and cfg.device != "cpu":
        yield f"{where} starts {tasks} tasks on a node with {gpus} GPU(s)."
    if cfg.parallel == "dp" and nodes * tasks > 1:
        yield f"parallel dp is for one process, but {where} starts {nodes * tasks}."
    if not gpus and (cfg.device.startswith("cuda") or cfg.batch_norm == "sync"):
        yield f"device {cfg.device} with batch_norm {cfg.batch_norm} needs GPUs; {where} has none."
    if cfg.logger_rank >= nodes * tasks:
        yield f"logger_rank is {cfg.logger_rank}, but {where} starts {nodes * tasks} process(es)."
    drives_all = nodes * tasks == 1 and cfg.parallel in ("auto", "dp") and not cfg.bitwise
    try:
        plan = fit_batches(cfg, nodes * tasks, max(1, gpus) if drives_all else 1)
        log.info("On the %d node(s) of %s: %s", nodes, where, describe_plan(plan))
    except UsageError as error:
        yield f"on the {nodes} node(s) of {where}, {error}"
    if cfg.parallel == "fsdp":
        count_shards(cfg.shard_size, nodes * tasks)  # which raises its problem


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


def check_task(cfg: Config) -> Iterator[str]:
    """Against the rules in tasks/base.py, on a few samples and without the loop."""
    log.info("Fetching the model, and testing the task on a few samples")
    problems = find_problems(cfg, "generators", check_seeding(cfg.task, _device(cfg)))
    yield from problems
    probe = build_probe(cfg.task, _device(cfg))
    if not problems:  # or else any two results would differ
        yield from find_problems(cfg, "ranks", check_buffers(probe))
        yield from find_problems(cfg, "sums", check_loss(probe))
        yield from find_problems(cfg, "sums", check_evaluation(probe))
    mode = cfg.batch_norm
    if mode == "auto":
        mode = probe.task.recipe(probe.model, "adamw").batch_norm
    if mode != "frozen" and any(isinstance(m, _BatchNorm) for m in probe.model.modules()):
        log.info(
            "Note: BatchNorm couples the samples of a micro-batch. The updates are the same on "
            "any number of processes only with the same --micro_batch_size."
        )


def check_checkpoint(cfg: Config) -> Iterator[str]:
    """Whether the one that the run would go on from fits today's data and code."""
    checkpoint = None
    if cfg.output_dir:
        checkpoint, _ = find_newest_sound(Path(cfg.output_dir, "checkpoints"))
    if not checkpoint and cfg.branch_from:
        checkpoint = pick_checkpoint(Path(cfg.branch_from))
    if checkpoint is None:
        return

    task, datasets = start_task(cfg.task, _device(cfg), cfg.seed)
    progress = Progress.from_meta(SavedRun(checkpoint))
    progress.check_data(task, datasets)
    check_samples(cfg, task, datasets, progress.history)
    model = build_model(task).to(_device(cfg))
    made = finish_init(task, model, cfg.seed)
    load_checkpoint(checkpoint, {"model": model, "task": task, **made, **task.extra_state()})
    val_sets = {split: open_dataset(dataset, split) for split, dataset in datasets.items()}
    reference = create_reference(cfg, task, model, val_sets.pop("train"), val_sets)
    note_changes(cfg, checkpoint, progress, reference)
    yield from ()  # each of those raises its problem
