"""For `--check`: the bytes of a model's weights, optimizer state and activations."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from config import Config
from engine.checks.fake_step import count_activation_bytes, count_optimizer_bytes
from engine.checks.probe import create_probe, start_task
from engine.loop.model import build_model, can_start_empty
from engine.process.hardware import Hardware
from engine.process.layout import count_shards, fit_batches, wants_bf16_gathers
from tasks.base import as_sum
from utils.frozen_base import frozen_base
from utils.modules import freeze_parts
from utils.optim import create_optimizer
from utils.precision import get_autocast
from utils.sharding import find_blocks


@dataclass
class Sizes:
    """In bytes, and before any sharding."""

    weights: int
    gradients: int
    optimizer: int
    moving_average: int
    checkpoint: int
    gathered: int
    """Under FSDP2: what is in no block, two blocks, and the gradients of those."""
    activations: int | None
    starts_empty: bool

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.moving_average


def find_sizes(cfg: Config, hardware: Hardware) -> Sizes:
    """With no whole model, if the task can do without."""
    task, datasets = start_task(cfg.task, "cpu", cfg.seed)
    model = build_model(task, "empty" if task.can_start_sharded() else "whole").train()
    freeze_parts(model, [] if cfg.unfreeze_at else cfg.freeze)

    precision = cfg.precision
    if precision == "auto":
        precision = "bf16" if uses_gpus(cfg, hardware) else "fp32"
    in_bf16 = cfg.parallel == "fsdp" and wants_bf16_gathers(cfg, precision)
    weights, gradients = _count_bytes(model)
    saved = gradients if frozen_base(model) else weights
    gathered = _count_gathered_bytes(model, in_bf16)

    def build_optimizer() -> Optimizer:
        settings = replace(cfg.optimizer, lr=1e-3)
        own = task.build_optimizer(model, settings)
        return own or create_optimizer(model, **asdict(settings), batch_size=cfg.batch_size)

    optimizer = _or_none(lambda: count_optimizer_bytes(model, build_optimizer))
    if optimizer is None:
        optimizer = 2 * gradients  # as AdamW's

    probe = create_probe(task, model, {"train": datasets["train"]})
    size = max(1, min(cfg.micro_batch_size, cfg.batch_size // hardware.processes))
    batch = task.collate([probe.sample("train", number) for number in range(size)])

    def compute_loss() -> Tensor:
        with get_autocast(precision=precision, device="cpu")():
            return as_sum(task.loss(model, batch, 0)[0], 1)

    dtype = torch.bfloat16 if in_bf16 else None
    new_gradients = 0  # after a first micro-batch they are there already, and so are DDP's buckets
    if not accumulates(cfg, hardware) and (cfg.parallel == "fsdp" or hardware.processes == 1):
        new_gradients = gradients // count_shards(cfg.shard_size, hardware.processes)
    return Sizes(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        moving_average=saved if cfg.ema_decay else 0,
        checkpoint=saved * (2 if cfg.ema_decay else 1) + optimizer,
        gathered=gathered,
        activations=_or_none(
            lambda: count_activation_bytes(model, compute_loss, dtype, new_gradients)
        ),
        starts_empty=cfg.parallel == "fsdp" and can_start_empty(cfg, task),
    )


def _or_none(count: Callable[[], int]) -> int | None:
    """Code that needs values fails on fake tensors. The trial run reports real faults."""
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it prints tracebacks
    try:
        return count()
    except Exception:
        return None


def _count_bytes(module: nn.Module) -> tuple[int, int]:
    """Of its weights, and of their gradients."""
    parameters = list(module.parameters())
    return sum(p.nbytes for p in parameters), sum(p.nbytes for p in parameters if p.requires_grad)


def _count_gathered_bytes(model: nn.Module, in_bf16: bool) -> int:
    blocks = [_count_bytes(block) for block in find_blocks(model)]
    block, block_gradients = max(blocks, default=(0, 0))
    weights, gradients = _count_bytes(model)
    rest = weights - sum(size for size, _ in blocks)
    rest_gradients = gradients - sum(size for _, size in blocks)
    share = 0.5 if in_bf16 else 1
    # FSDP2 copies gradients into a buffer of 32 bits to reduce them.
    buffer = max(block_gradients, rest_gradients)
    return int(share * (rest + 2 * block + rest_gradients + block_gradients)) + buffer


def uses_gpus(cfg: Config, hardware: Hardware) -> bool:
    return hardware.gpus > 0 and cfg.device != "cpu"


def accumulates(cfg: Config, hardware: Hardware) -> bool:
    return fit_batches(cfg, hardware.processes, 1).accumulation_steps > 1
