"""The stages of train.py that are the same for every method: processes, files and the exit."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from config import Config
from engine.checks.changed_code import Reference
from engine.checks.watch import Watch
from engine.folder.branching import copy_checkpoints
from engine.folder.data_report import listen_to_tasks, write_report
from engine.folder.progress import Progress
from engine.folder.reporting import Reporter
from engine.folder.resuming import is_new_branch
from engine.folder.run_dir import create_run_dir, record_start
from engine.folder.saved_run import SavedRun
from engine.folder.saving import Saver
from engine.loop.find_bad_samples import Culprits
from engine.loop.loading import Loaders, Passes
from engine.loop.nonfinite import Guard
from engine.loop.speed import find_peak_tflops
from engine.options.tracking import catch_up
from engine.settings.load import describe_changes, settings_to_save
from tasks.base import JointTask, Task
from utils.batch_norm import keep_statistics_in_step
from utils.checkpoint import Stateful
from utils.data import BatchPlan, plan_batches
from utils.distributed import NoOp, World, agree_on_step, init_training, run_on_rank
from utils.fsdp.checkpoint import is_too_large_to_gather
from utils.launcher import use_huge_pages
from utils.logs import init_logger
from utils.metrics import Speedometer, WeightedAvgStats
from utils.parallel import choose_parallel, refuse_under_data_parallel
from utils.sharding import Sharding, count_shards
from utils.signals import EXIT_STATUS, StopRequest
from utils.storage.checkpoint_files import list_checkpoints, read_meta

log = logging.getLogger("train")


def start_processes(cfg: Config) -> tuple[World, str, BatchPlan]:
    """Join the other processes, and fit the batch sizes to their number."""
    if cfg.bitwise:
        from engine.options.bitwise import fix_settings

        fix_settings(cfg)
    if cfg.parallel == "fsdp":
        use_huge_pages()
    world = init_training(
        cfg.device,
        deterministic=cfg.deterministic,
        tf32=cfg.tf32,
        logger_rank=cfg.logger_rank,
        dist_url=cfg.dist_url,
        timeout_minutes=cfg.timeout_minutes,
        num_threads=cfg.num_threads,
    )
    init_logger(logger_rank=cfg.logger_rank, quiet=cfg.quiet, mute_others=True)
    listen_to_tasks()
    parallel, devices = choose_parallel("bitwise" if cfg.bitwise else cfg.parallel, world.device)
    if parallel == "fsdp":
        count_shards(cfg.shard_size, world.world_size)  # which refuses a wrong size
    plan = plan_batches(
        cfg.batch_size,
        cfg.micro_batch_size,
        world.world_size,
        accumulation_steps=cfg.accumulation_steps,
        devices_per_process=devices,
        given=cfg.given,
        even=cfg.batch_norm == "sync",
    )
    cfg.batch_size, cfg.micro_batch_size = plan.batch_size, plan.micro_batch_size
    return world, parallel, plan


def choose_sharding(cfg: Config, device: torch.device, precision: str) -> Sharding:
    """Only --parallel fsdp uses it."""
    gather_in_bf16 = precision == "bf16" and cfg.gather_precision == "auto"
    return Sharding(device, cfg.shard_size, gather_in_bf16)


def create_loaders(cfg: Config, task: Task, world: World, parallel: str) -> Loaders:
    return Loaders(
        task.collate,
        world,
        cfg.seed,
        cfg.num_workers,
        fill=parallel == "fsdp",
        skip_unreadable=cfg.unreadable == "skip",
    )


def compile_task(cfg: Config, watch: Watch, train_set: Any, parallel: str) -> Callable[..., Any]:
    """What the loop calls in place of `task.loss`."""
    from engine.options.compiling import compile_loss

    refuse_under_data_parallel(parallel, "--compile")
    # Both passes of a JointTask must draw the same, so its model has to be compiled for both.
    model_alone = isinstance(watch.task, JointTask)
    if parallel != "fsdp" and not model_alone:
        watch.check_loss_before_compiling(train_set)
    return compile_loss(watch.task.loss, watch.state["model"], cfg.compile_mode, model_alone)


def create_speedometer(
    cfg: Config, task: Task, model: nn.Module, device: torch.device, precision: str, plan: BatchPlan
) -> Speedometer:
    """Make it while the model is still on the CPU."""
    peak_tflops = cfg.peak_tflops or find_peak_tflops(device, precision)
    if not peak_tflops or cfg.check or cfg.unfreeze_at:  # unfreezing changes the arithmetic
        return Speedometer(task.unit)
    flops = task.flops_per_sample(model)
    return Speedometer(task.unit, plan.replicas * peak_tflops * 1e12 / flops if flops else None)


def create_loss_average(cfg: Config) -> WeightedAvgStats:
    if cfg.bitwise:
        from engine.options.bitwise import OrderedAvgStats

        return OrderedAvgStats()
    return WeightedAvgStats()


def keep_stream_order(
    cfg: Config, passes: Passes, state: dict[str, Any], plan: BatchPlan
) -> Passes:
    """Give BatchNorm, and with --bitwise the gradient, the micro-batches as one process would."""
    if cfg.batch_norm == "reduce" and (plan.world_size > 1 or cfg.bitwise):
        passes = keep_statistics_in_step(passes, state["model"], plan)
    if cfg.bitwise:
        from engine.options.bitwise import OrderedGradients

        passes = OrderedGradients(passes, state, plan)
    return passes


def open_run_folder(
    cfg: Config, world: World, checkpoint: Path | None, progress: Progress, total_steps: int
) -> tuple[Path, Any]:
    """The run folder, and the Reporter that writes there. Only the logging rank has a real one."""
    parent = checkpoint if checkpoint and is_new_branch(cfg, checkpoint) else None
    output_dir = Path(cfg.output_dir) if cfg.output_dir else None
    run_dir = run_on_rank(cfg.logger_rank, lambda: create_run_dir(output_dir))
    cfg.output_dir = str(run_dir)
    init_logger(run_dir, logger_rank=cfg.logger_rank, stdout_only=cfg.stdout_only, quiet=cfg.quiet)
    write_report(run_dir, world.is_logger, is_new_run=checkpoint is None)
    if not world.is_logger:
        return run_dir, NoOp()
    settings = settings_to_save(cfg)
    record_start(run_dir, settings, cfg.command)
    if parent is None:
        return run_dir, Reporter(run_dir, settings, progress.finished_step, total_steps, cfg.quiet)

    run = SavedRun(parent)
    reporter = Reporter(run_dir, settings, -1, total_steps, cfg.quiet)  # which keeps no rows
    reporter.inherit(row for row in run.rows if row["step"] <= progress.finished_step)
    copy_checkpoints(run, progress, run_dir / "checkpoints", str(cfg.branch_from))
    return run_dir, reporter


def create_guard(
    cfg: Config, state: dict[str, Stateful], progress: Progress, culprits: Culprits
) -> Guard:
    task = culprits.task
    changes_in = {
        "after_update": type(task).after_update is not Task.after_update,
        "joint_loss": isinstance(task, JointTask),
    }
    return Guard(cfg.nonfinite, state, progress, culprits, changes_in)


def create_saver(
    cfg: Config,
    guard: Guard,
    reference: Reference,
    reporter: Reporter,
    loaders: Loaders,
    eval_every: int,
    parallel: str,
) -> Saver:
    directory = Path(cfg.output_dir or "", "checkpoints")
    sharded = run_on_rank(cfg.logger_rank, lambda: _saves_shards(cfg, directory, guard, parallel))
    return Saver(
        directory,
        guard.state,
        guard.progress,
        settings_to_save(cfg),
        reporter,
        loaders,
        every_steps=cfg.save_every or min(eval_every, 1000),
        every_minutes=cfg.save_minutes,
        keep=cfg.keep_checkpoints,
        writer_rank=cfg.logger_rank,
        in_background=cfg.background_save and (sharded or parallel != "fsdp"),
        keep_every=cfg.keep_every,
        guard=guard,
        measure_reference=dict if cfg.check else reference.measure,
        sharded=sharded,
    )


def _saves_shards(cfg: Config, directory: Path, guard: Guard, parallel: str) -> bool:
    if cfg.checkpoint_format != "auto":
        return cfg.checkpoint_format == "sharded"
    earlier = list_checkpoints(directory)
    if earlier and "checkpoint_format" not in cfg.given:
        return "shards" in read_meta(earlier[-1])
    return parallel == "fsdp" and is_too_large_to_gather(guard.state)


def conclude_at_once(cfg: Config, world: World, progress: Progress) -> int:
    """For a start that finds nothing left to train."""
    if cfg.tracker.name != "none" and cfg.output_dir and world.is_logger:
        catch_up(cfg.tracker.name, cfg.tracker.project, Path(cfg.output_dir))
    log.info("%s has finished step %d. %s", cfg.output_dir, progress.step, progress.advice())
    if changes := describe_changes(cfg):
        log.warning("These changes therefore have no effect: %s", "; ".join(changes))
    return 0


def conclude(progress: Progress, last_step: int, stop: StopRequest, run_dir: Path) -> int:
    """Say how the run has ended, and give the exit status."""
    # No rank exits before the last write is done. A signal may have come in an evaluation.
    _, stop_signal, _ = agree_on_step(0, stop.received)
    if skipped := progress.history.skipped_updates:
        log.warning("%d update(s) were skipped, as their gradients were not finite.", skipped)
    if progress.outcome:
        best = progress.describe_best()
        log.info("%s: %s. The run is in %s", progress.outcome.capitalize(), best, run_dir)
        return 0
    log.info("Stopped at step %d. To go on: --output_dir %s", progress.step, run_dir)
    if stop_signal and progress.finished_step < last_step:
        return EXIT_STATUS[stop_signal]
    return 0
