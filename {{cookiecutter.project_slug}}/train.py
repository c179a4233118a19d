"""Train a model, on one device or on many. `python train.py --help` lists the settings."""

from engine.settings.load import read_command_line, read_flags
from utils.signals import StopRequest

if __name__ == "__main__":
    # Ahead of the slow imports: --help answers at once, and an early signal is not fatal.
    stop_request = StopRequest()
    config = read_command_line()

import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from config import Config
from engine.checks.watch import Watch
from engine.folder.progress import Progress
from engine.folder.reporting import log_banner, read_last_evaluation
from engine.folder.resuming import create_reference, find_start, note_changes, revise_progress
from engine.loop.evaluation import evaluate_splits, find_metric, preview
from engine.loop.find_bad_samples import Culprits
from engine.loop.loading import Step
from engine.loop.model import can_start_empty, fill_model
from engine.loop.training_log import TrainingLog
from engine.options.init_from import load_weights
from engine.options.profiling import get_profiler
from engine.process.exits import run_and_exit
from engine.run import (
    choose_sharding,
    compile_task,
    conclude,
    conclude_at_once,
    create_guard,
    create_loaders,
    create_loss_average,
    create_saver,
    create_speedometer,
    keep_stream_order,
    open_run_folder,
    start_processes,
)
from tasks.base import Task, choose_best_metric, choose_passes, choose_recipe, create_task
from utils.batch_norm import explain_small_batches
from utils.checkpoint import Stateful, add_state, load_checkpoint
from utils.clipping import dispatch_clip_grad
from utils.data import SampleStream
from utils.distributed import agree_on_step, distribute_bn
from utils.init import init_modules
from utils.modules import freeze_batch_norm, freeze_parts, set_dropout
from utils.optim import create_optimizer, describe_rate
from utils.parallel import place_model, wrap_model
from utils.precision import get_autocast, get_loss_scaler, resolve_precision
from utils.schedulers import create_scheduler
from utils.seeding import set_random_seed
from utils.summary import get_net_params, print_networks

log = logging.getLogger("train")


def load_data(
    cfg: Config, task: Task, progress: Progress
) -> tuple[Any, SampleStream, dict[str, Any]]:
    """The training set, the order of its samples, and the validation sets by name."""
    train_set = task.build_dataset("train")
    val_sets = {split: task.build_dataset(split) for split in task.validation_splits()}
    datasets = {"train": train_set, **val_sets}
    progress.check_data({split: task.fingerprint(data) for split, data in datasets.items()})
    progress.history.data_before_folds = task.fingerprint_before_folds()
    stream = SampleStream(lambda generator: task.epoch_indices(train_set, generator), cfg.seed)
    if cfg.overfit:
        from engine.options.overfitting import keep_first_samples

        few, stream = keep_first_samples(train_set, stream, cfg.overfit)
        return few, stream, dict.fromkeys(val_sets, few)
    return train_set, stream, val_sets


def build_model(cfg: Config, task: Task, resuming: bool, empty: bool = False) -> nn.Module:
    """The task's model, initialised and frozen as the settings say. Its recipe fills their gaps."""
    if empty:
        model = task.build_empty_model()
    else:
        model = task.build_model_to_restore() if resuming else task.build_model()
    model.train()
    recipe = choose_recipe(task, model, cfg.optimizer.name, cfg.optimizer.lr)
    cfg.optimizer.lr = cfg.optimizer.lr or recipe.lr
    cfg.optimizer.lr_scales = recipe.lr_scales(cfg.optimizer.lr) | cfg.optimizer.lr_scales
    cfg.batch_norm = recipe.batch_norm if cfg.batch_norm == "auto" else cfg.batch_norm

    if not resuming and not empty:
        initialise(cfg, task, model)
    if cfg.dropout is not None:
        set_dropout(model, cfg.dropout)
    if not cfg.unfreeze_at:  # or else Unfreezer freezes them, once the optimizer has them
        freeze_parts(model, cfg.freeze)
    if cfg.batch_norm == "frozen":
        freeze_batch_norm(model)
    return model


def initialise(cfg: Config, task: Task, model: nn.Module) -> None:
    """Replace the model's own first weights, if the settings say so."""
    if cfg.weight_init != "default":
        recipe = choose_recipe(task, model, cfg.optimizer.name, cfg.optimizer.lr)
        init_modules(map(model.get_submodule, recipe.untrained_parts), cfg.weight_init)
    if cfg.init_from:
        load_weights(model, cfg.init_from, cfg.init_key, task.adapt_weights)


