"""Open a run's checkpoint as a task and a model, for the other scripts and for notebooks."""

import copy
import logging
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from cli import as_words
from config import Config
from run_cli import open_checkpoint
from tasks.base import Task, create_task
from utils.checkpoint import load_module, read_meta, read_states
from utils.distributed import World, init_training, pick_device
from utils.errors import UsageError, check_choice
from utils.launcher import Launch, cpus_per_process
from utils.logs import init_logger
from utils.precision import get_autocast
from utils.seeding import preserve_rng, set_random_seed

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
    config: Config = field(default_factory=Config)


def load(path: Path | str, flags: Sequence[object] = (), weights: str | None = None) -> Trained:
    """A run's best checkpoint, or the one that `path` is, with `.model`, `.task` and `.config`.

    `flags` are train.py's, such as `["--device", "cpu"]`. `weights` is `model` or `ema`, and by
    default those that were evaluated.
    """
    checkpoint, cfg = open_checkpoint(path, as_words(flags))
    alone = Launch()
    world = World(
        rank=0,
        local_rank=0,
        world_size=1,
        local_world_size=1,
        nodes=1,
        device=pick_device(cfg.device, alone),
        logger_rank=0,
        cpus=cpus_per_process(alone),
    )
    with preserve_rng():
        return _restore(checkpoint, cfg, world, weights)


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
    return _restore(arguments.checkpoint, cfg, world, arguments.weights)


def _restore(checkpoint: Path, cfg: Config, world: World, weights: str | None) -> Trained:
    meta, saved = read_meta(checkpoint), read_states(checkpoint, mmap=True)
    weights = weights or ("ema" if "ema" in saved else "model")
    check_choice("weights", weights, ["model", "ema"])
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
    for name, item in task.extra_state().items():
        if name not in saved:
            raise UsageError(
                f"{checkpoint} holds no {name!r}, which the task's extra_state() names. Use the "
                "task as it was when it trained."
            )
        if isinstance(item, nn.Module):
            load_module(item, saved[name], f"the {name} in {checkpoint}")
            item.eval()
        else:
            item.load_state_dict(copy.deepcopy(saved[name]))  # so that nothing holds the file

    # 16 bits were chosen for the GPU that trained, and are slow on a laptop's CPU.
    keeps_precision = world.device.type == "cuda" or "precision" in cfg.given
    autocast = get_autocast(
        precision=cfg.precision if keeps_precision else "fp32", device=world.device
    )
    folder = checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else checkpoint
    return Trained(folder, meta, task, model.to(world.device).eval(), world, autocast, cfg)
