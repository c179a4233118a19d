"""How the settings fit a number of processes. A run and `--check` go by the same rules."""

from pathlib import Path
from typing import Any

from config import Config
from engine.loop.task import plans_batches
from engine.process.batch_sizes import plan_batches
from utils.data import BatchPlan
from utils.distributed import World
from utils.errors import UsageError
from utils.precision import resolve_precision
from utils.storage.checkpoint_files import list_checkpoints, read_meta

LARGEST_WHOLE_BYTES = 2e9  # gathering and writing that stops training for a few seconds


class _AnySizes(BatchPlan):
    def __post_init__(self) -> None:
        """A task that plans its batches has no use for sizes that fit."""


def fit_batches(cfg: Config, processes: int, devices_per_process: int) -> BatchPlan:
    try:
        return plan_batches(
            cfg.batch_size,
            cfg.micro_batch_size,
            processes,
            accumulation_steps=cfg.accumulation_steps,
            devices_per_process=devices_per_process,
            given=cfg.given,
            even=cfg.batch_norm == "sync",
        )
    except UsageError:
        if not plans_batches(cfg.task.name):
            raise
    return _AnySizes(cfg.batch_size, cfg.micro_batch_size, processes, devices_per_process)


def count_shards(shard_size: int | None, processes: int) -> int:
    """Into how many each tensor is cut. Fewer processes than `shard_size` form one group."""
    size = min(shard_size or processes, processes)
    if processes % size:
        raise UsageError(
            f"{processes} processes cannot form groups of --shard_size {size}. Give one that "
            "divides their number, or null to shard over all of them."
        )
    return size


def wants_bf16_gathers(cfg: Config, precision: str) -> bool:
    return precision == "bf16" and cfg.gather_precision == "auto"


def choose_sharding(cfg: Config, world: World) -> Any:
    from utils.fsdp.wrapping import Sharding

    size = count_shards(cfg.shard_size, world.world_size)
    precision = resolve_precision(cfg.precision, world.device)
    return Sharding(world.device, size, wants_bf16_gathers(cfg, precision))


def saves_shards(cfg: Config, parallel: str, checkpoint_bytes: int) -> bool:
    if cfg.checkpoint_format != "auto":
        return cfg.checkpoint_format == "sharded"
    earlier = list_checkpoints(Path(cfg.output_dir, "checkpoints")) if cfg.output_dir else []
    if earlier and "checkpoint_format" not in cfg.given:
        return "shards" in read_meta(earlier[-1])
    return parallel == "fsdp" and checkpoint_bytes > LARGEST_WHOLE_BYTES
