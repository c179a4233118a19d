"""Write and read rows of tensors with torch.distributed.checkpoint, and unpickle no code."""

import io
import pickle
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ..errors import UsageError
from ..storage.checkpoint_files import SHARD_INDEX, damaged
from ..storage.checkpoint_folder import first_cause
from ..storage.open_checkpoint import OpenCheckpoint
from ..storage.saved_states import StoredTensor
from ..wrappers import local_part
from .rows import local_rows

CLASSES_IN_THE_INDEX = {
    "torch": [
        "Size",
        *(name for name, item in vars(torch).items() if isinstance(item, torch.dtype)),
    ],
    "torch.serialization": ["_get_layout"],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    "torch.distributed.checkpoint.metadata": [
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ],
}


class Part(NamedTuple):
    """Some rows of a tensor."""

    rows: Tensor
    first_row: int
    whole_shape: tuple[int, ...]

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        offsets = torch.Size([self.first_row, *[0] * (self.rows.ndim - 1)])
        return dcp.ChunkStorageMetadata(offsets, self.rows.shape)


def write_parts(parts: Mapping[str, Part], folder: Path, group: dist.ProcessGroup | None) -> None:
    """Every rank writes one file, and rank 0 also the index. If one fails, all raise an OSError."""
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    # Copying ahead would use CUDA from this thread, and so open the first GPU on every rank.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(parts), process_group=group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"{cause} on rank {rank}") from error


def check_index_can_be_read() -> None:
    """Else a run on a newer torch would learn only at its first resume that it cannot."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        writer = _Writer(folder, per_thread_copy_ahead=0)
        planner = _SavePlanner({"trial": Part(torch.zeros(1), 0, (1,))})
        dcp.save({}, storage_writer=writer, planner=planner, no_dist=True)
        index = Path(folder, SHARD_INDEX).read_bytes()
    try:
        _IndexUnpickler(io.BytesIO(index)).load()
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"a sharded checkpoint of torch {torch.__version__} could not be read back: {error}. "
            "If that is torch's own, add it to CLASSES_IN_THE_INDEX in utils/fsdp/shard_files.py. "
            "Or use --checkpoint_format whole."
        ) from error


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # the other ranks get the error without its causes
            raise first_cause(error) from None


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, parts: Mapping[str, Part]) -> None:
        super().__init__(flatten_state_dict=False)
        self.parts = parts

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, part in self.parts.items():
            properties = TensorProperties(part.rows.dtype)
            data = TensorWriteData(part.chunk, properties, torch.Size(part.whole_shape))
            index = MetadataIndex(key, part.chunk.offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.parts[index.fqn].rows


class ShardReader:
    def __init__(self, checkpoint: OpenCheckpoint) -> None:
        self.checkpoint = checkpoint  # which holds the files open
        try:
            with checkpoint.path(SHARD_INDEX, check=False).open("rb") as file:
                self.index = _IndexUnpickler(file).load()
            paths = {name: checkpoint.path(name, check=False) for name in checkpoint.shards}
            for place in self.index.storage_data.values():
                place.relative_path = str(paths[place.relative_path].absolute())
        except Exception as error:  # a broken pickle can raise nearly anything
            raise damaged(checkpoint.folder / SHARD_INDEX, error) from error
        self.files = dcp.FileSystemReader(checkpoint.folder)
        self.files.set_up_storage_reader(self.index, True)

    def find(self, key: str) -> StoredTensor:
        stored = self.index.state_dict_metadata[key]

        def read_into(target: Tensor) -> Tensor:
            part = Part(local_part(target), local_rows(target).start, tuple(stored.size))
            items = create_read_items_for_chunk_list(key, stored, [part.chunk])
            try:
                self.files.read_data(dcp.LoadPlan(items), _LoadPlanner(part)).wait()
            except (OSError, RuntimeError, pickle.UnpicklingError) as error:
                raise damaged(self.checkpoint.folder, f"{key}: {error}") from error
            return target

        return StoredTensor(stored.size, stored.properties.dtype, read_into)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self.part = part

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.part.rows


class _IndexUnpickler(pickle.Unpickler):
    """torch's own reader would run whatever the index names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":  # Python 3.13 has moved it
            return PurePosixPath
        if name not in CLASSES_IN_THE_INDEX.get(module, []):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)
