"""Run a step's micro-batches, each under its own seed."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from config import Config
from engine.folder.progress import Progress
from engine.loop.evaluation import Autocast
from engine.loop.loading import Batch, Step
from tasks.base import JointTask
from utils.batch_norm import Passes, keep_statistics_in_step
from utils.data import BatchPlan
from utils.distributed import get_world_size
from utils.parallel import check_all_parameters_used
from utils.reading.transfer import to_device
from utils.seeding import seed_device


def choose_passes(
    cfg: Config, state: dict[str, Any], plan: BatchPlan, autocast: Autocast, progress: Progress
) -> Passes:
    """`plain_passes` or what stands in for it, in the order that one process would keep."""
    passes: Passes = plain_passes
    if isinstance(state["task"], JointTask):
        from engine.options.grad_cache import GradCache

        passes = GradCache(state["task"], autocast, progress, always_replays=cfg.bitwise)
    if cfg.batch_norm == "reduce" and (plan.world_size > 1 or cfg.bitwise):
        passes = keep_statistics_in_step(
            passes, state["model"], plan, lambda _, step, *__: step.passes
        )
    if cfg.bitwise:
        from engine.options.bitwise import OrderedGradients

        passes = OrderedGradients(passes, state, plan)
    return passes


def plain_passes(
    model: nn.Module, step: Step, counts: list[float], total_count: float
) -> Iterator[tuple[Any, float]]:
    """The usual way to a step's gradient: each micro-batch once, with its count."""
    return zip(accumulate(model, step), counts, strict=True)


def accumulate(model: nn.Module, step: Step) -> Iterator[Any]:
    """Yield the step's micro-batches on the device, for a forward and a backward pass each.

    Each runs under its own seed, and DDP sums the gradients only after this rank's last one.
    """
    for batch in step.micro_batches:
        context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if not batch.samples:
            context = preserve_buffers(model)
        elif isinstance(model, DistributedDataParallel) and batch is not step.micro_batches[-1]:
            context = model.no_sync()
        with context:
            yield start_pass(step, batch)
    check_all_parameters_used(model)
    # What the rest of the update draws is then the same on every rank.
    seed_device(step.device, step.seed, "update", step.end_position)


def start_pass(step: Step, batch: Batch) -> Any:
    """Seed the micro-batch's forward pass, and give its data on the device."""
    seed_device(step.device, step.seed, "run", batch.position)
    return batch.data if step.device.type == "cpu" else to_device(batch.data, step.device)


@contextlib.contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """For passes that must leave no trace in BatchNorm's statistics, such as a filler's."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, buffer in model.named_buffers():
            if name in before and before[name].shape == buffer.shape:
                buffer.data.copy_(before[name])  # through .data, as a graph may still hold it


def find_saved_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Each with its module and name. A bad batch spoils them in the forward pass already."""
    saved = model.state_dict()
    return {
        key: (module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if (key := f"{path}.{name}".removeprefix(".")) in saved
    }


def take_values_of_first_rank(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if get_world_size() > 1 else ():
        shared = tensor.detach().contiguous()
        dist.broadcast(shared, src=0)
        tensor.detach().copy_(shared)
