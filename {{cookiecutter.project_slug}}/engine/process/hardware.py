"""What a run would get: as the batch script's #SBATCH lines ask, or else as this machine has."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

BATCH_SCRIPT = Path(__file__).parents[2] / "scripts" / "slurm.sbatch"
GIB = 2**30

# The largest version of each, for a request such as --gpus-per-node=h100:8.
GIB_OF_GPUS = {
    "b200": 180,
    "h200": 141,
    "h100": 94,
    "a100": 80,
    "a40": 48,
    "l40s": 48,
    "v100": 32,
    "l4": 24,
    "t4": 16,
}


@dataclass
class Hardware:
    source: str
    nodes: int
    tasks: int
    """On each node, as are the GPUs and the host's bytes."""
    gpus: int
    host_bytes: int | None
    gpu_bytes: int | None
    warning_seconds: int | None = None
    """From SLURM's signal to the time limit."""

    @property
    def processes(self) -> int:
        return self.nodes * self.tasks


def this_machine() -> Hardware:
    gpus = torch.cuda.device_count()
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if gpus else None
    return Hardware("this machine", 1, max(1, gpus), gpus, host_bytes, gpu_bytes)


def find_hardware(script: Path = BATCH_SCRIPT) -> Hardware:
    if not script.exists():
        return this_machine()
    text = script.read_text("utf-8", errors="replace")
    options = " ".join(re.findall(r"^#SBATCH([^#\n]*)", text, re.MULTILINE))

    def number(name: str) -> int:
        found = re.findall(rf" (?:{name})[= :]*(?:[\w.-]+:)?(\d+)", options)
        return int(found[-1]) if found else 0

    def size(name: str) -> int:
        found = re.findall(rf" {name}[= ]+(\d+)([KMGTkmgt]?)", options)
        digits, unit = found[-1] if found else (0, "")
        return int(digits) * 1024 ** " KMGT".index(unit.upper() or "M")

    nodes = number("--nodes|-N") or 1
    tasks = number("--ntasks-per-node") or max(1, number("--ntasks|-n") // nodes)
    gpus = number("--gpus-per-node|--gres[= ]gpu") or tasks * number("--gpus-per-task")
    gpus = gpus or number("--gpus|-G") // nodes
    cpus = tasks * (number("--cpus-per-task|-c") or 1)
    host_bytes = size("--mem") or cpus * size("--mem-per-cpu") or gpus * size("--mem-per-gpu")
    return Hardware(
        "scripts/slurm.sbatch",
        nodes,
        tasks,
        gpus,
        host_bytes or None,  # the cluster's default, or with --mem=0 the whole node
        _bytes_of_named_gpu(options) or this_machine().gpu_bytes,
        number(r"--signal[= ][\w:]+@") or None,
    )


def _bytes_of_named_gpu(options: str) -> int | None:
    requests = re.findall(r" (?:--gpus[\w-]*|--gres|--constraint|-C)[= ]+(\S+)", options)
    words = re.findall(r"[a-z0-9]+", " ".join(requests).lower())
    return max((GIB_OF_GPUS[word] * GIB for word in words if word in GIB_OF_GPUS), default=None)
