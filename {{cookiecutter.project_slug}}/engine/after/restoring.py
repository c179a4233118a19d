"""Open a run's checkpoint as a task and a model."""

import logging
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from config import Config
from engine.checks.changed_code import Reference
from engine.loop.model import build_model, can_start_empty, fill_model, finish_init
from engine.loop.task import create_task
from tasks.base import Task
from tasks.settings import names_for_task
from utils.checkpoint import load_item
from utils.distributed import World, init_training
from utils.errors import UsageError, check_choice
from utils.logs import init_logger
from utils.precision import get_autocast
from utils.seeding import set_random_seed
from utils.storage.open_checkpoint import OpenCheckpoint
from utils.storage.saved_states import check_together, read_states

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
    config: Config
    both_weights: dict[str, Any] | None = field(repr=False)
    """`model` and `ema`, if the model holds the latter. They stay on the disk until used."""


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
    check_together(arguments.checkpoint)
    return restore(arguments.checkpoint, cfg, world, arguments.weights, sharded, scratch)


def restore(
    checkpoint: OpenCheckpoint,
    cfg: Config,
    world: World,
    weights: str | None,
    sharded: bool = False,
    scratch: Path | None = None,
) -> Trained:
    """From a checkpoint whose checksums have been tested."""
    folder, saved = checkpoint.folder, read_states(checkpoint, check=False)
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
    if sharded and world.world_size > 1:
        model = _build_sharded(task, cfg, world.device)
    elif scratch and empty_model_is_enough(task, cfg, checkpoint.meta):
        model = _build_on_disk(task, scratch)
    else:
        model = build_model(task).to(world.device)
    made = finish_init(task, model, cfg.seed)
    model.eval()
    load_item(model, saved["model"], f"the model in {folder}")
    load_item(task, saved["task"], f"the task in {folder}")
    for name, item in {**made, **task.extra_state()}.items():
        if name not in saved:
            raise UsageError(f"{folder} holds no {name!r}. Use the task as it was when it trained.")
        load_item(item, saved[name], f"the {name} in {folder}")
        if isinstance(item, nn.Module):
            item.eval()
    _check_model(checkpoint, cfg, Reference(task, model, {}))
    if weights == "ema":
        load_item(model, saved["ema"], f"the moving average in {folder}")

    # 16 bits were chosen for the GPU that trained, and are slow on a laptop's CPU.
    keeps_precision = world.device.type == "cuda" or "precision" in cfg.given
    precision = cfg.precision if keeps_precision else "fp32"
    autocast = get_autocast(precision=precision, device=world.device)
    run_dir = folder.parent.parent if folder.parent.name == "checkpoints" else folder
    both = {name: saved[name] for name in ("model", "ema")} if weights == "ema" else None
    return Trained(run_dir, checkpoint.meta, task, model, world, autocast, cfg, both)


def _build_sharded(task: Task, cfg: Config, device: torch.device) -> nn.Module:
    from utils.fsdp.wrapping import shard_model

    starts_empty = can_start_empty(cfg, task)
    model = build_model(task, "empty" if starts_empty else "whole")
    shard_model(model, device)
    if starts_empty:
        fill_model(task, model, restoring=True)
    return model


def empty_model_is_enough(task: Task, cfg: Config, meta: Mapping[str, Any]) -> bool:
    """Whether a sharded checkpoint with this meta.json can fill one by itself."""
    return "shards" in meta and "base" not in meta and can_start_empty(cfg, task)


def _build_on_disk(task: Task, folder: Path) -> nn.Module:
    from utils.fsdp.empty_models import keep_weights_on_disk

    model = build_model(task, "empty")
    try:
        keep_weights_on_disk(model, folder)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}.") from error
    return model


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
    if run.both_weights:  # the stored result is that of the raw weights
        load_item(run.model, run.both_weights["model"], "the model")
    changes = Reference(run.task, run.model, {"val": val_set}).find_changes({"val": stored["val"]})
    if run.both_weights:
        load_item(run.model, run.both_weights["ema"], "the moving average")
    return changes.get("val")
