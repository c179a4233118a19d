"""Tell whether two calls drew the same random numbers, also on a GPU."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.checks.probe import Probe, Result


def call_and_note_draws(
    probe: Probe, method: Callable[[Any], Any], numbers: Iterable[int], seed: int = 0
) -> Result:
    """On training samples. Two results with equal `generators` have drawn alike."""
    if probe.device.type == "cpu":
        return probe.call(method, "train", numbers, seed)
    with _Draws(probe.device) as draws:
        result = probe.call(method, "train", numbers, seed)
    result.generators = result.generators, draws.shapes
    return result


class _Draws(TorchDispatchMode):
    """A GPU's generator moves alike for tensors of different shapes, so those are noted too."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.shapes: list[torch.Size] = []

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs or {})
        generator_state = torch.get_device_module(self.device).get_rng_state
        before = generator_state(self.device)
        result = operation(*args, **kwargs or {})
        if not torch.equal(before, generator_state(self.device)):  # attention may draw nothing
            self.shapes += [each.shape for each in tree_leaves(result) if torch.is_tensor(each)]
        return result
