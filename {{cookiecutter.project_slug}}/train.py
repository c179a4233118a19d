"""Train a model, on one device or on many. `python train.py --help` lists the settings."""

from engine.start import read_command_line, run_in_this_process, run_then_exit

if __name__ == "__main__":
    # Ahead of the slow imports: --help answers at once, and an early signal is not fatal.
    config, stop_request = read_command_line()

from collections.abc import Sequence
from dataclasses import asdict

from config import Config
from engine.loop.evaluation import evaluate_splits
from engine.loop.task import create_task
from engine.run import Run
from utils.clipping import dispatch_clip_grad
from utils.distributed import init_training
from utils.ema import MovingAverage
from utils.init import init_modules
from utils.modules import freeze_batch_norm, freeze_parts, set_dropout
from utils.optim import create_optimizer
from utils.parallel import place_model, wrap_model
from utils.precision import get_autocast, get_loss_scaler
from utils.runs.signals import StopRequest
from utils.schedulers import create_scheduler
from utils.seeding import preserve_rng, set_random_seed
from utils.summary import print_networks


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
    run = Run(cfg, world, stop)  # keeps the run folder, the step, the best result, and what is due

    # ---- Data ----
    set_random_seed(cfg.seed)  # the same on all ranks, so that they build the same task
    task = create_task(cfg.task)
    train_set = task.build_dataset("train")
    val_sets = {split: task.build_dataset(split) for split in task.validation_splits()}
    val_loaders = run.use_data(task, train_set, val_sets)
    if run.has_nothing_left:
        return run.conclude()

    # ---- Model ----
    set_random_seed(cfg.seed)  # again: one rank may have drawn more, say to build a cache
    task.setup(world.device)
    model, recipe = run.build_model()  # the task's; its recipe fills the settings that are null
    if cfg.dropout is not None:
        set_dropout(model, cfg.dropout)
    if not cfg.unfreeze_at:  # or else they are frozen later, once the optimizer has them
        freeze_parts(model, cfg.freeze)
    if cfg.batch_norm == "frozen":
        freeze_batch_norm(model)
    if world.is_logger and not run.is_resumed:
        with preserve_rng():  # all ranks must go on to draw the same first weights
            print_networks(model, task.example_input())
    run.count_flops(model)

    ema = None
    if cfg.ema_decay:
        ema = MovingAverage(model, cfg.ema_decay, cfg.ema_warmup)
        place_model(ema.module, run.parallel, world.device, run.sharding)
    wrapped = wrap_model(
        model,
        run.parallel,  # none, dp, ddp or fsdp
        device=world.device,
        sync_bn=cfg.batch_norm == "sync",
        find_unused_parameters=cfg.find_unused_parameters,
        sharding=run.sharding,
    )

    # ---- First weights ----
    run.fill_shards(model)  # under FSDP2 the model may have been built without any
    if cfg.weight_init != "default" and not run.is_resumed:
        init_modules(map(model.get_submodule, recipe.untrained_parts), cfg.weight_init)
    if cfg.init_from and not run.is_resumed:
        run.load_first_weights(model)  # and tests that they give the model that they came from
    run.after_init(model)  # the task's, which may copy a teacher

    # ---- Optimizer, schedule and precision ----
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = run.optimizer_of_task(model)
    if optimizer is None:
        optimizer = create_optimizer(model, **asdict(cfg.optimizer), batch_size=cfg.batch_size)
    scheduler = run.scheduler_of_task(optimizer)
    if scheduler is None:
        scheduler = create_scheduler(optimizer, run.total_steps, **asdict(cfg.scheduler))
    autocast = get_autocast(precision=cfg.precision, device=world.device)
    scaler = get_loss_scaler(precision=cfg.precision, device=world.device)

    # ---- What a checkpoint holds: add anything that has state_dict and load_state_dict ----
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    if ema:
        ema.set(model)
        state["ema"] = ema.module
    run.load_checkpoint(state)  # if there is one
    evaluated = ema.module if ema else model
    compute_loss = run.compile(task.loss) if cfg.compile else task.loss

    # ---- The loop. Its folder is made only now, so a mistake above leaves nothing behind ----
    with run.open(autocast) as guard:
        while True:
            if run.evaluation_is_due:  # also after a resume, if a signal cut one short
                results = evaluate_splits(task, evaluated, val_loaders, autocast, stop, cfg.bitwise)
                if results is None:  # a signal has come
                    break
                score = run.log_evaluation(results, evaluated)
                scheduler.after_evaluation(score, run.evaluations_since_best)

            if run.checkpoint_is_due:
                run.save_checkpoint()
            if not run.begin_step():  # at the last step, out of patience, or on a signal
                break

            # The loss is a sum. `share` makes the ranks' average gradient that of the step's mean.
            for batch, share in run.micro_batches(wrapped):
                with autocast():
                    loss, terms = compute_loss(wrapped, batch, run.step)
                loss = run.log_loss(loss, terms)  # which turns a Mean into a sum
                scaler.scale(loss * share).backward()

            scaler.unscale_(optimizer)
            grad_norm = dispatch_clip_grad(parameters, cfg.clip.threshold, cfg.clip.mode)
            guard.step(optimizer, grad_norm)  # as scaler.step, but it never applies a NaN
            guard.update()  # as scaler.update
            optimizer.zero_grad()
            scheduler.step()
            if ema:
                ema.update(model, run.step + 1, unless=guard.is_dropped)
            task.after_update(model, run.step + 1)
            run.end_step(grad_norm)

        run.save_checkpoint()
    return run.conclude()


def run(flags: Sequence[object] = ()) -> dict[str, float]:
    """Train from Python, as in `run(["--steps", 100])`, and return the last evaluation's row."""
    return run_in_this_process(main, flags)


if __name__ == "__main__":
    run_then_exit(main, config, stop_request)
