"""Open a run's checkpoint as a task and a model, for the other scripts and for notebooks."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from config import Config
from engine.after.command_line import read_settings
from engine.checks.changed_code import Reference
from engine.folder.saved_run import MOST_ATTEMPTS, hold_checkpoint
from engine.loop.model import can_start_empty, empty_model_is_enough, fill_model
from engine.settings.load import as_words, names_for_task
from tasks.base import Task, create_task
from utils.checkpoint import load_item, read_open_states
from utils.distributed import World, gather_objects, init_training, pick_device
from utils.errors import UsageError, check_choice
from utils.fsdp.checkpoint import check_together
from utils.fsdp.empty_models import keep_weights_on_disk
from utils.launcher import Launch, cpus_per_process
from utils.logs import init_logger
from utils.precision import get_autocast
from utils.seeding import preserve_rng, set_random_seed
from utils.sharding import is_shard, shard_model
from utils.storage.checkpoint_files import OpenCheckpoint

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
    raw_weights: dict[str, Any] | None = field(default=None, repr=False)
    """If the model holds the moving average. They stay on the disk until they are used."""


def load(path: Path | str, flags: Sequence[object] = (), weights: str | None = None) -> Trained:
    """A run's best checkpoint, or the one that `path` is, with `.model`, `.task` and `.config`.

    `flags` are train.py's, such as `["--device", "cpu"]`. `weights` is `model` or `ema`, and by
    default those that were evaluated.
    """
    checkpoint = hold_checkpoint(Path(os.path.expanduser(path)))
    cfg = read_settings(checkpoint, as_words(flags))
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
    checkpoint.check()
    with preserve_rng():
        return _restore(checkpoint, cfg, world, weights, partial(_build_whole, device=world.device))


def open_run(
    arguments: Namespace,
    cfg: Config,
    needs_data: bool = False,
    sharded: bool = False,
    scratch: Path | None = None,
) -> Trained:
    """The model is on the device and in eval mode, and whole unless `sharded`. Notes go to stderr.

    On the CPU, a sharded checkpoint's weights can stay in a file in the folder `scratch`.
    """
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
    checkpoint = _agree_on_checkpoint(arguments)
    check_together(checkpoint)
    build = partial(_build_whole, device=world.device)
    if sharded and world.world_size > 1:
        build = partial(_build_sharded, cfg=cfg, device=world.device)
    elif scratch:
        build = partial(_build_on_disk, cfg=cfg, meta=checkpoint.meta, folder=scratch)
    return _restore(checkpoint, cfg, world, arguments.weights, build)


def _build_whole(task: Task, device: torch.device) -> nn.Module:
    return task.build_model().to(device)


def _build_sharded(task: Task, cfg: Config, device: torch.device) -> nn.Module:
    starts_empty = can_start_empty(cfg, task, "fsdp")
    model = task.build_empty_model() if starts_empty else task.build_model()
    shard_model(model, device)
    if starts_empty:
        fill_model(task, model, resuming=True)
    return model


def _build_on_disk(task: Task, cfg: Config, meta: dict[str, Any], folder: Path) -> nn.Module:
    if not empty_model_is_enough(task, cfg, meta):
        return task.build_model()
    model = task.build_empty_model()
    try:
        keep_weights_on_disk(model, folder)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}.") from error
    return model


def _agree_on_checkpoint(arguments: Namespace) -> OpenCheckpoint:
    """Each rank has picked its own, and a live run may have saved a better one in between."""
    checkpoint = arguments.checkpoint
    for _ in range(MOST_ATTEMPTS):
        if len(set(gather_objects(checkpoint.meta["step"]))) == 1:
            return checkpoint
        checkpoint = hold_checkpoint(Path(os.path.expanduser(arguments.run)))
    raise UsageError(f"the processes see different checkpoints in {arguments.run}. Name one.")


def _restore(
    checkpoint: OpenCheckpoint,
    cfg: Config,
    world: World,
    weights: str | None,
    build: Callable[[Task], nn.Module],
) -> Trained:
    """From a checkpoint whose checksums have been tested."""
    folder, saved = checkpoint.folder, read_open_states(checkpoint, mmap=True, check=False)
    weights = weights or ("ema" if "ema" in saved else "model")
    check_choice("weights", weights, ["model", "ema"])
    if weights not in saved:
        raise UsageError(f"{folder} has no moving average, as the run had no --ema_decay.")
    log.info("Using %s%s", "the moving average in " if weights == "ema" else "", folder)

    set_random_seed(cfg.seed)
    task = create_task(cfg.task)
    task.reopen(saved["task"])
    set_random_seed(cfg.seed)  # as train.py does, for what `setup` draws
    task.setup(world.device)
    model = build(task).eval()
    load_item(model, saved["model"], f"the model in {folder}")
    load_item(task, saved["task"], f"the task in {folder}")
    for name, item in task.extra_state().items():
        if name not in saved:
            raise UsageError(
                f"{folder} holds no {name!r}, which the task's extra_state() names. Use the "
                "task as it was when it trained."
            )
        load_item(item, saved[name], f"the {name} in {folder}")
        if isinstance(item, nn.Module):
            item.eval()
    _check_model(checkpoint, cfg, Reference(task, model, {}))
    if weights == "ema":
        load_item(model, saved["ema"], f"the moving average in {folder}")

    # 16 bits were chosen for the GPU that trained, and are slow on a laptop's CPU.
    keeps_precision = world.device.type == "cuda" or "precision" in cfg.given
    autocast = get_autocast(
        precision=cfg.precision if keeps_precision else "fp32", device=world.device
    )
    run_dir = folder.parent.parent if folder.parent.name == "checkpoints" else folder
    raw_weights = saved["model"] if weights == "ema" else None
    return Trained(run_dir, checkpoint.meta, task, model, world, autocast, cfg, raw_weights)


def _check_model(checkpoint: OpenCheckpoint, cfg: Config, reference: Reference) -> None:
    change = reference.find_changes(checkpoint.meta.get("reference", {})).get("model")
    if not change:
        return
    what = f"since {checkpoint.folder} was saved, {change}."
    is_meant = any(name not in cfg.task.places() for name in names_for_task(cfg.given))
    if not (is_meant or cfg.accept_changes):
        raise UsageError(f"{what} Undo the change to the code, or go on with --accept_changes.")
    log.warning("The results are not those of the model that was trained: %s", what)


def find_changed_result(run: Trained, val_set: Any) -> str | None:
    """Whether a few samples of the first validation split still give what the checkpoint stored."""
    stored = run.meta.get("reference", {})
    if "val" not in stored:
        return None
    weights = None
    if run.raw_weights:  # the stored result is theirs
        weights = {
            key: value.clone() if is_shard(value) else value.to("cpu", copy=True)
            for key, value in run.model.state_dict().items()
        }
        load_item(run.model, run.raw_weights, "the model")
    changes = Reference(run.task, run.model, {"val": val_set}).find_changes({"val": stored["val"]})
    if weights:
        run.model.load_state_dict(weights)
    return changes.get("val")
