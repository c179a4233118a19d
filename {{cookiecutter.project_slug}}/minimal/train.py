"""Train a model, on one device or on many. `python train.py --help` lists the settings."""

from utils.runs.signals import EXIT_STATUS, StopRequest

# Ahead of the slow imports, so that an early signal is not fatal.
stop = StopRequest(listen=__name__ == "__main__")

import logging
import math
import sys
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from utils import data
from utils.batch_norm import Passes, keep_statistics_in_step
from utils.checkpoint import load_checkpoint, save_checkpoint
from utils.clipping import dispatch_clip_grad
from utils.distributed import init_training, run_on_rank
from utils.errors import RunError
from utils.init import init_modules
from utils.logs import init_logger, init_tb_logger
from utils.metrics import WeightedAvgStats
from utils.optim import create_optimizer
from utils.parallel import check_all_parameters_used, choose_parallel, wrap_model
from utils.precision import get_autocast, get_loss_scaler
from utils.runs.checks import check_means, check_parameters, check_ranks_agree
from utils.runs.exits import agree_on_stop, run_and_exit
from utils.runs.folder import format_row
from utils.runs.starting import describe_recipe, open_run, read_settings
from utils.schedulers import create_scheduler
from utils.seeding import seed_device, set_random_seed
from utils.settings import Count, Index, NonNegative, Positive
from utils.summary import print_networks
from utils.wrappers import eval_mode

log = logging.getLogger("train")

# ---- Settings. A field is a flag. Those without a value here get theirs from this file ----

DEFAULTS = Path(__file__).parent / "configs/default.yaml"


@dataclass
class TaskConfig:
    model: str  # any of timm's
    image_size: Count | None  # None: the size that the model was made for


@dataclass
class OptimizerConfig:
    name: Literal["adamw", "sgd"]
    lr: Positive
    weight_decay: NonNegative | None = None  # None: 0.05 for AdamW, and 5e-4 for SGD


@dataclass
class SchedulerConfig:
    name: Literal["cosine", "linear", "quarter_cosine", "wsd", "constant"]
    warmup_steps: Index = 10


@dataclass
class ClipConfig:
    mode: Literal["norm", "value", "agc", "none"]
    threshold: Positive | None = None  # None: 1.0, and 0.02 for agc


@dataclass
class Config:
    task: TaskConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    clip: ClipConfig
    seed: Index
    batch_size: Count  # samples an update, over all processes
    micro_batch_size: Count  # samples a forward pass on one device
    weight_init: str
    parallel: Literal["auto", "ddp", "dp"]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    deterministic: bool  # on GPUs, an exact resume needs it
    epochs: Positive = 5
    steps: Count | None = None  # in place of epochs
    output_dir: str | None = None  # one that holds a run is resumed; None: a new runs/run_N
    stop_at: Count | None = None  # save and exit after this step
    log_every: Count = 10
    eval_every: Count | None = None  # None: each epoch
    save_every: Count = 1000  # an evaluation and a stop save too
    device: str = "auto"
    num_workers: Index | Literal["auto"] = "auto"


MAY_CHANGE_ON_RESUME = {"epochs", "steps", "output_dir", "stop_at"}
MAY_CHANGE_ON_RESUME |= {"log_every", "eval_every", "save_every"}
MAY_CHANGE_ON_RESUME |= {"device", "parallel", "precision", "deterministic", "num_workers"}

# ---- Data, model and loss ----

CLASSES = 8


@dataclass
class Stripes(Dataset[tuple[Tensor, int]]):
    """A sample to begin with: noisy stripes, whose direction is the class."""

    seeds: range
    size: int

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator = torch.Generator().manual_seed(self.seeds[index])
        label = index % CLASSES
        angle = math.pi * label / CLASSES
        x = torch.linspace(0, 20, self.size)
        phase = math.tau * torch.rand(3, 1, 1, generator=generator)
        image = torch.sin(x * math.cos(angle) + x[:, None] * math.sin(angle) + phase)
        return image + 2 * torch.randn(image.shape, generator=generator), label


