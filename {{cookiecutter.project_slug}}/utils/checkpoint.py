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
from torch.utils._pytree import tree_any

from .distributed import gather_objects, get_rank, run_on_rank
from .errors import RunError, UsageError
from .storage.checkpoint_files import read_file, read_meta, resolve_checkpoint, step_folder
from .storage.checkpoint_folder import prune, update_links, write_folder
from .storage.checkpoint_folder import symlink_force as symlink_force
from .storage.optimizer_state import load_optimizer_state
from .wrappers import fit_saved, is_shard, local_part, plain_key, unwrap_model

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

    meta = {"step": step, "contents": list(state), **(meta or {})}
    model = state["model"]
    if isinstance(model, nn.Module) and (base := vars(unwrap_model(model)).get("frozen_base")):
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

    states = {name: plain_state_dict(item) for name, item in state.items()}
    if background and get_rank() == writer_rank:
        states, meta = background.copy((states, meta))  # but for shards: gathering copies those
    if tree_any(is_shard, states):
        from .fsdp.rows import gather_state

        states = gather_state(states, writer_rank)
    if background is None:
        run_on_rank(writer_rank, lambda: write(states, meta))
    elif get_rank() == writer_rank:
        background.start(partial(write, states, meta))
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
    folder = resolve_checkpoint(path)
    meta = read_meta(folder)
    if "shards" in meta:
        from .storage.saved_states import read_shards

        saved = read_shards(folder, state, check)
    else:
        saved = {} if reset_params else read_file(folder / "trainer.pt", check)
        saved["model"] = read_file(folder / "model.pt", check)
    # Optimizers go first, so that a scheduler has the last word on the learning rate.
    names = sorted(state, key=lambda name: not isinstance(state[name], Optimizer))
    for name in ["model"] if reset_params else names:
        if name in saved:
            load_item(state[name], saved[name], f"the {name} in {folder}")
        else:
            log.warning("%s holds no %r, which therefore starts afresh.", folder, name)
    return meta


def load_item(item: Stateful, saved: Any, what: str) -> None:
    if isinstance(item, Optimizer):
        load_optimizer_state(item, saved)
    elif isinstance(item, nn.Module):
        load_module(unwrap_model(item), saved, what)
    else:
        item.load_state_dict(copy.deepcopy(saved))  # so that nothing holds the file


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


def plain_state_dict(item: Stateful, keep_vars: bool = False) -> Mapping[str, Any]:
    if not isinstance(item, nn.Module):
        return item.state_dict()
    weights = unwrap_model(item).state_dict(keep_vars=keep_vars)
    return {plain_key(key): value for key, value in weights.items()}


def load_module(module: nn.Module, weights: Mapping[str, Any], what: str) -> None:
    own = module.state_dict()
    own_keys = {plain_key(key): key for key in own}
    weights = {own_keys.get(key, key): value for key, value in weights.items()}
    try:
        module.load_state_dict({k: fit_saved(value, own.get(k)) for k, value in weights.items()})
    except RuntimeError as error:
        raise UsageError(
            f"{what} does not fit today's. Undo the change, or use another --output_dir; in the "
            f"larger kinds of project, --init_from then loads the parts that fit. {error}"
        ) from error
