"""Build a task's model: whole or, under FSDP2, empty until it has shards to fill."""

import copy
from typing import Any, Literal

from torch import nn

from config import Config
from tasks.base import Recipe, Task
from utils.errors import UsageError
from utils.frozen_base import frozen_base, note_digest
from utils.seeding import preserve_rng
from utils.settings import CLIP_THRESHOLDS, OPTIMIZER_DEFAULTS


def build_model(
    task: Task, building: Literal["whole", "empty", "shards"] = "whole", restoring: bool = False
) -> nn.Module:
    """`restoring` says that a checkpoint has the weights, so that none need be fetched."""
    task.building, task.is_restoring = building, restoring or building == "empty"
    try:
        return _build_empty(task) if building == "empty" else task.build_model()
    finally:
        del task.building, task.is_restoring  # a teacher that is built later does need weights


def _build_empty(task: Task) -> nn.Module:
    """It uses up no random numbers, so the shards get those of a plain start."""
    from utils.fsdp.empty_models import empty_parameters
    from utils.fsdp.first_weights import note_numbers

    try:
        with preserve_rng(), empty_parameters():
            return note_numbers(task.build_model())
    except (RuntimeError, TypeError) as error:
        error.add_note(
            "This model was being built empty. Skip what needs its weights' values when "
            'self.building == "empty", or say --sharded_start false.'
        )
        raise


def can_start_empty(cfg: Config, task: Task) -> bool:
    return cfg.sharded_start and task.can_start_sharded()


def fill_model(task: Task, model: nn.Module, restoring: bool) -> None:
    """Give an empty one the weights of a plain start, unless a checkpoint has them all."""
    from utils.fsdp.first_weights import fill_shards

    if restoring and not frozen_base(model):
        return
    twin = copy.copy(task)  # the task itself must not keep parts of this second model
    fill_shards(model, lambda: build_model(twin, "shards", restoring))
    if frozen_base(model):
        note_digest(model)


def finish_init(
    task: Task, model: nn.Module, seed: int, sharding: Any = None
) -> dict[str, nn.Module]:
    """Call the task's `after_init`, and give what that adds to a checkpoint."""
    if type(task).after_init is Task.after_init:
        return {}
    from engine.options.after_init import call_after_init

    made = call_after_init(task, model, seed, sharding)
    return {"after_init": made} if made.state_dict() else {}


def apply_recipe(cfg: Config, task: Task, model: nn.Module, total_steps: int) -> Recipe:
    """Fill the settings that are null with what the task recommends."""
    name, given_lr = cfg.optimizer.name, cfg.optimizer.lr
    recipe = task.recipe(model, "sgd" if name == "sgd" else "adamw")
    if name not in OPTIMIZER_DEFAULTS:
        from utils.optimizers.timm_optimizers import check_name

        check_name(name)
        if given_lr is None:
            raise UsageError(
                f"{name} has no default rate, so give --optimizer.lr. AdamW's would be "
                f"{recipe.lr:g} for this model."
            )
    lr = given_lr or recipe.lr * (recipe.muon_factor if name == "muon" else 1)
    cfg.optimizer.lr, cfg.optimizer.lr_scales = lr, recipe.lr_scales(lr) | cfg.optimizer.lr_scales
    cfg.clip.threshold = cfg.clip.threshold or CLIP_THRESHOLDS[cfg.clip.mode] or None
    if cfg.batch_norm == "auto":
        cfg.batch_norm = recipe.batch_norm
    if cfg.scheduler.warmup_steps is None:
        cfg.scheduler.warmup_steps = min(total_steps // 10, 2000)
    return recipe