def build_datasets(cfg: Config) -> tuple[Any, Any]:
    """For training, and for validation."""
    own_size: Any = timm.get_pretrained_cfg_value(cfg.task.model, "input_size")
    size = cfg.task.image_size or own_size[-1]
    return Stripes(range(2048), size), Stripes(range(2048, 2304), size)


def collate(samples: list[Any]) -> Any:
    return default_collate(samples)


def build_model(cfg: Config) -> nn.Module:
    """All that trains belongs in it, also a parameter of the loss."""
    return timm.create_model(cfg.task.model, num_classes=CLASSES)


def example_input(batch: Any) -> Any:
    """For the table of MACs. None: no table."""
    return batch[0]


def compute_metrics(model: nn.Module, batch: Any, device: torch.device) -> dict[str, Tensor]:
    """Means over the batch. Training lowers `loss`, and the others are only logged."""
    images, labels = (part.to(device, non_blocking=True) for part in batch)
    logits = model(images)
    top1 = (logits.argmax(1) == labels).float().mean()
    return {"loss": F.cross_entropy(logits, labels), "top1": top1}


# ---- Evaluation and the loop ----


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader[Any], device: torch.device) -> dict[str, float]:
    """The ranks share out the batches and pad nothing, so each sample counts once."""
    stats = WeightedAvgStats()
    for draw, batch in data.iterate(loader):
        seed_device(device, "evaluate", draw.position)
        metrics = compute_metrics(model, batch, device)
        weight = len(draw.indices)  # for a mean over tokens, their number
        stats.update({name: (mean, weight) for name, mean in metrics.items()})
    return stats.average_stats


