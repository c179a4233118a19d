"""What a training step allocates, found with fake tensors, which have shapes but no memory."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses import FakeTensorMode
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from utils.fsdp.empty_models import replace_parameters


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
    return sum(tensor.nbytes for tensor in _tensors_in(list(optimizer.state.values())))


def _fake_the_weights(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    def fake(parameter: nn.Parameter) -> nn.Parameter:
        own_dtype = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        return nn.Parameter(torch.empty(parameter.shape, dtype=own_dtype), parameter.requires_grad)

    replace_parameters(model, {parameter: fake(parameter) for parameter in model.parameters()})


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _PeakMemory(TorchDispatchMode):
    """Of the tensors that are made in its block."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = weakref.WeakSet[UntypedStorage]()
        self.now = self.peak = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen.update(tensor.untyped_storage() for tensor in _tensors_in([args, kwargs]))
        result = operation(*args, **kwargs or {})
        for storage in (tensor.untyped_storage() for tensor in _tensors_in(result)):
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
