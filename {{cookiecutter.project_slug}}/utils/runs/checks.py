"""Stop a run whose script has a mistake that would otherwise go unseen."""

import copy
import gc
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed import find_drift
from ..errors import RunError, UsageError

log = logging.getLogger(__name__)

TRIALS = 8  # so that a random loss averages out


@torch.no_grad()
def check_means(measure: Callable[[list[Any]], Mapping[str, Tensor]], dataset: Any) -> None:
    """`measure` gives the metrics of a batch of these samples. None may be a sum over them."""
    values = defaultdict(list)
    for trial in range(TRIALS):
        samples = [dataset[i] for i in random.Random(trial).choices(range(len(dataset)), k=18)]
        a, b = samples[:2], samples[2:4]
        for batch in (a, a, a * 3, a * 9, b, b * 3, a + b, (a + b) * 3, samples):
            try:
                metrics = measure(copy.deepcopy(batch))
            except Exception as error:  # if it is a real fault, the first step will say so
                log.warning("Not testing for sums, as %d samples fail: %s", len(batch), error)
                return
            for name, value in metrics.items():
                values[name].append(float(value))
    for name, found in values.items():
        if _is_a_sum(torch.tensor(found, dtype=torch.float64).view(TRIALS, -1).T):
            raise UsageError(
                f"{name} is a sum over the batch, or has one as a term. Return a mean, as with "
                "reduction='mean'. If it is meant to grow with the batch, delete check_means."
            )


def _is_a_sum(values: Tensor) -> bool:
    """Copies of samples leave a mean as it is. What they add to a contrastive loss is no sum."""
    a, a_again, a3, _, b, b3, both, both3, _ = values
    if torch.allclose(a, a_again):
        growth, of_the_halves = both3 - both, (a3 - a) + (b3 - b)
        adds_up = (growth - of_the_halves).norm() < 1e-3 * growth.norm()
        return bool(adds_up and growth.norm() > 1e-3 * both.norm())
    a, _, a3, a9, *_, others = values.abs().sum(1)  # of a random one, only the trend shows
    return bool(0 < 4 * a < 2 * a3 < a9 and others > 4 * a)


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
    if name := find_drift(_modules(state).state_dict()):
        raise RunError(
            f"{name} has drifted apart between the processes. Pass each module that trains "
            "through wrap_model and call the wrapped one, and let no buffer follow the data."
        )


def _modules(state: Mapping[str, Any]) -> nn.Module:
    return nn.ModuleDict({k: item for k, item in state.items() if isinstance(item, nn.Module)})