def main(cfg: Config) -> int:
    world = init_training(cfg.device, deterministic=cfg.deterministic)
    device = world.device
    init_logger()

    set_random_seed(cfg.seed)  # the same on all ranks, so that they split the data alike
    train_set, val_set = build_datasets(cfg)
    stream = data.SampleStream(lambda rng: torch.randperm(len(train_set), generator=rng), cfg.seed)
    total_steps = cfg.steps or stream.steps_until(cfg.epochs, 0, cfg.batch_size)
    eval_every = cfg.eval_every or stream.steps_until(1, 0, cfg.batch_size)
    _, devices = choose_parallel(cfg.parallel, device)
    plan = data.BatchPlan(cfg.batch_size, cfg.micro_batch_size, world.world_size, devices)

    set_random_seed(cfg.seed)
    model = build_model(cfg)
    if not model.training:  # as from_pretrained leaves it; a frozen part keeps its mode
        model.train()
    if cfg.weight_init != "default":
        init_modules(model, cfg.weight_init)  # also over pretrained weights
    print_networks(model, example_input(collate([train_set[0]])))
    wrapped = wrap_model(model, cfg.parallel, device=device)
    optimizer = create_optimizer(model, **asdict(cfg.optimizer))
    scheduler = create_scheduler(optimizer, total_steps, **asdict(cfg.scheduler))
    autocast = get_autocast(precision=cfg.precision, device=device)
    scaler = get_loss_scaler(precision=cfg.precision, device=device)
    stats = WeightedAvgStats()
    with eval_mode(model):
        check_means(lambda samples: compute_metrics(model, collate(samples), device), train_set)

    # What a checkpoint holds. Add all else that changes in training, or a resume will reset it.
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state |= {"scaler": scaler, "stats": stats}
    recipe = describe_recipe(cfg, MAY_CHANGE_ON_RESUME)
    recipe["samples"] = f"{len(train_set)} and {len(val_set)}"
    run_dir, checkpoint = run_on_rank(0, lambda: open_run(cfg, recipe))
    step, best_step, best_loss = 0, None, math.inf
    if checkpoint:
        meta = load_checkpoint(checkpoint, state, check=False)  # open_run has tested it
        step, best_step, best_loss = meta["step"], meta["best_step"], meta["best_loss"]
    init_logger(run_dir)
    writer = init_tb_logger(run_dir / "tensorboard", purge_step=step + 1)
    log.info("%s is at step %d of %d. %s", run_dir, step, total_steps, cfg)

    # The step alone decides the samples and the random numbers, on any number of processes.
    workers = data.count_workers(cfg.num_workers, world)
    train_batches = data.SeededBatches(train_set, collate, (cfg.seed, "load"))
    train_draws = data.draw_batches(stream, plan, world.rank, step * cfg.batch_size)
    batches = data.iterate(data.create_loader(train_batches, train_draws, workers, device))
    val_batches = data.SeededBatches(val_set, collate, (cfg.seed, "load for evaluation"))
    val_draws = data.split_evaluation(
        len(val_set), cfg.micro_batch_size, world.rank, world.world_size
    )
    val_loader = data.create_loader(val_batches, val_draws, workers, device)
    passes = len(plan.passes(world.rank))
    micro_batches: Passes = partial(islice, batches, passes)  # each call gives one step's
    if world.world_size > 1:  # BatchNorm gets the running statistics of one process
        micro_batches = keep_statistics_in_step(micro_batches, model, plan)
    no_sync = getattr(wrapped, "no_sync", nullcontext)
    first_step, last_step = step, min(total_steps, cfg.stop_at or total_steps)
    stop_signal = agree_on_stop(stop)

    while step < last_step and not stop_signal:
        for turn, (draw, batch) in enumerate(micro_batches(), start=1):
            seed_device(device, cfg.seed, "run", draw.position)
            samples = len(draw.indices)
            share = samples * world.world_size / cfg.batch_size  # DDP divides by the ranks
            with no_sync() if turn < passes else nullcontext():
                with autocast():
                    metrics = compute_metrics(wrapped, batch, device)
                scaler.scale(metrics["loss"] * share).backward()
            stats.update({name: (mean, samples) for name, mean in metrics.items()})
        check_all_parameters_used(wrapped)
        if step == first_step:
            check_parameters(state)
        lr = optimizer.param_groups[0]["lr"]
        scaler.unscale_(optimizer)
        dispatch_clip_grad(model.parameters(), cfg.clip.threshold, cfg.clip.mode)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        step += 1

        row = {}
        evaluates = step % eval_every == 0 or step == total_steps
        if evaluates or step % cfg.log_every == 0:
            row = {f"train/{name}": mean for name, mean in stats.average_stats.items()}
            row["train/lr"] = lr
            stats.reset()
            if not math.isfinite(row["train/loss"]):
                raise RunError(f"step {step} has no finite loss. Try a lower --optimizer.lr.")
        if evaluates:
            with eval_mode(model), autocast():
                results = evaluate(model, val_loader, device)
            row |= {f"val/{name}": mean for name, mean in results.items()}
            if results["loss"] < best_loss:
                best_step, best_loss = step, results["loss"]
        if row and world.is_logger:
            log.info("step %d  %s", step, "  ".join(f"{k} {v:.4g}" for k, v in row.items()))
            for name, value in row.items():
                writer.add_scalar(name, value, step)
            with (run_dir / "metrics.jsonl").open("a", encoding="utf-8") as file:
                print(format_row(step, step * cfg.batch_size / len(train_set), row), file=file)

        stop_signal = agree_on_stop(stop)
        if evaluates or stop_signal or step % cfg.save_every == 0 or step == last_step:
            check_ranks_agree(state)
            writer.flush()
            meta = {"recipe": recipe, "best_step": best_step, "best_loss": best_loss}
            save_checkpoint(run_dir / "checkpoints", step, state, meta, best_step=best_step, keep=3)

    log.info("%s is at step %d of %d. The best is step %s.", run_dir, step, total_steps, best_step)
    return EXIT_STATUS[stop_signal] if stop_signal and step < last_step else 0


if __name__ == "__main__":
    run_and_exit(lambda: main(read_settings(Config, DEFAULTS, sys.argv[1:])))
