"""Train a model, on one device or on many. `python train.py --help` lists the settings."""

from cli import describe_changes, read_command_line, settings_to_save
from utils.signals import EXIT_STATUS, StopRequest

if __name__ == "__main__":
    # Ahead of the slow imports: --help answers at once, and an early signal is not fatal.
    stop_request = StopRequest()
    config = read_command_line()

import logging
import math
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from config import Config
from preflight import check_run
from tasks.base import Task, choose_best_metric, create_task
from utils.background import BackgroundWriter
from utils.checkpoint import Stateful, check_finite, load_checkpoint, save_checkpoint
from utils.clipping import dispatch_clip_grad
from utils.data import SampleStream, plan_batches
from utils.distributed import NoOp, agree_on_step, distribute_bn, init_training, run_on_rank
from utils.ema import MovingAverage
from utils.errors import check_choice
from utils.evaluation import evaluate, preview
from utils.exits import run_and_exit
from utils.init import init_modules
from utils.loading import Loaders, Step, accumulate
from utils.logs import init_logger
from utils.metrics import Speedometer, WeightedAvgStats
from utils.modules import freeze_batch_norm, freeze_parts, set_dropout
from utils.optim import set_optim
from utils.parallel import choose_parallel, place_model, wrap_model
from utils.precision import get_autocast, get_loss_scaler, resolve_precision
from utils.profiling import get_profiler
from utils.reporting import Reporter, log_banner
from utils.resume import find_checkpoint
from utils.runs import create_run_dir, record_start
from utils.seeding import set_random_seed
from utils.summary import get_net_params, print_networks
from utils.weights import load_weights

log = logging.getLogger("train")


def build_model(cfg: Config, task: Task, resuming: bool) -> nn.Module:
    """The task's model, initialised and frozen as the settings say. Its recipe fills their gaps."""
    model = task.build_model().train()
    recipe = task.recipe(model, cfg.optimizer.name)
    cfg.optimizer.lr = cfg.optimizer.lr or recipe.lr
    cfg.optimizer.lr_scales = recipe.lr_scales(cfg.optimizer.lr) | cfg.optimizer.lr_scales
    cfg.batch_norm = recipe.batch_norm if cfg.batch_norm == "auto" else cfg.batch_norm

    if cfg.weight_init != "default":
        init_modules(map(model.get_submodule, recipe.untrained_parts), cfg.weight_init)
    if cfg.init_from and not resuming:
        load_weights(model, cfg.init_from)
    if cfg.dropout is not None:
        set_dropout(model, cfg.dropout)
    freeze_parts(model, cfg.freeze)
    if cfg.batch_norm == "frozen":
        freeze_batch_norm(model)
    return model


