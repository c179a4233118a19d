"""Save and load checkpoints. A checkpoint is a folder, and appears whole or not at all.

model.pt     a plain state dict of the unwrapped model
trainer.pt   the state dicts of all the other objects, by name
meta.json    the format version, the step, the objects' names, and whatever the caller adds

A sharded one has each rank's shards in place of model.pt; see fsdp/checkpoint.py.
"""

import copy
import logging
from collections.abc import Container, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .distributed import gather_objects, get_rank, get_world_size, run_on_all_ranks, run_on_rank
from .errors import RunError, UsageError
from .sharding import (
    StoredTensor,
    gather_state,
    is_sharded,
    local_part,
    plain_key,
    shard_like,
    unwrap_model,
)
from .storage.checkpoint_files import (
    FORMAT_VERSION,
    PARTIAL_FORMAT_VERSION,
    OpenCheckpoint,
    damaged,
    resolve_checkpoint,
    step_folder,
)
from .storage.checkpoint_folder import write_folder
from .storage.links import prune, update_links
from .storage.links import symlink_force as symlink_force
from .storage.optimizer_state import load_optimizer_state

if TYPE_CHECKING:
    from .storage.background import BackgroundWriter

log = logging.getLogger(__name__)


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def save_checkpoint(
    directory: Path | str,
    step: int,
    state: Mapping[str, Stateful],
    meta: Mapping[str, Any] | None = None,
    *,
    best_step: int | None = None,
    keep: int | None = None,
    spared: Container[int] = (),
    writer_rank: int = 0,
    background: "BackgroundWriter | None" = None,
    sharded: bool = False,
) -> Path:
    """Save named objects, one of them `model`, as `directory/step_N`. Every rank must call it.

    Then link `latest` to it and `best` to `best_step`, and prune all but the last `keep`, the
    best and the `spared` steps. State dicts may hold tensors, numbers, text, None, lists, tuples
    and plain dicts. With `background`, it returns as soon as the state is copied. With `sharded`,
    nothing is gathered, and every rank writes its own part.
    """
    for item in state.values():
        if isinstance(item, nn.Module):
            check_finite(item, step)
    folder = step_folder(Path(directory), step)

    meta = {"format_version": FORMAT_VERSION, "step": step, "contents": list(state), **(meta or {})}
    model = state["model"]
    if isinstance(model, nn.Module) and (base := vars(unwrap_model(model)).get("frozen_base")):
        meta["format_version"] = PARTIAL_FORMAT_VERSION
        meta["base"] = {"name": base.name, "digest": base.digest}

    def link_and_prune() -> None:
        update_links(folder, best_step)
        if keep is not None:
            prune(folder, keep, spared)

    if sharded:
        from .fsdp.checkpoint import save_sharded

        save_sharded(folder, state, meta, link_and_prune, writer_rank, background)
        return folder

    def write(states: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        weights = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in states["model"].items()}
        others = {name: item for name, item in states.items() if name != "model"}
        write_folder(folder, {"model.pt": weights, "trainer.pt": others}, meta)
        link_and_prune()

    states = {name: _state_dict(item, writer_rank) for name, item in state.items()}
    if background is None:
        run_on_rank(writer_rank, lambda: write(states, meta))
    elif get_rank() == writer_rank:
        background.start(partial(write, *background.copy((states, meta))))
    return folder


def load_checkpoint(
    path: Path | str,
    state: Mapping[str, Stateful],
    reset_params: bool = False,
    *,
    check: bool = True,
) -> dict[str, Any]:
    """Load a checkpoint into the named objects, and return its meta.json.

    With `reset_params`, only `model` is loaded: optimizer, scheduler and the rest stay fresh.
    Switch `check` off only if the checksums have just been tested, as a resume has.
    """
    checkpoint = OpenCheckpoint(resolve_checkpoint(path))
    # A rank that needs only its shards reads only those.
    mmap = any(isinstance(item, nn.Module) and is_sharded(item) for item in state.values())
    if checkpoint.shards and check and mmap:
        check_together(checkpoint)
        check = False
    if reset_params:
        saved = {"model": read_weights(checkpoint, "model", mmap, check)}
    else:
        saved = read_states(checkpoint, mmap, check)
    # Optimizers go first, so that a scheduler has the last word on the learning rate.
    for name, item in sorted(state.items(), key=lambda pair: not isinstance(pair[1], Optimizer)):
        if name in saved:
            load_item(item, saved[name], f"the {name} in {checkpoint.folder}")
        elif not reset_params:
            log.warning("%s holds no %r, which therefore starts afresh.", checkpoint.folder, name)
    return checkpoint.meta


