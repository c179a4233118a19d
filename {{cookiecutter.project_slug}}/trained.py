"""Open a run's checkpoint as a task and a model, for evaluate.py, predict.py and export.py."""

import logging
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from config import Config
from tasks.base import Task, create_task
from utils.checkpoint import load_module, read_meta, read_states
from utils.distributed import World, init_training
from utils.errors import UsageError
from utils.logs import init_logger
from utils.precision import get_autocast
from utils.seeding import set_random_seed

log = logging.getLogger(__name__)


@dataclass
class Trained:
    folder: Path
    """The run's, or the checkpoint's if that was taken out of its run."""
    meta: dict[str, Any]
    task: Task
    model: nn.Module
    world: World
    autocast: Callable[[], AbstractContextManager[Any]]


def open_run(arguments: Namespace, cfg: Config, needs_data: bool = False) -> Trained:
    """The model is whole, on the device and in eval mode. Notes go to stderr."""
    world = init_training(
        cfg.device,
        deterministic=cfg.deterministic,
        tf32=cfg.tf32,
        dist_url=cfg.dist_url,
        timeout_minutes=cfg.timeout_minutes,
        num_threads=cfg.num_threads,
    )
    init_logger(stdout_only=True, quiet=cfg.quiet, mute_others=True, to_stderr=True)
    if needs_data:
        try:
            cfg.task.check()
        except UsageError as error:
            raise UsageError(f"{error} If it has moved, give its place as a flag.") from error
    elif world.world_size > 1:
        raise UsageError("this is for one process. Start it with plain python.")

    checkpoint: Path = arguments.checkpoint
    meta, saved = read_meta(checkpoint), read_states(checkpoint, mmap=True)
    weights = arguments.weights or ("ema" if "ema" in saved else "model")
    if weights not in saved:
        raise UsageError(f"{checkpoint} has no moving average, as the run had no --ema_decay.")
    log.info("Using %s%s", "the moving average in " if weights == "ema" else "", checkpoint)

    set_random_seed(cfg.seed)
    task = create_task(cfg.task)
    task.reopen(saved["task"])
    set_random_seed(cfg.seed)  # as train.py does, for what `setup` draws
    task.setup(world.device)
    model = task.build_model()
    load_module(model, saved[weights], f"the model in {checkpoint}")
    task.load_state_dict(saved["task"])

    # 16 bits were chosen for the GPU that trained, and are slow on a laptop's CPU.
    keeps_precision = world.device.type == "cuda" or "precision" in cfg.given
    autocast = get_autocast(
        precision=cfg.precision if keeps_precision else "fp32", device=world.device
    )
    folder = checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else checkpoint
    return Trained(folder, meta, task, model.to(world.device).eval(), world, autocast)
