"""Fill a sharded model with the very weights that a plain one would get, without holding them all.

Every rank runs the ordinary code that builds the model, so it draws the same random numbers and
reads the same files. But only the matrices of the latest operation are whole. The others shrink to
this rank's rows, and when they are used again, the other rows are NaN. Setting, drawing and scaling
never look at those. Code that does leaves NaN in the result, and is run again on a whole model.
"""

import gc
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..errors import UsageError
from ..seeding import preserve_rng
from ..wrappers import local_part
from .rows import local_rows, rows_on

log = logging.getLogger(__name__)

REMEDY = "Or build the whole model in each process, with --sharded_start false."
NUMBERS = int | float | np.number | np.ndarray


def fill_shards(model: nn.Module, build: Callable[[], nn.Module]) -> None:
    """`model` was built empty and then sharded. `build` makes the same model with its weights."""
    rewind_rng = preserve_rng().close
    if not _fill_from_own_rows(model, build):
        log.warning("The initialisation needs whole matrices, so the whole model is built once.")
        rewind_rng()
        _copy_rows(build(), model)


def _fill_from_own_rows(model: nn.Module, build: Callable[[], nn.Module]) -> bool:
    """Whether that has worked."""
    first_shard: Any = next(model.parameters())
    mode = _OwnRows(first_shard.device_mesh)
    try:
        with register_module_parameter_registration_hook(mode.adopt), mode:
            _copy_rows(build(), model)
    except torch.linalg.LinAlgError:  # it has met the NaN
        return False
    except RuntimeError as error:
        error.add_note(f"Only this process's rows were in memory. Avoid `tolist`. {REMEDY}")
        raise
    gc.collect()
    mode.make_whole(list(mode.matrices))  # any that are still in use, as they have no memory
    return not any(local_part(t).isnan().any() for t in [*model.parameters(), *model.buffers()])


@torch.no_grad()
def _copy_rows(source: nn.Module, model: nn.Module) -> None:
    _check_is_the_same_model(source, model)
    for name, shard in model.named_parameters():
        local_part(shard).copy_(source.get_parameter(name)[local_rows(shard)])
    for name, buffer in model.named_buffers():
        if _is_saved(model, name):
            buffer.copy_(source.get_buffer(name))


def _check_is_the_same_model(source: nn.Module, model: nn.Module) -> None:
    if different := _layout(source) ^ _layout(model):
        raise UsageError(
            f"build_model() gives another {min(different)[0]} when it builds an empty model. Make "
            f"it give the same parameters each time. {REMEDY}"
        )
    # A resume builds only the empty model, so that must already have them right.
    of_the_source = dict(_unsaved_tensors(source))
    for name, tensor in _unsaved_tensors(model):
        other = of_the_source.get(name, tensor)
        is_comparable = not tensor.is_meta and tensor.shape == other.shape
        if not is_comparable or not tensor.cpu().double().allclose(other.cpu().double()):
            raise UsageError(
                f"{name} is random or is made from the weights, but no checkpoint holds it. "
                f"Register it as a persistent buffer. {REMEDY}"
            )
    as_built = vars(model).get("numbers_as_built", {})
    for name, value in _plain_numbers(source):
        if not np.array_equal(value, as_built.get(name, value)):
            raise UsageError(
                f"{name} has another value in the empty model, which gets only parameters and "
                f"buffers. Register it as a buffer. {REMEDY}"
            )


def note_numbers(model: nn.Module) -> nn.Module:
    """Of an empty model, before settings such as --dropout change some."""
    vars(model)["numbers_as_built"] = dict(_plain_numbers(model))
    return model


def _plain_numbers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            is_private_flag = isinstance(value, bool) and name.startswith("_")  # transformers' own
            if isinstance(value, NUMBERS) and name != "training" and not is_private_flag:
                yield f"{path}.{name}", value


def _layout(model: nn.Module) -> set[tuple[str, torch.Size, str]]:
    return {(name, p.shape, str(p.dtype)) for name, p in model.named_parameters()}


def _unsaved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from ((name, b) for name, b in model.named_buffers() if not _is_saved(model, name))
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}".removeprefix("."), value


def _is_saved(model: nn.Module, buffer: str) -> bool:
    path, _, name = buffer.rpartition(".")
    return name not in model.get_submodule(path)._non_persistent_buffers_set


@dataclass
class _Matrix:
    shape: torch.Size
    dtype: torch.dtype
    own_rows: Tensor | None = None
    """None while it is whole."""

    def on(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage).view(self.shape)


class _OwnRows(TorchDispatchMode):
    """It frees a matrix as FSDP2 does, by resizing its storage, which all its views follow."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.matrices = weakref.WeakKeyDictionary[UntypedStorage, _Matrix]()
        self.whole = weakref.WeakSet[UntypedStorage]()

    def adopt(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        is_matrix = parameter.is_cpu and parameter.is_floating_point() and parameter.ndim > 1
        if not is_matrix or parameter.untyped_storage() in self.matrices:
            return
        if not parameter.untyped_storage().resizable():  # it is mapped from a file
            parameter.data = parameter.detach().clone()
        storage = parameter.untyped_storage()
        if parameter.is_contiguous() and parameter.nbytes == storage.nbytes():
            self.matrices[storage] = _Matrix(parameter.shape, parameter.dtype)
            self.whole.add(storage)
            parameter.detach()  # an operation on it, which shrinks the others

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        storages = {each.untyped_storage() for each in tensors if each.layout == torch.strided}
        if used := {storage for storage in storages if storage in self.matrices}:
            self.shrink([storage for storage in self.whole if storage not in used])
            self.make_whole(list(used))
        return operation(*args, **kwargs or {})

    def shrink(self, storages: list[UntypedStorage]) -> None:
        for storage in storages:
            self.whole.remove(storage)
            if storage.resizable():  # no longer once NumPy has seen it
                matrix = self.matrices[storage]
                matrix.own_rows = matrix.on(storage)[rows_on(self.mesh, matrix.shape[0])].clone()
                storage.resize_(0)

    def make_whole(self, storages: list[UntypedStorage]) -> None:
        for storage in storages:
            matrix = self.matrices[storage]
            if matrix.own_rows is not None:
                storage.resize_(matrix.shape.numel() * matrix.dtype.itemsize)
                values = matrix.on(storage).fill_(torch.nan)
                values[rows_on(self.mesh, matrix.shape[0])] = matrix.own_rows
                matrix.own_rows = None
                self.whole.add(storage)
