"""A moving average of a model's weights."""

import torch
from timm.utils import ModelEmaV3
from torch import nn

from utils.sharding import local_part


class MovingAverage(ModelEmaV3):
    """timm's, with its warm-up. It copies the model, so make it before `wrap_model`."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(model, decay, use_warmup=True)

    def apply_update_(self, model: nn.Module, decay: float) -> None:
        """Unlike timm's, it takes shards, moves tied weights once, and keeps a mask's infinity."""
        averages = list(map(local_part, self.module.parameters()))
        values = list(map(local_part, model.parameters()))
        for (name, own), buffer in zip(self.module.named_buffers(), model.buffers(), strict=True):
            if name.endswith(("running_mean", "running_var")):
                averages.append(own)
                values.append(buffer)
            elif own.shape == buffer.shape:  # not a cache that has grown
                own.copy_(buffer)
        torch._foreach_lerp_(averages, values, 1 - decay)