def load_item(item: Stateful, saved: Any, what: str) -> None:
    if isinstance(item, Optimizer):
        load_optimizer_state(item, saved)
    elif isinstance(item, nn.Module):
        load_module(unwrap_model(item), saved, what)
    else:
        item.load_state_dict(copy.deepcopy(saved))  # so that nothing holds the file


def read_model(folder: Path) -> dict[str, Any]:
    """The model's state dict, with whole tensors."""
    weights = read_weights(OpenCheckpoint(folder), mmap=True)
    return tree_map_only(StoredTensor, StoredTensor.read, weights)


def read_states(
    checkpoint: OpenCheckpoint, mmap: bool = False, check: bool = True
) -> dict[str, Any]:
    """Every state dict by its name. A sharded one's large tensors are each a StoredTensor."""
    if checkpoint.shards:
        from .fsdp.checkpoint import fill_outline

        checkpoint.check(checkpoint.shards if check else [])
        return fill_outline(read_file(checkpoint, "trainer.pt", mmap, check), checkpoint)
    model = read_file(checkpoint, "model.pt", mmap, check)
    return read_file(checkpoint, "trainer.pt", mmap, check) | {"model": model}


def read_weights(
    checkpoint: OpenCheckpoint, name: str = "model", mmap: bool = False, check: bool = True
) -> dict[str, Any]:
    """Those of `model` or of `ema`. It reads no file that they are not in."""
    if checkpoint.shards:
        return read_states(checkpoint, mmap, check)[name]
    if name == "model":
        return read_file(checkpoint, "model.pt", mmap, check)
    return read_file(checkpoint, "trainer.pt", mmap, check)[name]


def read_file(
    checkpoint: OpenCheckpoint, name: str, mmap: bool = False, check: bool = True
) -> dict[str, Any]:
    path = checkpoint.path(name, check)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (OSError, RuntimeError) as error:
        raise damaged(checkpoint.folder / name, error) from error


def check_together(checkpoint: OpenCheckpoint) -> None:
    """Test its checksums, each rank those of some files. Every rank must call it."""
    run_on_all_ranks(lambda: checkpoint.check(checkpoint.files[get_rank() :: get_world_size()]))
    if len(set(gather_objects(checkpoint.meta["step"]))) > 1:
        raise UsageError(
            f"the processes see different checkpoints for {checkpoint.folder}. Name one."
        )


def check_finite(module: nn.Module, step: int) -> None:
    """Raise on all ranks if any has NaN or infinity. Every rank must call it."""
    tensors = unwrap_model(module).state_dict(keep_vars=True)
    first = next((key for key, value in tensors.items() if not _is_finite(value)), None)
    if key := next(filter(None, gather_objects(first)), None):
        raise RunError(
            f"training has diverged: at step {step}, {key} is not finite. These weights were "
            "not saved. Try a lower --optimizer.lr."
        )


def _is_finite(value: object) -> bool:
    """A buffer may hold minus infinity, as attention masks do."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return True
    own = local_part(value).detach()
    if own.sum(dtype=torch.float32).isfinite():  # ten times quicker, but it can overflow
        return True
    return bool((own.isfinite() if isinstance(value, nn.Parameter) else own < torch.inf).all())


def _state_dict(item: Stateful, writer_rank: int) -> Mapping[str, Any]:
    if isinstance(item, nn.Module):
        weights = {plain_key(key): value for key, value in unwrap_model(item).state_dict().items()}
        return gather_state(weights, writer_rank)
    state = item.state_dict()
    return gather_state(state, writer_rank) if isinstance(item, Optimizer) else state


def load_module(module: nn.Module, weights: Mapping[str, Any], what: str) -> None:
    own = module.state_dict()
    own_keys = {plain_key(key): key for key in own}
    weights = {own_keys.get(key, key): value for key, value in weights.items()}
    try:
        module.load_state_dict({k: _fit(value, own.get(k)) for k, value in weights.items()})
    except RuntimeError as error:
        raise UsageError(
            f"{what} does not fit today's. To start a new run from the parts that do, use "
            f"--init_from and another --output_dir. {error}"
        ) from error


def _fit(saved: Any, own: Any) -> Any:
    """Shards are read straight into the module, so that they are never in memory twice."""
    if not isinstance(saved, StoredTensor):
        return shard_like(saved, own)
    if own is not None and own.shape == saved.shape:
        return saved.read_into(own)
    return torch.empty(saved.shape, device="meta")  # for load_state_dict to complain of
