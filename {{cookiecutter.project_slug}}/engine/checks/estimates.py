"""For `--check`: the memory of each device and each host, and the time of a save, by arithmetic."""

import copy
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from config import Config
from engine.checks.fake_step import count_activation_bytes, count_optimizer_bytes
from engine.checks.probe import Probe
from engine.loop.model import can_start_empty
from engine.process.hardware import GIB, Hardware, this_machine
from tasks.base import create_task
from utils.files import synced_file
from utils.frozen_base import frozen_base
from utils.fsdp.checkpoint import LARGEST_WHOLE_BYTES
from utils.modules import freeze_parts
from utils.optim import create_optimizer
from utils.precision import get_autocast
from utils.seeding import set_random_seed
from utils.sharding import count_shards, find_blocks

log = logging.getLogger("estimates")

LIBRARY_BYTES = GIB // 2  # of each process, before it builds a model
GRACE_SECONDS = 30  # SLURM's default KillWait, from a preemption to the kill
MOST_BYTES_TO_TIME = 2**28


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
    set_random_seed(cfg.seed)
    task = create_task(copy.deepcopy(cfg.task))
    train_set: Any = task.build_dataset("train")
    task.setup(torch.device("cpu"))
    model = (task.build_empty_model() if task.can_start_sharded() else task.build_model()).train()
    freeze_parts(model, [] if cfg.unfreeze_at else cfg.freeze)

    precision = cfg.precision
    if precision == "auto":
        precision = "bf16" if uses_gpus(cfg, hardware) else "fp32"
    in_bf16 = cfg.parallel == "fsdp" and precision == "bf16" and cfg.gather_precision == "auto"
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

    probe = Probe(task, model, {"train": train_set})
    size = max(1, min(cfg.micro_batch_size, cfg.batch_size // hardware.processes))
    batch = task.collate([probe.sample("train", number % len(train_set)) for number in range(size)])

    def compute_loss() -> Tensor:
        with get_autocast(precision=precision, device="cpu")():
            return task.loss(model, batch, 0)[0]

    dtype = torch.bfloat16 if in_bf16 else None
    return Sizes(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        moving_average=saved if cfg.ema_decay else 0,
        checkpoint=saved * (2 if cfg.ema_decay else 1) + optimizer,
        gathered=gathered,
        activations=_or_none(lambda: count_activation_bytes(model, compute_loss, dtype)),
        starts_empty=can_start_empty(cfg, task, cfg.parallel),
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


def fits_here(sizes: Sizes, on_cpu: bool) -> bool:
    """Whether one process on this machine can train the whole model, save it and compare two."""
    here, to_save = this_machine(), sizes.checkpoint + 2 * sizes.weights
    if on_cpu or here.gpu_bytes is None:
        return sizes.state + to_save <= (here.host_bytes or 0)
    return sizes.state <= here.gpu_bytes and to_save <= (here.host_bytes or 0)


@dataclass
class Estimate:
    """For those settings on that hardware."""

    cfg: Config
    hardware: Hardware
    sizes: Sizes

    @property
    def is_fsdp(self) -> bool:
        return self.cfg.parallel == "fsdp"

    @property
    def saves_shards(self) -> bool:
        if self.cfg.checkpoint_format == "auto":
            return self.is_fsdp and self.sizes.checkpoint > LARGEST_WHOLE_BYTES
        return self.cfg.checkpoint_format == "sharded"

    @property
    def shards(self) -> int:
        return count_shards(self.cfg.shard_size, self.hardware.processes) if self.is_fsdp else 1

    def on_a_device(self) -> dict[str, int]:
        parts = {"weights, gradients and optimizer": self.sizes.state // self.shards}
        if self.is_fsdp:
            parts["gathered blocks"] = self.sizes.gathered
        elif self.hardware.processes > 1:
            parts["DDP's buckets"] = self.sizes.gradients
        return parts | {"activations": self.sizes.activations or 0}

    def on_a_host(self) -> dict[str, int]:
        """The fullest one, at the start or in a save."""
        sizes, tasks = self.sizes, self.hardware.tasks
        start = {"libraries": tasks * LIBRARY_BYTES}
        save = start.copy()
        if sizes.starts_empty:
            start["shards at the start"] = tasks * sizes.weights // self.shards
        else:
            start["whole models at the start"] = tasks * (sizes.weights + sizes.moving_average)
        if not uses_gpus(self.cfg, self.hardware):
            save["training"] = tasks * sum(self.on_a_device().values())
        if self.saves_shards and self.cfg.background_save:
            save["the copy to save"] = sizes.checkpoint // self.hardware.nodes
        elif not self.saves_shards and (self.cfg.background_save or self.is_fsdp):
            save["the copy to save"] = sizes.checkpoint
        return max(start, save, key=lambda parts: sum(parts.values()))

    def check_device(self) -> Iterator[str]:
        if self.sizes.activations is None:
            log.info("Activations are not counted, as the loss does not run on fake tensors.")
        if not uses_gpus(self.cfg, self.hardware):
            return
        need, limit = self.on_a_device(), self.hardware.gpu_bytes
        text = f"GPU needs about {_describe(need)}"
        if limit is None:
            log.info("Each %s. To compare, name its type, as in --gpus-per-node=h100:8.", text)
        elif sum(need.values()) <= limit:
            log.info("Each %s, and has at most %s.", text, _in_gib(limit))
        elif sum(need.values()) - need["activations"] <= limit:
            cure = "Lower --micro_batch_size, or recompute the activations."
            log.warning("Each %s, but has at most %s. %s", text, _in_gib(limit), cure)
        else:
            cure = "Shard over more GPUs." if self.is_fsdp else "Use --parallel fsdp on several."
            yield f"each {text}, but has at most {_in_gib(limit)}. {cure}"

    def check_host(self) -> Iterator[str]:
        need, limit, source = self.on_a_host(), self.hardware.host_bytes, self.hardware.source
        text = f"host needs about {_describe(need)}"
        if limit is None:
            log.info("A %s; %s names no amount.", text, source)
        elif sum(need.values()) <= limit:
            log.info("A %s, and %s gives it %s.", text, source, _in_gib(limit))
        else:
            yield f"a {text}, but {source} gives it {_in_gib(limit)}."

    def note_save_time(self, bytes_per_second: float) -> None:
        writers = self.hardware.nodes if self.saves_shards else 1
        seconds = self.sizes.checkpoint / writers / bytes_per_second
        log.info(
            "A %s checkpoint of %s takes about %.1f s, if %d node(s) write at the %.0f MB/s that "
            "this one just did.",
            *("sharded" if self.saves_shards else "whole", _in_gib(self.sizes.checkpoint)),
            *(seconds, writers, bytes_per_second / 1e6),
        )
        warning = self.hardware.warning_seconds
        # A signal may find one save under way, and the last one waits for that.
        if warning and 2 * seconds > warning:
            log.warning(
                "Two saves may outlast the %d s before the time limit, and the job would not be "
                "requeued. Raise the number in %s's --signal to %d or more.",
                *(warning, self.hardware.source, 3 * seconds),
            )
        if warning and seconds > GRACE_SECONDS:
            log.warning(
                "A save outlasts the %d s that SLURM gives a preempted job by default, so a "
                "preemption costs the steps since the last one. --save_minutes limits that.",
                GRACE_SECONDS,
            )


def time_the_disk(folder: Path, checkpoint_bytes: int) -> float:
    """Bytes a second, for one writer."""
    content = os.urandom(min(max(checkpoint_bytes, 2**20), MOST_BYTES_TO_TIME))
    with tempfile.TemporaryDirectory(prefix=".check-", dir=folder) as temporary:
        began = time.perf_counter()
        with synced_file(Path(temporary, "trial")) as file:
            file.write(content)
        return len(content) / (time.perf_counter() - began)


def _describe(parts: Mapping[str, int]) -> str:
    listed = "; ".join(f"{name} {size / GIB:,.1f}" for name, size in parts.items())
    return f"{_in_gib(sum(parts.values()))} ({listed})"


def _in_gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"
