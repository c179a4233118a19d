"""Note what objects hold, so as to name what has changed in them later."""

import contextlib
import inspect
import itertools
import logging
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from utils.wrappers import is_shard

Snapshot = dict[str, str]
"""A digest for each value, by a path such as `self.queue` or `model.head.scale`."""

GENERATOR = "generator"  # how the digest of a random generator begins
MOST_LEVELS = 5
MOST_ITEMS = 100  # of one list or dict
MOST_NUMBERS = 2**25  # a larger array is taken for data, and is not read

_ATTRIBUTES_OF_EVERY_MODULE = set(vars(nn.Module()))
_GLOBAL_DRAWS: list[Any] = [np.random.rand, random.random]  # each a method of its generator
_GLOBAL_GENERATORS = [torch.default_generator, *(draw.__self__ for draw in _GLOBAL_DRAWS)]


def take_snapshot(roots: Mapping[str, object], skip: Iterable[object] = ()) -> Snapshot:
    snapshot: Snapshot = {}
    seen = {id(item): item for item in [*skip, *_GLOBAL_GENERATORS]}

    def visit(path: str, value: Any, levels: int) -> None:
        if isinstance(value, int | float | str | bytes | np.generic | None):
            snapshot[path] = repr(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            with contextlib.suppress(Exception):  # an odd object must not end the run
                if digest := _digest(value):
                    snapshot[path] = digest
                levels_left = levels if isinstance(value, nn.Module) else levels - 1
                for suffix, part in _parts(value) if levels_left >= 0 else ():
                    visit(path + suffix, part, levels_left)

    for name, root in roots.items():
        visit(name, root, MOST_LEVELS)
    return snapshot


def roots_of(task: object) -> dict[str, object]:
    """Where a task can keep state: in itself, in its class, and in its files' globals."""
    cls = type(task)
    package = cls.__module__.rpartition(".")[0]
    imported = sys.modules.copy()  # the thread that writes checkpoints may be importing
    modules = [module for name, module in imported.items() if name.startswith(f"{package}.")]
    roots: dict[str, object] = {"self": task}
    owners: list[Any] = [cls, *modules]
    for owner in owners:
        named = {name: item for name, item in vars(owner).items() if not name.startswith("__")}
        roots |= {f"{owner.__name__}.{name}": item for name, item in named.items()}
    return roots


def changed_paths(before: Snapshot, after: Snapshot) -> list[str]:
    return [path for path in before | after if before.get(path) != after.get(path)]


def is_scratch(path: str) -> bool:
    """By its name, it is nothing that a later step depends on."""
    return "._" in path or "cache" in path.lower()


def name_some(paths: Iterable[str]) -> str:
    """The outermost attributes only: `self.teacher`, and not each of its weights."""
    shortened = (".".join(p.split(".")[:2]) if p.startswith("self.") else p for p in paths)
    names = list(dict.fromkeys(path.partition("[")[0] for path in shortened))
    return ", ".join(names[:4]) + (" and more" if len(names) > 4 else "")


def _digest(value: Any) -> str | None:
    if isinstance(value, torch.Generator):
        return f"{GENERATOR} {_digest(value.get_state())}"
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        is_stateless = isinstance(value, random.SystemRandom)
        return None if is_stateless else f"{GENERATOR} {zlib.crc32(pickle.dumps(value))}"
    if isinstance(value, Tensor):
        is_plain = value.layout == torch.strided and not (is_shard(value) or value.is_meta)
        if not is_plain or nn.parameter.is_lazy(value) or value.numel() > MOST_NUMBERS:
            return None
        numbers = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        return f"{value.shape} {_digest(numbers.flatten().view(torch.uint8).numpy())}"
    if isinstance(value, np.ndarray):
        is_readable = value.size <= 8 * MOST_NUMBERS and not value.dtype.hasobject
        is_mapped = isinstance(value, np.memmap) or isinstance(value.base, np.memmap)
        is_file = is_mapped and value.size > 2**20
        return (
            f"{value.shape} {zlib.crc32(value.tobytes())}" if is_readable and not is_file else None
        )
    if isinstance(value, Image.Image):
        return _digest(np.asarray(value))
    if isinstance(value, list | tuple | deque | set):
        return f"{len(value)} items"
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code or isinstance(value, logging.Logger | Tensor | np.ndarray | Image.Image):
        return
    if isinstance(value, nn.Module):
        own = {k: v for k, v in vars(value).items() if k not in _ATTRIBUTES_OF_EVERY_MODULE}
        parts = own | value._parameters | value._buffers | value._modules
        yield from ((f".{name}", part) for name, part in parts.items())
    elif isinstance(value, dict):
        items = itertools.islice(value.items(), MOST_ITEMS)
        yield from ((f"[{key!r}]", part) for key, part in items)
    elif isinstance(value, list | tuple | deque):
        first_items = itertools.islice(value, MOST_ITEMS)
        yield from ((f"[{index}]", part) for index, part in enumerate(first_items))
    elif hasattr(value, "__dict__"):
        yield from ((f".{name}", part) for name, part in list(vars(value).items()))