def build_optimizer_and_scheduler(
    cfg: Config, task: Task, model: nn.Module, total_steps: int
) -> tuple[Optimizer, Any]:
    """The task's own, or else those that the settings name."""
    optimizer = task.build_optimizer(model, cfg.optimizer)
    if optimizer is None:
        optimizer = create_optimizer(model, **asdict(cfg.optimizer), batch_size=cfg.batch_size)
    else:
        from engine.options.own_optimizer import adopt_optimizer

        adopt_optimizer(optimizer, model, cfg.optimizer, cfg.given)

    if cfg.scheduler.warmup_steps is None:
        cfg.scheduler.warmup_steps = min(total_steps // 10, 2000)
    scheduler = task.build_scheduler(optimizer, total_steps)
    if scheduler is not None:
        from engine.options.own_scheduler import adopt_scheduler

        best = choose_best_metric(task, cfg.best_metric)
        return optimizer, adopt_scheduler(scheduler, optimizer, total_steps, best, cfg.given)
    return optimizer, create_scheduler(optimizer, total_steps, **asdict(cfg.scheduler))


@explain_small_batches()
def main(cfg: Config, stop: StopRequest) -> int:
    # ---- Processes ----
    world, parallel, plan = start_processes(cfg)
    checkpoint, progress = find_start(cfg)

    # ---- Data ----
    set_random_seed(cfg.seed)  # the same on all ranks, so that they build the same task
    task = create_task(cfg.task)
    train_set, stream, val_sets = load_data(cfg, task, progress)
    best_metric, direction = choose_best_metric(task, cfg.best_metric)
    loaders = create_loaders(cfg, task, world, parallel)
    steps = loaders.training(train_set, stream, plan, progress.position)
    eval_batch_size = cfg.eval_batch_size or plan.micro_batch_size
    val_loaders = {
        split: loaders.evaluation(val_set, eval_batch_size, one_batch=cfg.check)
        for split, val_set in val_sets.items()
    }

    # ---- Length ----
    steps_left = stream.steps_until(cfg.epochs or 0, progress.position, plan.batch_size)
    total_steps = max(cfg.steps or 0, progress.step + steps_left)
    last_step = min(total_steps, cfg.stop_at or total_steps)
    steps_per_epoch = stream.epoch_length / plan.batch_size
    eval_every = cfg.eval_every or max(1, round(steps_per_epoch))
    if checkpoint:
        progress = revise_progress(cfg, checkpoint, progress, (best_metric, direction), total_steps)
    elif cfg.eval_at_start:
        progress.request_evaluation()
    if (progress.outcome or progress.finished_step >= last_step) and not progress.is_revised:
        return conclude_at_once(cfg, world, progress)

    # ---- Model and optimizer ----
    set_random_seed(cfg.seed)  # again: one rank may have drawn more, say to build a cache
    task.setup(world.device)
    resuming, starts_empty = checkpoint is not None, can_start_empty(cfg, task, parallel)
    model = build_model(cfg, task, resuming, starts_empty)
    if world.is_logger and not resuming:
        print_networks(model, task.example_input())
    precision = resolve_precision(cfg.precision, world.device)
    speed = create_speedometer(cfg, task, model, world.device, precision, plan)
    sharding = choose_sharding(cfg, world.device, precision)
    ema = None
    if cfg.ema_decay:
        from utils.ema import MovingAverage

        ema = MovingAverage(model, cfg.ema_decay)
        place_model(ema.module, parallel, world.device, sharding)
    evaluated = ema.module if ema else model
    wrapped = wrap_model(
        model,
        parallel,
        device=world.device,
        sync_bn=cfg.batch_norm == "sync",
        find_unused_parameters=cfg.find_unused_parameters,
        sharding=sharding,
    )
    if starts_empty:  # only now are there shards to hold the weights
        fill_model(task, model, resuming)
        if not resuming:
            initialise(cfg, task, model)
        if ema:
            ema.set(model)
    optimizer, scheduler = build_optimizer_and_scheduler(cfg, task, model, total_steps)
    parameters = [p for p in model.parameters() if p.requires_grad]
    unfreezer = None
    if cfg.unfreeze_at:
        from engine.options.unfreezing import Unfreezer

        unfreezer = Unfreezer(model, cfg.freeze, cfg.unfreeze_at, parallel, progress.step)
    autocast = get_autocast(precision=precision, device=world.device)
    scaler = get_loss_scaler(precision=precision, device=world.device)

    # ---- What a checkpoint holds: add anything that has state_dict and load_state_dict ----
    state: dict[str, Stateful] = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": scaler,
        "task": task,
        "losses": create_loss_average(cfg),
    }
    if ema:
        state["ema"] = ema.module
    add_state(state, task.extra_state())
    reference = create_reference(cfg, task, model, train_set, val_sets)
    if checkpoint:
        meta = load_checkpoint(checkpoint, state, check=False)  # find_start has tested it
        if ema and "ema" not in meta["contents"]:
            ema.set(model)
        log.info("Resuming from %s", checkpoint)
        note_changes(cfg, checkpoint, progress, reference)
    watch = Watch(task, state, enabled=not cfg.check)  # warns if the task breaks a rule
    watch.check_data(train_set)
    loss_of = compile_task(cfg, watch, train_set, parallel) if cfg.compile else task.loss
    passes = choose_passes(task, autocast, progress, cfg.bitwise)
    passes = keep_stream_order(cfg, passes, state, plan)
    ranks = 1 if cfg.bitwise else world.world_size  # what DDP and FSDP2 divide the gradient by

    # ---- The run folder: made last, so that a mistake above leaves nothing behind ----
    run_dir, reporter = open_run_folder(cfg, world, checkpoint, progress, total_steps)
    banner = {
        "precision": precision,
        "batch": plan,
        "steps": f"{total_steps:,} ({steps_per_epoch:,.1f} an epoch)",
        "learning rate": describe_rate(optimizer, scheduler, cfg.scheduler.name),
        "lr scales": cfg.optimizer.lr_scales,
        "parameters": f"{get_net_params(model, False):,} ({get_net_params(model):,} trainable)",
        "run folder": run_dir,
    }
    log_banner(world, parallel, banner)
    culprits = Culprits(task, model, train_set, stream, plan, loaders, autocast)
    guard = create_guard(cfg, state, progress, culprits)  # against gradients that are not finite
    saver = create_saver(cfg, guard, reference, reporter, loaders, eval_every, parallel)
    training_log = TrainingLog(guard, speed, loaders, reporter)
    reporter.cure_for_waiting = f"{loaders.cure_for_waiting()} {task.cure_for_waiting()}"

    def update(step: Step, counts: list[float], total_count: float) -> Tensor:
        """One optimizer step. The counts are this rank's micro-batches', and the whole step's."""
        guard.begin(step)
        for batch, count in passes(wrapped, step, counts, total_count):
            with autocast():
                loss, terms = loss_of(wrapped, batch, progress.step)
            watch.check_loss(loss, count)
            # A sum over the step's count, never a mean of means.
            scaler.scale(loss * (ranks / total_count if count else 0)).backward()
            guard.add_loss({"loss": loss, **terms}, count)
        if cfg.batch_norm == "broadcast":
            distribute_bn(model, cfg.batch_norm)
        if unfreezer:
            unfreezer.after_backward(progress.step)
        scaler.unscale_(optimizer)
        grad_norm = dispatch_clip_grad(parameters, cfg.clip.threshold, cfg.clip.mode)
        guard.step(optimizer, grad_norm)  # as scaler.step and scaler.update
        optimizer.zero_grad()
        scheduler.step()
        progress.step += 1
        progress.position = step.end_position
        if ema:
            ema.update(model, progress.step, unless=guard.is_dropped)
        task.after_update(model, progress.step)
        watch.check_state()
        return grad_norm

    # ---- The loop ----
    profiler = get_profiler(cfg.profile, last_step - progress.step, run_dir, world)
    epoch = progress.position / stream.epoch_length
    speed.restart()
    with reporter, guard, saver, profiler:
        while True:
            if progress.owes_evaluation:  # also after a resume, if a signal cut one short
                results = evaluate_splits(task, evaluated, val_loaders, autocast, stop, cfg.bitwise)
                if results is None:  # a signal cut it short
                    break
                watch.check_evaluation(evaluated, val_sets, eval_batch_size)
                train_metrics = progress.finish_evaluation()
                reporter.write_evaluation(progress.step, epoch, train_metrics, results)
                score = find_metric(results, best_metric)
                progress.record(best_metric, score, direction)
                progress.judge(total_steps, cfg.patience)
                scheduler.after_evaluation(score, progress.evaluations_since_best)
                reporter.show(progress.step, preview(task, evaluated, autocast))
                for split, result in results.items():
                    reporter.show(progress.step, task.details(result.totals), split)
                speed.restart()

            saver.save_if_due()
            if progress.step >= last_step or progress.outcome:
                break

            step = next(steps)
            counts = [batch.count_with(task.count) for batch in step.micro_batches]
            total_count, stop_signal, saver.is_requested = agree_on_step(
                sum(counts), stop.received, saver.is_overdue()
            )
            if stop_signal:
                break

            if progress.step == 0 and world.is_logger:
                reporter.show(0, task.show_batch(step.micro_batches[0].data))
            lr = scheduler.get_last_lr()[0]
            grad_norm = update(step, counts, total_count)
            epoch = progress.position / stream.epoch_length
            speed.add(plan.batch_size, total_count, step.wait_seconds)
            reporter.advance(progress.step)
            profiler.step()

            evaluation_is_due = progress.step % eval_every == 0 or progress.step == total_steps
            if evaluation_is_due or progress.step % cfg.log_every == 0:
                training_log.add_row(epoch, lr, grad_norm, with_evaluation=evaluation_is_due)
        saver.save()
    return conclude(progress, last_step, stop, run_dir)


def train_or_check(cfg: Config, stop: StopRequest) -> int:
    if cfg.check:
        from engine.checks.preflight import check_run

        return check_run(cfg, partial(main, stop=stop))
    return main(cfg, stop)


def run(flags: Sequence[object] = ()) -> dict[str, float]:
    """Train from Python, as in `run(["--steps", 100])`, and return the last evaluation's row."""
    from engine.process.in_process import borrowed_process

    cfg = read_flags(flags)
    with borrowed_process() as stop:
        train_or_check(cfg, stop)
    return read_last_evaluation(Path(cfg.output_dir)) if cfg.output_dir else {}


if __name__ == "__main__":
    run_and_exit(lambda: train_or_check(config, stop_request))
