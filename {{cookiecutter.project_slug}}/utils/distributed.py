"""Start the processes of a run and exchange values among them. All of it also works alone."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .errors import RunError, UsageError, check_choice
from .launcher import (
    Launch,
    ask_slurm,
    cpus_per_process,
    find_launcher,
    granted_gpus,
    keep_freed_memory,
)

T = TypeVar("T")

_store: dist.Store | None = None
_timeout: timedelta | None = None


@dataclass(frozen=True)
class World:
    """The processes of a run, as one of them sees it."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    nodes: int
    device: torch.device
    logger_rank: int
    cpus: int

    @classmethod
    def of(cls, launch: Launch, device: torch.device, logger_rank: int = 0) -> Self:
        place = launch.rank, launch.local_rank, launch.world_size, launch.local_world_size
        return cls(*place, launch.nodes, device, logger_rank, cpus_per_process(launch))

    @property
    def is_logger(self) -> bool:
        """Whether this is the rank that prints, logs and saves."""
        return self.rank == self.logger_rank


class NoOp:
    """Stands in for a writer or a progress bar on the ranks that have none."""

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):  # copy and pickle look for such hooks, and must find none
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def init_training(
    device: str = "auto",
    *,
    deterministic: bool = False,
    tf32: bool = True,
    logger_rank: int = 0,
    dist_url: str | None = None,
    timeout_minutes: float = 30,
    num_threads: int | Literal["auto"] = "auto",
) -> World:
    """Pick this process's device and, under torchrun or srun, join the others."""
    launch = find_launcher()
    if not 0 <= logger_rank < launch.world_size:
        raise UsageError(f"logger_rank is {logger_rank}; the last rank is {launch.world_size - 1}.")
    timeout = timedelta(minutes=timeout_minutes)
    if launch.launcher and not dist.is_initialized():
        _meet(launch, dist_url or _address_of_meeting(launch), timeout)
    if launch.launcher == "torchrun" and "LOCAL_WORLD_SIZE" not in os.environ:
        launch = _ask_who_shares_a_node(launch)
    chosen = pick_device(device, launch)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        # cuDNN's attention makes a slow plan for each new shape. Turn it on if yours never change.
        torch.backends.cuda.enable_cudnn_sdp(False)
    keep_freed_memory()
    world = World.of(launch, chosen, logger_rank)
    torch.set_num_threads(
        min(world.cpus, torch.get_num_threads()) if num_threads == "auto" else num_threads
    )

    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        use_deterministic_kernels()

    if launch.launcher and not dist.is_initialized():
        # NCCL wants a GPU for each process; those that were all sent to one GPU talk over gloo.
        shared_gpu = ":" in device and launch.local_world_size > 1
        _start_group(launch, timeout, use_nccl=chosen.type == "cuda" and not shared_gpu)
    return world


def use_deterministic_kernels() -> None:
    """Call it before the first product on a GPU, after which cuBLAS may not read its setting."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def pick_device(name: str, launch: Launch) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_mps = torch.backends.mps.is_available() and launch.launcher is None
    if name == "auto" and granted_gpus() and not gpus:
        raise UsageError(
            f"SLURM has given this job {granted_gpus()} GPU(s) a node, but torch "
            f"{torch.__version__} can use none. Its build may lack CUDA, or be too new for the "
            "driver that nvidia-smi shows. To train without GPUs, say --device cpu."
        )
    if name == "auto":
        name = "cuda" if gpus else "mps" if has_mps else "cpu"
    if name.startswith("cuda") and not gpus:
        raise UsageError(f"--device {name}, but torch finds no GPU here. Use --device cpu or auto.")
    choices = ["auto", "cpu", *["mps"] * has_mps, *["cuda"] * bool(gpus)]
    choices += [f"cuda:{index}" for index in range(gpus)]
    check_choice("device", name, choices)
    if name != "cuda":
        return torch.device(name)
    is_one_each = "SLURM_GPUS_PER_TASK" in os.environ or granted_gpus() >= launch.local_world_size
    if gpus == 1 and launch.launcher == "srun" and is_one_each:  # each task sees another GPU
        return torch.device("cuda", 0)
    if launch.local_world_size > gpus:
        raise UsageError(
            f"{launch.local_world_size} processes on a node with {gpus} GPU(s). "
            f"Start at most {gpus}, or use --device cpu."
        )
    return torch.device("cuda", launch.local_rank)


def _address_of_meeting(launch: Launch) -> str:
    if launch.launcher != "srun" or os.environ.get("MASTER_ADDR"):
        return launch.url
    node, _, port = launch.url.removeprefix("tcp://").rpartition(":")
    # A node's name need not be a host name. Without scontrol, as in a container, it has to do.
    return f"tcp://{ask_slurm('node', node).get('NodeAddr', node)}:{port}"


def _meet(launch: Launch, url: str, timeout: timedelta) -> None:
    global _store
    try:
        _store, _, _ = next(dist.rendezvous(url, launch.rank, launch.world_size, timeout=timeout))
    except (RuntimeError, ValueError) as error:
        raise RunError(f"the processes could not meet at {url}: {error}") from error


def _ask_who_shares_a_node(launch: Launch) -> Launch:
    """Without a process group, whose backend depends on the answer."""
    store = _store or dist.distributed_c10d._get_default_store()
    store.set(f"host {launch.rank}", socket.gethostname())
    hosts = [store.get(f"host {rank}") for rank in range(launch.world_size)]
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[launch.rank]]
    place = int(os.environ.get("LOCAL_RANK", neighbours.index(launch.rank)))
    nodes = len(set(hosts))
    return replace(launch, local_rank=place, local_world_size=len(neighbours), nodes=nodes)


def _start_group(launch: Launch, timeout: timedelta, use_nccl: bool) -> None:
    global _timeout
    assert _store is not None
    _timeout = timeout
    try:
        # CPU tensors always travel over gloo, so agreeing on a number never makes a GPU wait.
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if use_nccl else "gloo",
            store=dist.PrefixStore("group", _store),
            rank=launch.rank,
            world_size=launch.world_size,
            timeout=timeout,
        )
    except RuntimeError as error:
        raise RunError(
            f"the processes could not connect: {error}\ngloo picks its network interface by host "
            "name. If that is the wrong one, name another in GLOO_SOCKET_IFNAME."
        ) from error


def end_training() -> None:
    """Undo `init_training`'s joining, so that this process is alone again."""
    global _store
    if dist.is_initialized():
        if torch.__version__ < "2.11":
            time.sleep(0.2)  # it would hold the GIL while it waits for gloo threads that need it
        dist.destroy_process_group()
    _store = None


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join_group(groups: list[list[int]], backend: str | None = None) -> Any:
    """Make these groups, with the run's timeout, and give this rank's. All ranks call it."""
    return dist.new_subgroups_by_enumeration(groups, _timeout, backend)[0]


