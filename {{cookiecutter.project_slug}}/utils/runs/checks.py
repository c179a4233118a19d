"""Stop a run whose script has a mistake that would otherwise go unseen."""

import gc
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed import gather_objects, get_world_size
from ..errors import RunError, UsageError

TRIALS = 8  # so that a random loss averages out


@torch.no_grad()
def check_means(measure: Callable[[list[int]], Mapping[str, Tensor]], length: int) -> None:
    """`measure` gives the metrics of the batch with these indices, each below `length`.

    A sum grows in step with the batch, both with copies of its samples and with other ones. A
    contrastive loss grows more slowly, or only with the copies.
    """
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * 4)
    for trial in range(TRIALS):
        indices = random.Random(trial).choices(range(length), k=18)
        for place, batch in enumerate([indices[:2], indices[:2] * 3, indices[:2] * 9, indices]):
            for name, value in measure(batch).items():
                totals[name][place] += abs(float(value))
    for name, (pair, thrice, nine_times, others) in totals.items():
        if 0 < 4 * pair < 2 * thrice < nine_times and others > 4 * pair:
            raise UsageError(
                f"{name} is a sum over the batch, so it would depend on the batch sizes. Return a "
                "mean, as with reduction='mean' or .mean()."
            )


def check_parameters(state: Mapping[str, Any]) -> None:
    """After a backward pass: what trains must be in an optimizer and in a module of `state`."""
    optimizers = [item for item in state.values() if isinstance(item, Optimizer)]
    optimized = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    names = {parameter: name for name, parameter in _modules(state).named_parameters()}
    # The collector also knows those that are in no module, such as a loss's temperature.
    parameters = [item for item in gc.get_objects() if type(item) is nn.Parameter]
    for trained in optimized | {p for p in parameters if p.grad is not None}:
        if trained not in optimized or trained not in names:
            name = names.get(trained, f"a parameter of shape {tuple(trained.shape)}")
            missing = "module" if trained in optimized else "optimizer"
            raise UsageError(
                f"{name} is trainable, but no {missing} in `state` has it. Add one that does, "
                "make it a part of the model, or freeze it."
            )


def check_ranks_agree(state: Mapping[str, Any]) -> None:
    """A checkpoint holds the modules of one rank alone. Every rank must call it."""
    if get_world_size() == 1:
        return
    sums = {}
    for name, tensor in _modules(state).state_dict().items():
        if isinstance(tensor, Tensor):
            sums[name] = tensor.double().sum().item(), tensor.double().norm().item()
    first, *others = gather_objects(sums)
    for name, (total, norm) in first.items():
        if any(abs(other[name][0] - total) > 1e-6 * norm for other in others):
            raise RunError(
                f"{name} has drifted apart between the processes. Pass each module that trains "
                "through wrap_model and call the wrapped one, and let no buffer follow the data."
            )


def _modules(state: Mapping[str, Any]) -> nn.Module:
    return nn.ModuleDict({k: item for k, item in state.items() if isinstance(item, nn.Module)})
