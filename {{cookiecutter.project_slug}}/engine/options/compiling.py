"""`--compile`: the task's loss, and with it the model that it calls, as one graph."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.nn.parallel import DistributedDataParallel

from tasks.base import JointTask, Task
from utils.distributed import get_rank
from utils.errors import UsageError
from utils.sharding import find_blocks

CACHE = Path(".compile_cache")
WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")

Loss = Callable[[nn.Module, Any, int], Any]


def compile_loss(loss: Loss, task: Task, model: nn.Module, mode: str, parallel: str) -> Loss:
    """What to call in place of `loss`.

    Unless the model is compiled alone or in blocks, evaluation is not: its sizes cost nothing.
    """
    if parallel == "dp":
        raise UsageError("--compile does not work with DataParallel. Use --parallel ddp.")
    # Both passes of a JointTask must draw the same, so its model has to be compiled for both.
    model_alone = isinstance(task, JointTask) or parallel == "fsdp"
    if mode in WITH_CUDA_GRAPHS and model_alone:
        raise UsageError(
            f"--compile_mode {mode} uses CUDA graphs, which work neither with --parallel fsdp nor "
            "with a JointTask. Use default or max-autotune-no-cudagraphs."
        )
    # torch's own cache is in /tmp, which a requeued job on another node does not find.
    is_chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR") not in (None, default_cache_dir())
    if not is_chosen and os.access(".", os.W_OK):
        # One for each rank, as a shared disk can show a file that another node is still writing.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE.absolute() / f"rank_{get_rank()}")
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # that is the setting tf32
    if model_alone:
        blocks = find_blocks(model) if parallel == "fsdp" else []  # no graph can span a gather
        for part in blocks or [model]:
            part.compile(mode=mode)  # in place, which keeps the state dict's keys clean
        return loss
    # Or a loss that reads `step` would be compiled again for its second value.
    torch.compiler.config.dynamic_sources = "L['step']"
    # torch runs a graph's first call under a check, for which nested ones compile twice.
    if hasattr(torch._functorch.config, "check_custom_op_aliasing"):
        torch._functorch.config.check_custom_op_aliasing = False
    return _CompiledLoss(model, loss, mode).call


class _CompiledLoss(nn.Module):
    """DDP cannot be traced, so it goes around the whole loss, in place of the model alone."""

    def __init__(self, model: nn.Module, loss: Loss, mode: str) -> None:
        super().__init__()
        self.model, self.loss = model, torch.compile(loss, mode=mode)
        self.mode, self.last_step = mode, -1

    def forward(self, batch: Any, step: int) -> Any:
        return self.loss(self.model, batch, step)

    def call(self, wrapped: nn.Module, batch: Any, step: int) -> Any:
        # CUDA graphs would take each micro-batch for a step, and overwrite the gradients so far.
        if self.mode in WITH_CUDA_GRAPHS and step != self.last_step:
            torch.compiler.cudagraph_mark_step_begin()
            self.last_step = step
        if not isinstance(wrapped, DistributedDataParallel):
            return self.loss(wrapped, batch, step)
        wrapped.module = self
        try:
            return wrapped(batch, step)
        finally:
            wrapped.module = self.model
