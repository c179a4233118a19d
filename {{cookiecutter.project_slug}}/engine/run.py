"""The bookkeeping of a run. train.py calls `Run` in this order, and `Run` hands on to the rooms."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from torch.optim import Optimizer

from config import Config
from engine.checks.changed_code import create_reference
from engine.checks.watch import Watch
from engine.folder.opening import conclude, conclude_at_once, open_run_folder
from engine.folder.reporting import log_banner
from engine.folder.resuming import find_start, restore_state
from engine.folder.revising import check_samples, note_changes, revise_progress
from engine.folder.saving import Saver, complete_state
from engine.folder.showing import as_number
from engine.loop.async_reads import send_to_host
from engine.loop.data import Data
from engine.loop.evaluation import Autocast, Evaluation, find_metric, preview
from engine.loop.find_bad_samples import BadSampleFinder
from engine.loop.loading import create_loaders, is_opened_stream
from engine.loop.model import apply_recipe, build_model, can_start_empty, fill_model, finish_init
from engine.loop.nonfinite import Guard
from engine.loop.passes import choose_passes, take_values_of_first_rank
from engine.loop.speed import Speedometer
from engine.loop.task import choose_best_metric
from engine.options.profiling import get_profiler
from engine.process.layout import choose_sharding, fit_batches
from tasks.base import Recipe, Task, as_sum
from utils.checkpoint import check_finite
from utils.distributed import NoOp, World, distribute_bn
from utils.errors import UsageError
from utils.logs import init_logger
from utils.parallel import choose_parallel, unwrap_model
from utils.runs.exits import agree_on_step
from utils.runs.signals import StopRequest
from utils.settings import usual_weight_decay


class Run:
    """Every rank makes the same calls."""

    def __init__(self, cfg: Config, world: World, stop: StopRequest) -> None:
        self.cfg, self.world, self.stop = cfg, world, stop
        init_logger(logger_rank=cfg.logger_rank, quiet=cfg.quiet, mute_others=True)
        mode = "bitwise" if cfg.bitwise else cfg.parallel
        self.parallel, devices = choose_parallel(mode, world.device)
        self.sharding = choose_sharding(cfg, world) if self.parallel == "fsdp" else None
        self.plan = fit_batches(cfg, world.world_size, devices)
        cfg.batch_size, cfg.micro_batch_size = self.plan.batch_size, self.plan.micro_batch_size
        self.checkpoint, self.progress = find_start(cfg)
        self.is_resumed = self.checkpoint is not None
        self.unfreezer: Any = NoOp()
        self.is_in_update = False

    # ---- Set-up ----

    def use_data(self, task: Task, train_set: Any, val_sets: dict[str, Any]) -> dict[str, Any]:
        """Settle the run's length, and give a loader for each validation split."""
        cfg, progress = self.cfg, self.progress
        self.task, self.best = task, choose_best_metric(task, cfg.best_metric)
        datasets = {"train": train_set, **val_sets}
        progress.check_data(task, datasets)
        check_samples(cfg, task, datasets, progress.history)
        loaders = create_loaders(cfg, task, self.world, sharded=self.parallel == "fsdp")
        self.data = Data(cfg, task, datasets, loaders, self.plan)
        self.total_steps = self.data.count_steps(progress)
        self.last_step = min(self.total_steps, cfg.stop_at or self.total_steps)
        if self.checkpoint:
            progress = revise_progress(cfg, self.checkpoint, progress, self.best, self.total_steps)
        elif cfg.eval_at_start:
            progress.request_evaluation()
        self.progress = progress
        is_over = progress.outcome or progress.finished_step >= self.last_step
        self.has_nothing_left = is_over and not progress.is_revised
        one_batch = bool(cfg.trial and cfg.trial.evaluates_one_batch)
        batch_size = cfg.eval_batch_size or self.plan.micro_batch_size
        return loaders.evaluation(self.data.val_sets, batch_size, one_batch)

    def build_model(self) -> tuple[nn.Module, Recipe]:
        self.starts_empty = self.parallel == "fsdp" and can_start_empty(self.cfg, self.task)
        model = build_model(self.task, "empty" if self.starts_empty else "whole", self.is_resumed)
        model.train()
        return model, apply_recipe(self.cfg, self.task, model, self.total_steps)

    def count_flops(self, model: nn.Module) -> None:
        self.speed = Speedometer(self.cfg, self.task, model, self.world.device, self.plan.replicas)

    def fill_shards(self, model: nn.Module) -> None:
        if self.starts_empty:
            fill_model(self.task, model, self.is_resumed)

    def load_first_weights(self, model: nn.Module) -> None:
        from engine.options.init_from import start_from_weights

        start_from_weights(self.cfg, self.task, model, self.data)

    def after_init(self, model: nn.Module) -> None:
        if self.parallel != "fsdp" and not self.is_resumed:
            # The first weights came after DDP's own broadcast, and adapt_weights may draw some.
            take_values_of_first_rank(model.parameters())
        self.made = finish_init(self.task, model, self.cfg.seed, self.sharding)

    def optimizer_of_task(self, model: nn.Module) -> Any:
        """None, unless the task builds its own. So it is with the scheduler."""
        optimizer = self.task.build_optimizer(model, self.cfg.optimizer)
        if optimizer is not None:
            from engine.options.own_optimizer import adopt_optimizer

            adopt_optimizer(self.cfg, optimizer, model)
        elif self.cfg.optimizer.weight_decay is None:
            self.cfg.optimizer.weight_decay = usual_weight_decay(self.cfg.optimizer.name)
        return optimizer

    def scheduler_of_task(self, optimizer: Optimizer) -> Any:
        scheduler = self.task.build_scheduler(optimizer, self.total_steps)
        if scheduler is None:
            return None
        from engine.options.own_scheduler import adopt_scheduler

        return adopt_scheduler(self.cfg, scheduler, optimizer, self.total_steps, self.best)

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        """Every checkpoint will hold `state`, and what the task adds to it."""
        cfg, data, model = self.cfg, self.data, state["model"]
        self.state = state
        if cfg.unfreeze_at:
            from engine.options.unfreezing import Unfreezer

            self.unfreezer = Unfreezer(cfg, model, self.parallel, self.step)
        state |= self.made
        if is_opened_stream(data.train_set):
            state["train_stream"] = data.order
            state["train_stream"].follow(self.progress, self.stop)
        complete_state(cfg, self.task, state)
        self.reference = create_reference(cfg, self.task, model, data.train_set, data.val_sets)
        if self.checkpoint:
            restore_state(self.checkpoint, state)
            note_changes(cfg, self.checkpoint, self.progress, self.reference)
        self.watch = Watch(cfg, state, data, is_new=not self.checkpoint)
        if not self.checkpoint:
            self.watch.before_first_step(self.total_steps)

    def compile(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        from engine.options.compiling import compile_loss

        model = self.state["model"]
        return compile_loss(loss, self.task, model, self.cfg.compile_mode, self.parallel)

    @contextlib.contextmanager
    def open(self, autocast: Autocast) -> Iterator[Guard]:
        """Make the run folder, and give the guard against gradients that are not finite."""
        cfg, state, progress, data = self.cfg, self.state, self.progress, self.data
        self.autocast, loaders = autocast, data.loaders
        self.steps = loaders.training(data.train_set, data.order, progress.position, self.step)
        self.passes = choose_passes(cfg, state, self.plan, autocast, progress)
        reporter = open_run_folder(cfg, self.world, self.checkpoint, progress, self.total_steps)
        reporter.cure_for_waiting = f"{loaders.cure_for_waiting()} {self.task.cure_for_waiting()}"
        if self.world.is_logger:
            log_banner(cfg, self.world, self.parallel, state, data, self.total_steps)
        finder = BadSampleFinder(self.task, state["model"], data, autocast)
        guard = Guard(state, progress, finder, stops=cfg.nonfinite == "stop")
        self.reporter, self.guard = reporter, guard
        self.saver = Saver(
            cfg, self.parallel, state, progress, data, guard, reporter, self.reference
        )
        self.profiler = get_profiler(cfg, self.last_step - self.step, self.world)
        self.speed.restart()
        with reporter, guard, self.saver, self.profiler, self.watch.watch_optimizers():
            yield guard

    # ---- In the loop ----

    @property
    def step(self) -> int:
        """The number of finished updates."""
        return self.progress.step

    @property
    def epoch(self) -> float:
        return self.data.order.epoch_at(self.progress.position)

    @property
    def evaluation_is_due(self) -> bool:
        return self.progress.owes_evaluation

    @property
    def evaluations_since_best(self) -> int:
        return self.progress.evaluations_since_best

    def log_evaluation(self, results: dict[str, Evaluation], model: nn.Module) -> float:
        """It returns the value of the metric that `best` follows."""
        progress, reporter, (metric, direction) = self.progress, self.reporter, self.best
        if unwrap_model(model) is not unwrap_model(self.state.get("ema", self.state["model"])):
            raise UsageError(
                "train.py evaluates another model than evaluate.py and export.py would take. They "
                "take state['ema'] or else state['model'], so put an averaged one in state['ema']."
            )
        self.watch.after_evaluation(self.step, progress.position)
        validation, examples = {split: result.metrics for split, result in results.items()}, {}
        for name, example in preview(self.task, model, self.autocast).items():
            if (number := as_number(name, example)) is None:
                examples[name] = example
            else:
                validation.setdefault("preview", {})[name] = number
        reporter.write(self.step, self.epoch, progress.finish_evaluation(), validation)
        score = find_metric(results, metric)
        progress.record(metric, score, direction)
        progress.judge(self.total_steps, self.cfg.patience)
        reporter.show(self.step, examples)
        for split, result in results.items():  # their plain values are for evaluate.py
            details = self.task.details(result.totals).items()
            shown = {name: value for name, value in details if isinstance(value, Image | str)}
            reporter.show(self.step, shown, split)
        self.speed.restart()
        return score

    @property
    def checkpoint_is_due(self) -> bool:
        return self.saver.is_due()

    def save_checkpoint(self) -> None:
        self.saver.save(self.watch.check_state)

    def begin_step(self) -> bool:
        """Load this rank's micro-batches. False, on all ranks, if the loop must end."""
        if self.step >= self.last_step or self.progress.outcome:
            return False
        self.current = next(self.steps)
        self.counts = [batch.count_with(self.task.count) for batch in self.current.micro_batches]
        self.total_count, stop_signal, self.saver.is_requested = agree_on_step(
            sum(self.counts), self.stop.received, self.saver.is_overdue()
        )
        if stop_signal:
            return False
        if self.step == 0 and self.world.is_logger:
            self.reporter.show(0, self.task.show_batch(self.current.micro_batches[0].data))
        self.lr = self.state["scheduler"].get_last_lr()[0]
        self.guard.begin(self.current)
        self.is_in_update = True
        return True

    def micro_batches(self, wrapped: nn.Module) -> Iterator[tuple[Any, float]]:
        """Each on the device, with the factor that makes its summed loss a part of a mean."""
        ranks = 1 if self.cfg.bitwise else self.world.world_size  # DDP and FSDP2 divide by it
        passes = self.passes(wrapped, self.current, self.counts, self.total_count)
        for (batch, count), loaded in zip(passes, self.current.micro_batches, strict=True):
            # One that counts 0 may still have a loss, as an image without objects does.
            self.count, self.is_filler = count, not loaded.samples
            yield batch, 0 if self.is_filler else ranks / (self.total_count or 1)
        if self.cfg.batch_norm == "broadcast":
            distribute_bn(self.state["model"], "broadcast")
        self.unfreezer.after_backward(self.step)
        self.watch.after_backward()

    def log_loss(self, loss: Any, terms: Mapping[str, Any]) -> Tensor:
        """Of the latest micro-batch, before `backward`. It returns the loss as a sum."""
        loss, sums = as_sum(loss, self.count), {k: as_sum(v, self.count) for k, v in terms.items()}
        if self.parallel == "dp" and loss.numel() > 1:
            raise UsageError(
                "under DataParallel, the model gave a loss for each GPU. Compute the loss from its "
                "outputs, or use scripts/torchrun.sh, or --parallel ddp for one GPU."
            )
        self.guard.add_loss({} if self.is_filler else {"loss": loss, **sums}, self.count)
        return loss

    def log(self, name: str, value: Any) -> None:
        """The logging rank's number, text, picture or histogram, as it is, under `train/name`."""
        position = self.current.end_position if self.is_in_update else self.progress.position
        epoch = self.data.order.epoch_at(position)
        self.reporter.note(self.step + self.is_in_update, epoch, name, value)

    def end_step(self, grad_norm: Tensor) -> None:
        step, samples = self.step + 1, self.current.end_position - self.progress.position
        self.progress.step, self.progress.position = step, self.current.end_position
        self.is_in_update = False
        self.unfreezer.after_update(step)
        self.watch.after_update()
        if self.cfg.trial:
            self.cfg.trial.after_update(step)
        self.speed.add(samples, self.total_count, self.current.wait_seconds)
        self.reporter.advance(step)
        self.profiler.step()
        evaluates = step % self.data.eval_every == 0 or step == self.total_steps
        if evaluates or step % self.cfg.log_every == 0:
            self._log_training(grad_norm, evaluates)
        self.saver.after_update()

    def _log_training(self, grad_norm: Tensor, evaluates: bool) -> None:
        """Unless an evaluation follows, it is written a step late, so that no GPU stands still."""
        step, epoch, lr, losses = self.step, self.epoch, self.lr, self.state["losses"]
        grad_norm, read_speed = send_to_host(grad_norm), self.speed.finish_lap()
        unreadable = set(self.data.loaders.skipped)

        def write() -> None:
            row = losses.average_stats | {"lr": float(lr), "grad_norm": grad_norm.item()}
            row |= read_speed() | self.progress.count_skipped(unreadable)
            losses.reset()
            if evaluates:  # a checkpoint may have to hold the row until then
                if self.world.is_logger:
                    row = self.reporter.with_notes(step, epoch, row)
                self.progress.request_evaluation(row)
            else:
                self.reporter.write(step, epoch, row, validation={})
            if not math.isfinite(row.get("loss", 0)):
                check_finite(self.state["model"], step)

        self.guard.when_settled(write)
        if evaluates:
            self.guard.settle()

    def conclude(self) -> int:
        """Say how the run has ended, and give the exit status."""
        if self.has_nothing_left:
            return conclude_at_once(self.cfg, self.world, self.progress)
        return conclude(self.cfg, self.progress, self.last_step, self.stop)