def main(cfg: Config, stop: StopRequest) -> int:
    # ---- Processes ----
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
    parallel, devices = choose_parallel(cfg.parallel, world.device)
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
    output_dir = Path(cfg.output_dir) if cfg.output_dir else None
    checkpoint, progress = run_on_rank(cfg.logger_rank, lambda: find_checkpoint(output_dir))

    # ---- Data ----
    set_random_seed(cfg.seed)  # the same on all ranks, so that they build the same task
    task = create_task(cfg.task)
    train_set, val_set = task.build_dataset("train"), task.build_dataset("val")
    progress.check_data({"train": task.fingerprint(train_set), "val": task.fingerprint(val_set)})
    best_metric, direction = choose_best_metric(task, cfg.best_metric)
    stream = SampleStream(lambda generator: task.epoch_indices(train_set, generator), cfg.seed)
    fill, skip = parallel == "fsdp", cfg.unreadable == "skip"
    loaders = Loaders(task.collate, world, cfg.seed, cfg.num_workers, fill, skip)
    steps = loaders.training(train_set, stream, plan, progress.position)
    eval_batch_size = cfg.eval_batch_size or plan.micro_batch_size
    val_loader = loaders.evaluation(val_set, eval_batch_size, one_batch=cfg.check)

    # ---- Length ----
    steps_left = stream.steps_until(cfg.epochs or 0, progress.position, plan.batch_size)
    total_steps = cfg.steps or progress.step + steps_left
    last_step = min(total_steps, cfg.stop_at or total_steps)
    eval_every = cfg.eval_every or max(1, round(stream.epoch_length / plan.batch_size))
    save_every = cfg.save_every or min(eval_every, 1000)
    if cfg.scheduler.warmup_steps is None:
        cfg.scheduler.warmup_steps = min(total_steps // 10, 2000)
    if cfg.eval_at_start and checkpoint is None:
        progress.pending_row = {}
    progress.judge(total_steps, cfg.patience)
    if progress.outcome or progress.finished_step >= last_step:
        limits = {"done": "--steps or --epochs", "stopped early": "--patience", None: "--stop_at"}
        more = limits[progress.outcome]
        log.info("%s has finished step %d. A larger %s goes on.", output_dir, progress.step, more)
        return 0

    # ---- Model and optimizer ----
    set_random_seed(cfg.seed)  # again: one rank may have drawn more, say to build a cache
    task.setup(world.device)
    model = build_model(cfg, task, resuming=checkpoint is not None)
    if world.is_logger and checkpoint is None:
        print_networks(model, task.example_input())
    ema = MovingAverage(model, cfg.ema_decay) if cfg.ema_decay else None
    if ema:
        place_model(ema.module, parallel, world.device)
    wrapped = wrap_model(
        model,
        parallel,
        device=world.device,
        sync_bn=cfg.batch_norm == "sync",
        find_unused_parameters=cfg.find_unused_parameters,
        compile=cfg.compile,
    )
    optimizer, scheduler = set_optim(
        model,
        **asdict(cfg.optimizer),
        batch_size=plan.batch_size,
        schedule=cfg.scheduler.name,
        total_steps=total_steps,
        warmup_steps=cfg.scheduler.warmup_steps,
        min_lr_ratio=cfg.scheduler.min_lr_ratio,
        decay_share=cfg.scheduler.decay_share,
    )
    precision = resolve_precision(cfg.precision, world.device)
    autocast = get_autocast(precision=precision, device=world.device)
    scaler = get_loss_scaler(precision=precision, device=world.device)
    parameters = [p for p in model.parameters() if p.requires_grad]
    losses, speed = WeightedAvgStats(), Speedometer(task.unit)

    # ---- What a checkpoint holds: add anything that has state_dict and load_state_dict ----
    state: dict[str, Stateful] = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": scaler,
        "task": task,
        "losses": losses,
        **({"ema": ema.module} if ema else {}),
    }
    if checkpoint:
        meta = load_checkpoint(checkpoint, state)
        if ema and "ema" not in meta["contents"]:
            ema.set(model)
        log.info("Resuming from %s", checkpoint)
    for change in describe_changes(cfg):
        log.warning("Changed setting %s", change)

    # ---- The run folder: made last, so that a mistake above leaves nothing behind ----
    run_dir = run_on_rank(cfg.logger_rank, lambda: create_run_dir(output_dir))
    init_logger(run_dir, logger_rank=cfg.logger_rank, stdout_only=cfg.stdout_only, quiet=cfg.quiet)
    reporter: Any = NoOp()
    banner = {
        "precision": precision,
        "batch": plan,
        "steps": f"{total_steps:,} ({stream.epoch_length / plan.batch_size:,.1f} an epoch)",
        "learning rate": f"{scheduler.base_lrs[0]:g}, {cfg.optimizer.name}, {cfg.scheduler.name}",
        "lr scales": cfg.optimizer.lr_scales,
        "parameters": f"{get_net_params(model, False):,} ({get_net_params(model):,} trainable)",
        "run folder": run_dir,
    }
    if world.is_logger:
        record_start(run_dir, settings_to_save(cfg))
        log_banner(world, parallel, banner)
        reporter = Reporter(
            run_dir, settings_to_save(cfg), progress.finished_step, total_steps, cfg.quiet
        )
    in_background = cfg.background_save and parallel != "fsdp"
    saved_step, saved_at, writer = progress.step, time.monotonic(), BackgroundWriter()

    def update(step: Step, counts: list[float], total_count: float) -> Tensor:
        """One optimizer step. The counts are this rank's micro-batches', and the whole step's."""
        for batch, count in zip(accumulate(wrapped, step), counts, strict=True):
            with autocast():
                loss, terms = task.loss(wrapped, batch, progress.step)
            # A sum over the step's count, never a mean of means. DDP divides by the ranks itself.
            scaler.scale(loss * (world.world_size / total_count if count else 0)).backward()
            if count:
                losses.add_sums({"loss": loss, **terms}, count)
        scaler.unscale_(optimizer)
        grad_norm = dispatch_clip_grad(parameters, cfg.clip.threshold, cfg.clip.mode)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        progress.step, progress.position = progress.step + 1, step.end_position
        if cfg.batch_norm in ("reduce", "broadcast"):
            distribute_bn(model, cfg.batch_norm)
        if ema:
            ema.update(model, progress.step)
        task.after_update(model, progress.step)
        return grad_norm

    def report(row: dict[str, float], with_evaluation: bool) -> None:
        """Log this step. If a signal cuts the evaluation short, the row waits for the resume."""
        evaluated = ema.module if ema else model
        result = evaluate(task, evaluated, val_loader, autocast, stop) if with_evaluation else None
        if with_evaluation and result is None:
            progress.pending_row = row
            return
        progress.pending_row, val = None, result.metrics if result else {}
        reporter.write(progress.step, progress.position / stream.epoch_length, row, val)
        if result:
            check_choice("best_metric, by the task's summarize():", best_metric, val)
            progress.record(best_metric, val[best_metric], direction)
            progress.judge(total_steps, cfg.patience)
            reporter.show(progress.step, preview(task, evaluated, autocast))
            reporter.show(progress.step, task.details(result.totals))
        if not math.isfinite(row.get("loss", 0)):
            check_finite(model, progress.step)
        speed.restart()

    def save() -> None:
        nonlocal saved_step, saved_at
        reporter.flush()
        progress.count_skipped(loaders.skipped)
        save_checkpoint(
            run_dir / "checkpoints",
            progress.step,
            state,
            {"progress": asdict(progress), "settings": settings_to_save(cfg)},
            best_step=progress.best_step,
            keep=cfg.keep_checkpoints,
            writer_rank=cfg.logger_rank,
            background=writer if in_background else None,
        )
        saved_step, saved_at = progress.step, time.monotonic()

    # ---- The loop ----
    profiler = get_profiler(cfg.profile, last_step - progress.step, run_dir, world)
    with reporter, writer, profiler:
        if progress.pending_row is not None:  # eval_at_start, or a stop cut an evaluation short
            report(progress.pending_row, with_evaluation=True)
            save()
        while progress.step < last_step and progress.pending_row is None and not progress.outcome:
            step = next(steps)
            counts = [batch.count_with(task.count) for batch in step.micro_batches]
            overdue = time.monotonic() - saved_at > 60 * (cfg.save_minutes or math.inf)
            total_count, stop_signal, overdue = agree_on_step(sum(counts), stop.received, overdue)
            if stop_signal:
                break
            if progress.step == 0 and world.is_logger:
                reporter.show(0, task.show_batch(step.micro_batches[0].data))
            lr = scheduler.get_last_lr()[0]
            grad_norm = update(step, counts, total_count)
            speed.add(plan.batch_size, total_count, step.wait_seconds)
            reporter.advance(progress.step)
            if in_background and world.is_logger:
                writer.reserve(state)

            evaluation_is_due = progress.step % eval_every == 0 or progress.step == total_steps
            if evaluation_is_due or progress.step % cfg.log_every == 0:
                row = losses.average_stats | {"lr": float(lr), "grad_norm": grad_norm.item()}
                row |= speed.read() | progress.count_skipped(loaders.skipped)
                losses.reset()
                report(row, evaluation_is_due)
            if progress.step % save_every == 0 or progress.step == progress.best_step or overdue:
                save()
            writer.check()
            profiler.step()
        if saved_step != progress.step:
            save()

    # No rank exits before the last write is done. A signal may have come in an evaluation.
    _, stop_signal, _ = agree_on_step(0, stop.received)
    if progress.outcome:
        best = progress.describe_best()
        log.info("%s: %s. The run is in %s", progress.outcome.capitalize(), best, run_dir)
        return 0
    log.info("Stopped at step %d. To go on: --output_dir %s", progress.step, run_dir)
    return EXIT_STATUS[stop_signal] if stop_signal and progress.finished_step < last_step else 0


if __name__ == "__main__":
    train = partial(main, stop=stop_request)
    run_and_exit(lambda: check_run(config, train) if config.check else train(config))
