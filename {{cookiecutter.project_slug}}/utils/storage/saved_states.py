"""Read the state dicts of a checkpoint that is held open, whole or sharded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..distributed import gather_objects, get_rank, get_world_size, run_on_all_ranks
from ..errors import UsageError
from ..wrappers import is_sharded
from .checkpoint_files import read_file
from .open_checkpoint import OpenCheckpoint


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a sharded checkpoint that is still on the disk."""

    shape: torch.Size
    dtype: torch.dtype
    read_into: Callable[[Tensor], Tensor]
    """Fills a tensor of this shape. For a shard, only the files with its rows are read."""

    def read(self) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype))


def read_model(folder: Path) -> dict[str, Any]:
    """The model's state dict, with whole tensors."""
    return tree_map_only(StoredTensor, StoredTensor.read, read_weights(OpenCheckpoint(folder)))


def read_states(checkpoint: OpenCheckpoint, check: bool = True) -> dict[str, Any]:
    """Every state dict by its name. A sharded one's large tensors are each a StoredTensor."""
    if checkpoint.shards:
        from ..fsdp.checkpoint import fill_outline

        checkpoint.check(checkpoint.shards if check else [])
        return fill_outline(_read(checkpoint, "trainer.pt", check), checkpoint)
    model = _read(checkpoint, "model.pt", check)
    return _read(checkpoint, "trainer.pt", check) | {"model": model}


def read_weights(
    checkpoint: OpenCheckpoint, name: str = "model", check: bool = True
) -> dict[str, Any]:
    """Those of `model` or of `ema`. It reads no file that they are not in."""
    if checkpoint.shards:
        return read_states(checkpoint, check)[name]
    if name == "model":
        return _read(checkpoint, "model.pt", check)
    return _read(checkpoint, "trainer.pt", check)[name]


def check_together(checkpoint: OpenCheckpoint) -> None:
    """Test its checksums, each rank those of some files. Every rank must call it."""
    run_on_all_ranks(lambda: checkpoint.check(checkpoint.files[get_rank() :: get_world_size()]))
    if len(set(gather_objects(checkpoint.meta["step"]))) > 1:
        raise UsageError(
            f"the processes see different checkpoints for {checkpoint.folder}. Name one."
        )


def read_shards(folder: Path, state: Mapping[str, Any], check: bool) -> dict[str, Any]:
    """For `load_checkpoint`. Ranks that each read their own rows also share out the checksums."""
    checkpoint = OpenCheckpoint(folder)
    on_all_ranks = any(isinstance(item, nn.Module) and is_sharded(item) for item in state.values())
    if check and on_all_ranks:
        check_together(checkpoint)
    return read_states(checkpoint, check=check and not on_all_ranks)


def _read(checkpoint: OpenCheckpoint, name: str, check: bool) -> dict[str, Any]:
    return read_file(checkpoint.folder / name, read_from=checkpoint.path(name, check))
