"""Start under FSDP2 without the whole model: build it empty, shard it, and then fill the shards."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from config import Config
from tasks.base import Task
from utils.frozen_base import frozen_base, note_digest
from utils.fsdp.first_weights import fill_shards


def can_start_empty(cfg: Config, task: Task, parallel: str) -> bool:
    return parallel == "fsdp" and cfg.sharded_start and task.can_start_sharded()


def empty_model_is_enough(task: Task, cfg: Config, meta: Mapping[str, Any]) -> bool:
    """Whether a sharded checkpoint with this meta.json can fill one by itself."""
    return "shards" in meta and "base" not in meta and can_start_empty(cfg, task, "fsdp")


def fill_model(task: Task, model: nn.Module, resuming: bool) -> None:
    """With the weights of `task.build_model`, unless the checkpoint has them all."""
    if resuming and not frozen_base(model):
        return
    twin = copy.copy(task)  # the task itself must not keep parts of this second model
    twin.building = "shards"
    fill_shards(model, twin.build_model_to_restore if resuming else twin.build_model)
    if frozen_base(model):
        note_digest(model)
