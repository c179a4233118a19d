"""A moving average of a model's weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .frozen_base import frozen_base
from .wrappers import local_part


class MovingAverage:
    """It copies the model into `module`, so make it before `wrap_model`.

    Like Adam's moments, it is corrected for its start: the weights before the first update have no
    part in it. `warmup` raises the decay slowly instead, as timm does.
    """

    def __init__(self, model: nn.Module, decay: float, warmup: bool = False) -> None:
        self.decay, self.warmup = decay, warmup
        base = frozen_base(model)
        self.of_the_base = base.keys if base else frozenset()  # shared, and never moved
        shared = {id(p): p for name, p in model.named_parameters() if name in self.of_the_base}
        self.module = copy.deepcopy(model, shared).eval()

    @torch.no_grad()
    def set(self, model: nn.Module) -> None:
        """Begin anew from the model's weights. Under FSDP2, that includes a frozen base."""
        if base := frozen_base(model):
            vars(self.module)["frozen_base"] = base
            for name in base.keys:
                self.module.get_parameter(name).copy_(model.get_parameter(name))
        self.module.load_state_dict(model.state_dict())

    def get_decay(self, step: int | None) -> float:
        """For the update of this number, counted from 1."""
        if step is None:
            return self.decay
        if self.warmup:
            return min(self.decay, 1 - max(1, step) ** (-2 / 3))
        return 1 - (1 - self.decay) / (1 - self.decay ** max(1, step))

    @torch.no_grad()
    def update(
        self, model: nn.Module, step: int | None = None, unless: Tensor | None = None
    ) -> None:
        """`unless` is a 0 or 1 on the device. With a 1, the average stays as it is."""
        share: Any = 1 - self.get_decay(step)
        averages, values = self._own_parameters(self.module), self._own_parameters(model)
        for (name, own), buffer in zip(self.module.named_buffers(), model.buffers(), strict=True):
            if name.endswith(("running_mean", "running_var")):
                averages.append(own)
                values.append(buffer)
            elif own.shape == buffer.shape:  # not a cache that has grown
                own.copy_(buffer)
        shares = share if unless is None else [share * (1 - unless)] * len(averages)
        torch._foreach_lerp_(averages, values, shares)

    def _own_parameters(self, model: nn.Module) -> list[Tensor]:
        named = model.named_parameters()
        return [local_part(value) for name, value in named if name not in self.of_the_base]
