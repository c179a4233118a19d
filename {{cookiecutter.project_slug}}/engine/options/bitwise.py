"""`--bitwise`: the same bits on any number of processes.

A micro-batch gives the same numbers wherever it runs. What differs is the order in which they are
added up, so here every sum takes them in the stream's order, as one process does.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from config import Config
from engine.loop.loading import Step
from engine.loop.passes import take_values_of_first_rank
from engine.process.batch_sizes import plan_batches
from utils.batch_norm import Passes, find_batch_norms, find_norms
from utils.data import BatchPlan
from utils.distributed import gather_objects, reduce_tensor
from utils.errors import UsageError
from utils.metrics import Number, WeightedAvgStats

log = logging.getLogger(__name__)

STEPS_BETWEEN_CHECKS = 16


def fix_settings(cfg: Config) -> None:
    """Refuse those that cannot keep the bits, and settle those that would follow the machine."""
    obstacles = {
        f"--parallel {cfg.parallel}, which sums in its own order": cfg.parallel in ("dp", "fsdp"),
        "--batch_norm sync, which spans all processes": cfg.batch_norm == "sync",
        "--batch_norm broadcast, which hears one process alone": cfg.batch_norm == "broadcast",
        "--compile, whose kernels depend on timings and on the shapes seen so far": cfg.compile,
        "--accumulation_steps, which ties the batch sizes to the processes": cfg.accumulation_steps,
    }
    if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
        raise UsageError(f"--bitwise does not work with {'; or with '.join(found)}.")
    if cfg.num_threads == "auto":
        cfg.num_threads = 1
    if cfg.saved.get("bitwise") and cfg.num_threads != cfg.saved["num_threads"]:
        raise UsageError(
            f"this --bitwise run has --num_threads {cfg.saved['num_threads']}, and another number "
            "would change its bits. Leave that out, or add --bitwise false."
        )
    cfg.deterministic = True
    alone = plan_batches(cfg.batch_size, cfg.micro_batch_size, given=cfg.given)
    cfg.micro_batch_size = alone.micro_batch_size
    cfg.given |= {"batch_size", "micro_batch_size"}  # so that more processes do not shrink it
    cfg.eval_batch_size = cfg.eval_batch_size or cfg.micro_batch_size


class OrderedGradients:
    """Stands in for `passes` and for DDP, and leaves the whole step's gradient in each `.grad`.

    Each rank adds up one slice of the gradient. After every turn of micro-batches, it gets that
    slice from all ranks, and adds them one by one.
    """

    def __init__(self, passes: Passes, state: Mapping[str, Any], plan: BatchPlan) -> None:
        for name, item in state.items():
            if isinstance(item, Optimizer) and name != "optimizer":
                raise UsageError(f"--bitwise sums for one optimizer alone, and not for {name!r}.")
        self.passes, self.plan, self.model = passes, plan, state["model"]
        optimized = {p for group in state["optimizer"].param_groups for p in group["params"]}
        self.parameters = [p for p in self.model.parameters() if p.requires_grad or p in optimized]
        self.state, self.steps = state, 0
        self.warned: set[str] = set()
        take_values_of_first_rank(self.model.buffers())  # as DDP would

        sizes = [p.numel() for p in self.parameters]
        self.slice_size = math.ceil(sum(sizes) / plan.world_size)
        dtype = torch.float32
        for parameter in self.parameters:
            dtype = torch.promote_types(dtype, parameter.dtype)
        device = self.parameters[0].device
        self.flat = torch.zeros(self.slice_size * plan.world_size, dtype=dtype, device=device)
        # With each parameter's own strides, as fused optimizers need.
        self.views = [
            part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for part, p in zip(self.flat[: sum(sizes)].split(sizes), self.parameters, strict=True)
        ]

    def __call__(
        self, model: nn.Module, step: Step, counts: list[float], total_count: float
    ) -> Iterator[Any]:
        # The step's total is a 64-bit sum, which is exact for these.
        if not all(float(n).is_integer() or float(np.float32(n)) == n for n in counts):
            raise UsageError("--bitwise needs the task's count() as a whole number or a float32.")
        is_checked = self.steps < 2 or self.steps % STEPS_BETWEEN_CHECKS == 0
        before = _sum_up_tensors(self.state) if is_checked else None
        self.has_gradient = [False] * len(self.parameters)
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is view:  # after zero_grad(set_to_none=False)
                parameter.grad = None
        self.flat.zero_()
        passes = self.passes(model, step, counts, total_count)
        if self.plan.world_size == 1:
            for item in passes:
                yield item
                self._take_gradients()
        else:
            yield from self._share_out(passes, step.passes)

        anywhere = reduce_tensor(torch.tensor(self.has_gradient), "or").tolist()
        for parameter, view, has_one in zip(self.parameters, self.views, anywhere, strict=True):
            parameter.grad = view.to(parameter.dtype) if has_one else None
        if before is not None:
            self._check_unchanged(before)
        self.steps += 1

    def _check_unchanged(self, before: Mapping[str, str]) -> None:
        """What the passes change depends on which of them a rank has run."""
        own = [name for name, now in _sum_up_tensors(self.state).items() if now != before.get(name)]
        for name in dict.fromkeys(name for names in gather_objects(own) for name in names):
            part, _, key = name.partition(".")
            if key in self.state[part].state_dict():
                raise UsageError(
                    f"--bitwise does not work with {name}, which a forward pass changes. Change it "
                    "in the task's after_update(), or keep its layer in eval mode."
                )
            if self.steps and name not in self.warned:  # the first step may fill a cache
                log.warning("A forward pass changes %s. The bits hold only if it is a cache.", name)
                self.warned.add(name)

    def _take_gradients(self) -> None:
        """Move them from the parameters into `flat`."""
        views, gradients = [], []
        for place, parameter in enumerate(self.parameters):
            if parameter.grad is None:
                continue
            if parameter.grad.is_sparse:
                raise UsageError("--bitwise does not work with sparse gradients. Use sparse=False.")
            views.append(self.views[place])
            gradients.append(parameter.grad)
            parameter.grad, self.has_gradient[place] = None, True
        if views:
            torch._foreach_add_(views, gradients)

    def _share_out(self, passes: Iterator[Any], total: int) -> Iterator[Any]:
        ranks = self.plan.world_size
        own_slice = self.flat.new_zeros(self.slice_size)
        for first in range(0, total, ranks):
            if first + dist.get_rank() < max(total, ranks):  # all have one, if only a filler
                yield next(passes)
                self._take_gradients()
            received = torch.empty_like(self.flat)
            dist.all_to_all_single(received, self.flat)
            for part in received.view(ranks, -1)[: total - first]:
                own_slice += part
            del received, part  # before the next pass needs the memory
            self.flat.zero_()
        next(passes, None)  # lets it do what follows the last pass
        dist.all_gather(list(self.flat.view(ranks, -1)), own_slice)


def _sum_up_tensors(state: Mapping[str, Any]) -> dict[str, str]:
    """The model's but for BatchNorm's statistics, and the statistics of a teacher or the like."""
    sums = {}
    for part, module in state.items():
        if not isinstance(module, nn.Module):
            continue
        if part == "model":
            replayed = {buffer for norm in find_batch_norms(module) for buffer in norm.buffers()}
            watched = {*module.parameters(), *module.buffers()} - replayed
        else:
            watched = {buffer for norm in find_norms(module) for buffer in norm.buffers()}
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if tensor in watched:
                values = tensor.cpu() if tensor.is_mps else tensor  # which has no float64
                total = values.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float64))
                sums[f"{part}.{name}"] = repr(total.item())  # as text, NaN equals itself
    return sums


class OrderedAvgStats(WeightedAvgStats):
    """Keeps every micro-batch's sums until the log line, and then adds them up by size."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: list[tuple[str, Number, Number]] = []

    def add_sums(self, sums: Mapping[str, Number], weight: Number) -> None:
        self._terms += [(key, value, weight) for key, value in sums.items()]

    def reset(self) -> None:
        self._terms.clear()

    def _read(self) -> list[tuple[str, tuple[float, float]]]:
        return [(key, (float(value), float(weight))) for key, value, weight in self._terms]

    @property
    def average_stats(self) -> dict[str, float]:
        by_key = defaultdict(list)
        for terms in self.state_dict()["ranks"]:
            for key, term in terms:
                by_key[key].append(term)
        merged = WeightedAvgStats()
        for key, terms in by_key.items():
            for value, weight in sorted(terms):
                merged.add_sums({key: value}, weight)
        return merged.stats