def gather_objects(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def run_on_rank(rank: int, function: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Call `function` on one rank while the others wait. All get its result, or its error."""
    parcel: list[Any] = [_result_or_error(function) if get_rank() == rank else None]
    if dist.is_initialized():
        dist.broadcast_object_list(parcel, src=rank, group=group)
    if isinstance(parcel[0], UsageError | RunError):
        raise parcel[0]
    return parcel[0]


def run_on_all_ranks(function: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Call `function` on every rank. All get all the results, or the first error."""
    outcomes = gather_objects(_result_or_error(function), group)
    for outcome in outcomes:
        if isinstance(outcome, UsageError | RunError):
            raise outcome
    return outcomes


def _result_or_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (UsageError, RunError) as error:
        return error


def reduce_tensor(x: Tensor | float, mode: str) -> Any:
    """Combine `x` over the ranks: `sum`, `mean`, `cat`, `and` or `or`. `x` is left as it is.

    A tensor gives a tensor and a number gives a number, but `cat` always gives a tensor.
    """
    check_choice("mode", mode, ["sum", "mean", "cat", "and", "or"])
    dtype = torch.float64 if isinstance(x, float) else None  # torch would round it to 32 bits
    values = torch.as_tensor(x, dtype=dtype).detach()
    if mode == "cat":
        return _concatenate(torch.atleast_1d(values))
    if mode in ("and", "or"):  # NCCL has no logical operations, so count the ranks that say yes
        values = values.bool()
    if not (values.is_floating_point() or values.is_complex()):
        values = values.long()
    values = values.clone(memory_format=torch.contiguous_format)
    if dist.is_initialized():
        dist.all_reduce(values)
    total = values if isinstance(x, Tensor) else values.item()
    if mode in ("and", "or"):
        return total >= (get_world_size() if mode == "and" else 1)
    return total / get_world_size() if mode == "mean" else total


def _concatenate(values: Tensor) -> Tensor:
    # A rank with nothing to add need not know the others' shape and type.
    layouts = gather_objects((values.shape, values.dtype))
    shape, dtype = max(layouts, key=lambda layout: layout[0][0])
    if not dist.is_initialized() or shape[0] == 0:
        return values.clone()
    padded = values.new_zeros(shape, dtype=dtype)
    if len(values):
        padded[: len(values)] = values
    parts = [torch.empty_like(padded) for _ in layouts]
    dist.all_gather(parts, padded)
    return torch.cat([part[: size[0]] for part, (size, _) in zip(parts, layouts, strict=True)])


@torch.no_grad()
def distribute_bn(model: nn.Module, mode: str) -> None:
    """Give all ranks one set of running statistics: the mean (`reduce`) or rank 0's."""
    check_choice("mode", mode, ["reduce", "broadcast"])
    names = ("running_mean", "running_var", "num_batches_tracked")
    tensors = [buffer for name, buffer in model.named_buffers() if name.split(".")[-1] in names]
    if get_world_size() == 1 or not tensors:
        return
    # In 64 bits the mean of equal values is that value, so frozen statistics never drift.
    flat = torch.cat([tensor.flatten().double() for tensor in tensors])
    if mode == "reduce":
        flat = reduce_tensor(flat, "mean")
    else:
        dist.broadcast(flat, src=0)
    for tensor, values in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))


def find_drift(values: Mapping[str, Any]) -> str | None:
    """The name of a number or a tensor that differs between the ranks by more than rounding."""
    sums = {}
    for name, value in values.items() if get_world_size() > 1 else ():
        value = torch.tensor(float(value)) if isinstance(value, int | float) else value
        if isinstance(value, Tensor) and value.layout == torch.strided:
            numbers = value.detach().flatten().real
            numbers = numbers[:: len(numbers) // 2**20 + 1].double()  # enough, in little memory
            sums[name] = numbers.sum().item(), numbers.norm().item()
    first, *others = gather_objects(sums)
    for name, (total, norm) in first.items():
        if any(name not in each or abs(each[name][0] - total) > 1e-6 * norm for each in others):
            return name
    return None


def get_store() -> dist.Store | None:
    """The key-value store where the ranks met. It still works when a collective is stuck."""
    return _store
