"""For `--check`: the bytes of a model's weights, optimizer state and activations.

It makes a training step with fake tensors, which have shapes but no memory.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses import FakeTensorMode
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from config import Config
from engine.checks.probe import Probe, start_task, tensors_in
from engine.loop.data import open_dataset
from engine.loop.model import build_model, can_start_empty
from engine.process.hardware import Hardware
from engine.process.layout import count_shards, fit_batches, wants_bf16_gathers
from tasks.base import as_sum
from utils.frozen_base import frozen_base
from utils.fsdp.empty_models import replace_parameters
from utils.modules import freeze_parts
from utils.optim import create_optimizer
from utils.precision import get_autocast
from utils.sharding import find_blocks

logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it prints tracebacks


class Sizes:
    """In bytes, and before any sharding. It builds no whole model, if the task can do without."""

    def __init__(self, cfg: Config, hardware: Hardware) -> None:
        task, datasets = start_task(cfg.task, "cpu", cfg.seed)
        model = build_model(task, "empty" if task.can_start_sharded() else "whole").train()
        freeze_parts(model, [] if cfg.unfreeze_at else cfg.freeze)
        probe = Probe(task, model, {"train": open_dataset(datasets["train"], "train")})
        size = max(1, min(cfg.micro_batch_size, cfg.batch_size // hardware.processes))
        batch = task.collate([probe.sample("train", number) for number in range(size)])

        self.on_gpus = hardware.gpus > 0 and cfg.device != "cpu"
        self.accumulates = fit_batches(cfg, hardware.processes, 1).accumulation_steps > 1
        self.starts_empty = cfg.parallel == "fsdp" and can_start_empty(cfg, task)
        precision = cfg.precision
        if precision == "auto":
            precision = "bf16" if self.on_gpus else "fp32"
        in_bf16 = cfg.parallel == "fsdp" and wants_bf16_gathers(cfg, precision)

        self.weights, self.gradients = _count_bytes(model)
        self.gathered = _count_gathered_bytes(model, in_bf16)
        saved = self.gradients if frozen_base(model) else self.weights
        self.moving_average = saved if cfg.ema_decay else 0

        def build_optimizer() -> Optimizer:
            settings = replace(cfg.optimizer, lr=1e-3)
            own = task.build_optimizer(model, settings)
            return own or create_optimizer(model, **asdict(settings), batch_size=cfg.batch_size)

        def compute_loss() -> Tensor:
            with get_autocast(precision=precision, device="cpu")():
                return as_sum(task.loss(model, batch, 0)[0], 1)

        # Code that needs values fails on fake tensors. The trial run reports real faults.
        optimizer = 2 * self.gradients  # as AdamW's
        with contextlib.suppress(Exception):
            optimizer = count_optimizer_bytes(model, build_optimizer)
        self.state = self.weights + self.gradients + optimizer + self.moving_average
        self.checkpoint = saved + self.moving_average + optimizer

        new_gradients = 0  # after a first micro-batch they are there already, as DDP's buckets are
        if not self.accumulates and (cfg.parallel == "fsdp" or hardware.processes == 1):
            new_gradients = self.gradients // count_shards(cfg.shard_size, hardware.processes)
        dtype = torch.bfloat16 if in_bf16 else None
        self.activations: int | None = None
        with contextlib.suppress(Exception):
            self.activations = count_activation_bytes(model, compute_loss, dtype, new_gradients)


def _count_bytes(module: nn.Module) -> tuple[int, int]:
    """Of its weights, and of their gradients."""
    parameters = list(module.parameters())
    return sum(p.nbytes for p in parameters), sum(p.nbytes for p in parameters if p.requires_grad)


def _count_gathered_bytes(model: nn.Module, in_bf16: bool) -> int:
    """Under FSDP2: what is in no block, two blocks, and the gradients of those."""
    blocks = [_count_bytes(block) for block in find_blocks(model)]
    block, block_gradients = max(blocks, default=(0, 0))
    weights, gradients = _count_bytes(model)
    rest = weights - sum(size for size, _ in blocks)
    rest_gradients = gradients - sum(size for _, size in blocks)
    share = 0.5 if in_bf16 else 1
    # FSDP2 copies gradients into a buffer of 32 bits to reduce them.
    buffer = max(block_gradients, rest_gradients)
    return int(share * (rest + 2 * block + rest_gradients + block_gradients)) + buffer


def count_activation_bytes(
    model: nn.Module,
    compute_loss: Callable[[], Tensor],
    dtype: torch.dtype | None = None,
    new_gradient_bytes: int = 0,
) -> int:
    """The peak of a forward and a backward pass, without the weights and their gradients.

    Gradients that this pass makes, `new_gradient_bytes` in all, take the room of freed activations.
    It spoils the model. A loss that looks at values, as `item` and `nonzero` do, raises an error.
    """
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    memory = _PeakMemory()

    def keep_gradient(parameter: Tensor) -> None:
        parameter.grad = None
        memory.add(new_gradient_bytes * parameter.numel() // trained)

    with FakeTensorMode(allow_non_fake_inputs=True):
        _fake_the_weights(model, dtype)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(keep_gradient)
        with memory:
            compute_loss().backward()
    return max(0, memory.peak - new_gradient_bytes)


def count_optimizer_bytes(model: nn.Module, build_optimizer: Callable[[], Optimizer]) -> int:
    """Of its state after an update. It spoils the model."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        _fake_the_weights(model)
        optimizer = build_optimizer()
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        optimizer.step()
    return sum(tensor.nbytes for tensor in tensors_in(list(optimizer.state.values())))


def _fake_the_weights(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    def fake(parameter: nn.Parameter) -> nn.Parameter:
        own_dtype = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        return nn.Parameter(torch.empty(parameter.shape, dtype=own_dtype), parameter.requires_grad)

    replace_parameters(model, {parameter: fake(parameter) for parameter in model.parameters()})


class _PeakMemory(TorchDispatchMode):
    """Of the tensors that are made in its block."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = weakref.WeakSet[UntypedStorage]()
        self.now = self.peak = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen.update(tensor.untyped_storage() for tensor in tensors_in([args, kwargs]))
        result = operation(*args, **kwargs or {})
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
