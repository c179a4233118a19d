"""What started this process (torchrun, srun or nothing), and its share of the machine.

Imports no torch.
"""

import ctypes
import functools
import os
import platform
import re
import subprocess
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
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_rank = int(env.get("LOCAL_RANK", 0))
        local_world_size = int(env.get("LOCAL_WORLD_SIZE", local_rank + 1))
        nodes = int(env.get("GROUP_WORLD_SIZE", world_size // local_world_size))
        return Launch("torchrun", rank, local_rank, world_size, local_world_size, nodes)
    # Batch and salloc shells have SLURM_NTASKS though one process runs, so the step's count is
    # the one to trust; but the shell of `srun --pty` has that too, and is just as alone.
    is_in_a_shell = "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid())
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_in_a_shell:
        # `2(x2),1` stands for [2, 2, 1], and `gpu[01-03,07],cpu1` starts with gpu01.
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        tasks_per_node = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
        host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        # It differs among jobs and steps that share a node, and lies below the kernel's own range.
        port = 15_000 + (int(env["SLURM_JOB_ID"]) + 1_009 * int(env["SLURM_STEP_ID"])) % 17_000
        return Launch(
            launcher="srun",
            rank=int(env["SLURM_PROCID"]),
            local_rank=int(env["SLURM_LOCALID"]),
            world_size=int(env["SLURM_STEP_NUM_TASKS"]),
            local_world_size=tasks_per_node[int(env["SLURM_NODEID"])],
            nodes=len(tasks_per_node),
            url=f"tcp://{env.get('MASTER_ADDR') or host}:{env.get('MASTER_PORT') or port}",
        )
    return Launch()


@functools.cache
def ask_slurm(kind: str, name: str) -> dict[str, str]:
    """The fields of `scontrol show`, with times in seconds. Empty without a controller."""
    command = ["scontrol", "--oneliner", "show", kind, name]
    in_seconds = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        output = subprocess.run(command, capture_output=True, env=in_seconds).stdout
    except OSError:
        return {}
    # The id of an array's last index stands for all of them.
    for line in output.decode(errors="replace").splitlines():
        if line.partition(" ")[0].endswith(f"={name}"):
            return dict(reversed(re.findall(r"(\w+)=(\S*)", line)))  # a comment may repeat a key
    return {}


def submit_time() -> str | None:
    """Of this job, in seconds. It tells jobs apart that have had one id. A requeue renews it."""
    job = os.environ.get("SLURM_JOB_ID")
    return ask_slurm("job", job).get("SubmitTime") if job else None


def granted_gpus() -> int:
    """How many SLURM has given on this node, whether or not torch can use them."""
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def cpus_per_process(launch: Launch) -> int:
    """This process's share of the CPUs that it may really use."""
    import loky

    usable = loky.cpu_count()  # which heeds the affinity, and a container's quota
    if launch.launcher != "torchrun" and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(usable, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, usable // launch.local_world_size)


def keep_freed_memory() -> None:
    """glibc would hand each batch's memory back, and then fault it in again page by page."""
    tune_malloc(keep_bytes=512 << 20, map_from_bytes=32 << 20)


def release_freed_memory() -> None:
    """glibc would keep that of a model which has moved to a GPU."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tune_malloc(keep_bytes: int, map_from_bytes: int) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(n.startswith("MALLOC_") for n in os.environ):
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, keep_bytes)
        libc.mallopt(mmap_threshold, map_from_bytes)
