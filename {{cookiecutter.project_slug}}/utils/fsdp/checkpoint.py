"""Sharded checkpoints: nothing is gathered, and every rank writes its own rows.

__0_0.distcp, ...   each rank's rows of the weights and of the optimizer's state
.metadata           which rows are where; both as torch.distributed.checkpoint has them
trainer.pt          the outline: all state dicts, with a meta tensor for each of those tensors
meta.json           as in a whole checkpoint, and under `shards` the SHA-256 of those files
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_any_only

from ..checkpoint import plain_state_dict
from ..distributed import get_rank, get_world_size, run_on_all_ranks, run_on_rank
from ..storage.background import BackgroundWriter
from ..storage.checkpoint_files import SHARD_INDEX, sha256_of
from ..storage.checkpoint_folder import create_temporary, explaining_failure, write_folder
from ..storage.open_checkpoint import OpenCheckpoint
from ..wrappers import is_shard, local_part
from .rows import count_replicas, local_rows, nth_share
from .shard_files import Part, ShardReader, write_parts


def save_sharded(
    folder: Path,
    state: Mapping[str, Any],
    meta: Mapping[str, Any],
    afterwards: Callable[[], None],
    writer_rank: int,
    background: BackgroundWriter | None,
) -> None:
    """Every rank must call it. `writer_rank` completes the folder, and then calls `afterwards`."""
    outline, parts = split_state(state)
    is_writer, group = get_rank() == writer_rank, background.group if background else None

    def write(outline: Any, parts: Mapping[str, Part], meta: Mapping[str, Any]) -> None:
        temporary = run_on_rank(writer_rank, lambda: create_temporary(folder), group)
        with explaining_failure(folder, temporary if is_writer else None):
            write_parts(parts, temporary, group)
        of_each_rank = run_on_all_ranks(lambda: _hash_own_files(folder, temporary), group)
        shards = {name: digest for digests in of_each_rank for name, digest in digests.items()}
        meta = {**meta, "shards": shards}
        run_on_rank(writer_rank, lambda: complete(temporary, outline, meta), group)

    def complete(temporary: Path, outline: Any, meta: Mapping[str, Any]) -> None:
        with explaining_failure(folder, temporary):
            if missing := [name for name in meta["shards"] if not (temporary / name).is_file()]:
                raise OSError(
                    f"another rank's {missing[0]} is not there. Sharded checkpoints need a disk "
                    "that all nodes share: use another --output_dir, or --checkpoint_format whole"
                )
        write_folder(folder, {"trainer.pt": outline}, meta, temporary)
        afterwards()

    content = (outline if is_writer else None), parts, meta
    if background is None:
        write(*content)
    else:
        background.start(partial(write, *background.copy(content)))


def _hash_own_files(folder: Path, temporary: Path) -> dict[str, str]:
    names = [f"__{get_rank()}_0.distcp", *([SHARD_INDEX] if get_rank() == 0 else [])]
    with explaining_failure(folder):
        return {name: sha256_of(temporary / name) for name in names}


def split_state(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Part]]:
    """The outline, and this rank's part of each tensor that is left out of it."""
    alike = _alike_on_all_ranks(state)
    parts = {}

    def take_out(key: str, tensor: Tensor) -> Tensor:
        if not (is_shard(tensor) or tensor in alike) or tensor.ndim == 0 or tensor.numel() == 0:
            return tensor.detach()
        # Ranks that hold the same rows share the work. With --shard_size, they are a group apart.
        own, replicas = local_part(tensor).detach(), count_replicas(tensor)
        share = nth_share(len(own), replicas, get_rank() * replicas // get_world_size())
        if share.stop > share.start:
            first_row = local_rows(tensor).start + share.start
            parts[key] = Part(own[share], first_row, tuple(tensor.shape))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    # With `keep_vars`, tied weights are one object.
    states = {name: plain_state_dict(item, keep_vars=True) for name, item in state.items()}
    large = {name: states[name] for name in state if isinstance(state[name], nn.Module | Optimizer)}
    return states | _replace_tensors(large, take_out), parts


def _alike_on_all_ranks(state: Mapping[str, Any]) -> set[Tensor]:
    """Without FSDP2. Of all else, such as buffers, one rank's values are saved."""
    models = [state[name] for name in ("model", "ema") if isinstance(state.get(name), nn.Module)]
    tensors: set[Tensor] = {parameter for model in models for parameter in model.parameters()}
    if isinstance(optimizer := state.get("optimizer"), Optimizer):
        for parameter in tensors & optimizer.state.keys():
            kept = [v for v in optimizer.state[parameter].values() if isinstance(v, Tensor)]
            tensors.update(tensor for tensor in kept if tensor.shape == parameter.shape)
    return tensors


def _replace_tensors(states: Mapping[str, Any], replace: Callable[[str, Tensor], Any]) -> Any:
    """`replace` gets each with its dotted key. A tensor that stands twice goes by its first."""
    replaced: dict[Tensor, Any] = {}

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value not in replaced:
                replaced[value] = replace(key, value)
            return replaced[value]
        if isinstance(value, Mapping) and value:
            return {name: visit(f"{key}.{name}", item) for name, item in value.items()}
        return value

    return {name: visit(name, state) for name, state in states.items()}


def fill_outline(outline: Mapping[str, Any], checkpoint: OpenCheckpoint) -> dict[str, Any]:
    """With a StoredTensor in place of each meta tensor."""
    reader = ShardReader(checkpoint)
    large = {k: v for k, v in outline.items() if tree_any_only(Tensor, lambda t: t.is_meta, v)}
    filled = _replace_tensors(large, lambda key, t: reader.find(key) if t.is_meta else t)
    return {**outline, **filled}
