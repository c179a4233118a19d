"""`--unfreeze_at`: the parts in `--freeze` join the training at a given step."""

import logging

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from config import Config
from utils.errors import UsageError
from utils.modules import get_params, get_part

log = logging.getLogger(__name__)


class Unfreezer:
    """Make it after the wrapper and the optimizer, which must know the parts from the start."""

    def __init__(self, cfg: Config, model: nn.Module, parallel: str, step: int) -> None:
        self.parts, self.unfreeze_at = cfg.freeze, cfg.unfreeze_at or 0
        # What is frozen for another reason stays so.
        self.parameters = [p for p in get_params(model, self.parts) if p.requires_grad]
        if len(self.parameters) == sum(p.requires_grad for p in model.parameters()):
            raise UsageError("every parameter is frozen, so there is nothing to train at first.")
        self.batch_norms: list[nn.Module] = []
        for part in (get_part(model, name) for name in self.parts):
            modules = part.modules() if isinstance(part, nn.Module) else []
            self.batch_norms += [m for m in modules if isinstance(m, _BatchNorm) and m.training]
        # DDP and FSDP2 expect a gradient for all that they wrapped, so there it is dropped later.
        self.skips_gradients = parallel not in ("ddp", "fsdp")
        if step < self.unfreeze_at:
            self._set_trainable(False)

    def after_backward(self, step: int) -> None:
        """`step` is the number of finished updates."""
        if step < self.unfreeze_at:
            for parameter in self.parameters:
                parameter.grad = None  # so the optimizer passes it over, weight decay included

    def after_update(self, step: int) -> None:
        if step == self.unfreeze_at:
            log.info("Training %s from step %d on.", ", ".join(self.parts), self.unfreeze_at)
            self._set_trainable(True)

    def _set_trainable(self, trainable: bool) -> None:
        for module in self.batch_norms:
            module.training = trainable
        if self.skips_gradients:
            for parameter in self.parameters:
                parameter.requires_grad_(trainable)
