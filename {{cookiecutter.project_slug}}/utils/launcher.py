"""What started this process (torchrun, srun or nothing), and its share of the machine.

Imports no torch.
"""

import ctypes
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Launch:
    launcher: Literal["torchrun", "srun"] | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    nodes: int = 1
    url: str = "env://"


def find_launcher(env: Mapping[str, str] = os.environ) -> Launch:
    # torchrun comes first: inside a SLURM job it is the nearer of the two launchers.
    if "RANK" in env and "WORLD_SIZE" in env:
        world_size = int(env["WORLD_SIZE"])
        local_world_size = int(env.get("LOCAL_WORLD_SIZE", world_size))
        return Launch(
            launcher="torchrun",
            rank=int(env["RANK"]),
            local_rank=int(env.get("LOCAL_RANK", env["RANK"])),
            world_size=world_size,
            local_world_size=local_world_size,
            nodes=int(env.get("GROUP_WORLD_SIZE", world_size // local_world_size)),
        )
    # Batch and salloc shells have SLURM_NTASKS though one process runs, so the step's count is
    # the one to trust; but the shell of `srun --pty` has that too, and is just as alone.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in env:
        tasks_per_node = _expand_task_counts(env["SLURM_STEP_TASKS_PER_NODE"])
        host = env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
        port = env.get("MASTER_PORT") or _port(int(env["SLURM_JOB_ID"]), int(env["SLURM_STEP_ID"]))
        return Launch(
            launcher="srun",
            rank=int(env["SLURM_PROCID"]),
            local_rank=int(env["SLURM_LOCALID"]),
            world_size=int(env["SLURM_STEP_NUM_TASKS"]),
            local_world_size=tasks_per_node[int(env["SLURM_NODEID"])],
            nodes=len(tasks_per_node),
            url=f"tcp://{host}:{port}",
        )
    return Launch()


def cpus_per_process(launch: Launch) -> int:
    """This process's share of the CPUs that it may really use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    usable = usable or 1
    if launch.launcher != "torchrun" and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(usable, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, usable // launch.local_world_size)


def keep_freed_memory() -> None:
    """glibc would hand each batch's memory back, and then fault it in again page by page."""
    if platform.libc_ver()[0] == "glibc" and not any(n.startswith("MALLOC_") for n in os.environ):
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 512 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def _expand_task_counts(counts: str) -> list[int]:
    """`2(x2),1` stands for [2, 2, 1]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]


def _first_host(node_list: str) -> str:
    """`gpu[01-03,07],cpu1` starts with gpu01."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _port(job_id: int, step_id: int) -> int:
    """Differs among jobs and steps that share a node, and lies below the kernel's own range."""
    return 15_000 + (job_id + 1_009 * step_id) % 17_000
