"""For `--check`: whether the memory and the disk are enough, and the time of a save."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from config import Config
from engine.checks.sizes import Sizes
from engine.process.hardware import GIB, Hardware, this_machine
from engine.process.layout import count_shards, saves_shards
from utils.files import synced_file
from utils.storage.checkpoint_files import list_checkpoints

log = logging.getLogger(__name__)

LIBRARY_BYTES = GIB // 2  # of each process, before it builds a model
GRACE_SECONDS = 30  # SLURM's default KillWait, from a preemption to the kill
MOST_BYTES_TO_TIME = 2**28


def fits_here(sizes: Sizes, on_cpu: bool) -> bool:
    """Whether one process on this machine can train the whole model, save it and compare two."""
    here, to_save = this_machine(), sizes.checkpoint + 2 * sizes.weights
    if on_cpu or here.gpu_bytes is None:
        return sizes.state + to_save <= (here.host_bytes or 0)
    return sizes.state <= here.gpu_bytes and to_save <= (here.host_bytes or 0)


def check_estimates(cfg: Config, hardware: Hardware, sizes: Sizes) -> Iterator[str]:
    is_fsdp, tasks = cfg.parallel == "fsdp", hardware.tasks
    shards = count_shards(cfg.shard_size, hardware.processes) if is_fsdp else 1
    is_sharded_save = saves_shards(cfg, cfg.parallel, sizes.checkpoint)
    writers = hardware.nodes if is_sharded_save else 1

    step = {"weights, gradients and optimizer": sizes.state // shards}
    if is_fsdp:
        step["gathered blocks"] = sizes.gathered
    elif hardware.processes > 1 and sizes.accumulates:
        step["DDP's buckets"] = sizes.gradients  # which else hold the only gradients
    step["activations"] = sizes.activations or 0
    if sizes.activations is None:
        log.info("Activations are not counted, as the loss does not run on fake tensors.")
    if sizes.on_gpus:
        yield from _check_gpu(step, hardware.gpu_bytes, is_fsdp)

    # A resume takes no more, as it maps the checkpoint and copies it tensor by tensor.
    start = {"libraries": tasks * LIBRARY_BYTES}
    if sizes.starts_empty:
        start["shards"] = tasks * sizes.weights // shards
    else:
        start["whole models"] = tasks * (sizes.weights + sizes.moving_average)

    save = {"libraries": tasks * LIBRARY_BYTES}  # on the fullest host
    if not sizes.on_gpus:
        save["training"] = tasks * sum(step.values())
    if is_sharded_save:
        save["the copy to save"] = sizes.checkpoint // writers if cfg.background_save else 0
    elif cfg.background_save or is_fsdp:
        save["the copy to save"] = sizes.checkpoint
    else:  # the rest is written tensor by tensor
        save["the copy to save"] = sizes.weights if sizes.on_gpus else 0
    yield from _check_host(start, save, hardware)

    if is_writable(disk := find_disk(cfg)):
        note_save_time(hardware, sizes.checkpoint, writers, _time_the_disk(disk, sizes.checkpoint))


def _check_gpu(need: Mapping[str, int], limit: int | None, is_fsdp: bool) -> Iterator[str]:
    text = f"GPU needs about {_describe(need)}"
    if limit is None:
        log.info("Each %s. To compare, name its type, as in --gpus-per-node=h100:8.", text)
    elif sum(need.values()) <= limit:
        log.info("Each %s, and has at most %s.", text, _in_gib(limit))
    elif sum(need.values()) - need["activations"] <= limit:
        cure = "Lower --micro_batch_size, or recompute the activations."
        log.warning("Each %s, but has at most %s. %s", text, _in_gib(limit), cure)
    else:
        cure = "Shard over more GPUs." if is_fsdp else "Use --parallel fsdp on several."
        yield f"each {text}, but has at most {_in_gib(limit)}. {cure}"


def _check_host(start: dict[str, int], save: dict[str, int], hardware: Hardware) -> Iterator[str]:
    limit, source = hardware.host_bytes, hardware.source
    text = f"host needs about {_describe(start)} to start or resume, and {_describe(save)} to save"
    if limit is None:
        log.info("A %s; %s names no amount.", text, source)
    elif max(sum(start.values()), sum(save.values())) <= limit:
        log.info("A %s, and %s gives it %s.", text, source, _in_gib(limit))
    else:
        yield f"a {text}, but {source} gives it {_in_gib(limit)}."


def note_save_time(hardware: Hardware, size: int, writers: int, bytes_per_second: float) -> None:
    seconds, warning = size / writers / bytes_per_second, hardware.warning_seconds
    log.info(
        f"A checkpoint of {_in_gib(size)} takes about {seconds:.1f} s, if {writers} node(s) write "
        f"at the {bytes_per_second / 1e6:.0f} MB/s that this one just did."
    )
    # A signal may find one save under way, and the last one waits for that.
    if warning and 2 * seconds > warning:
        log.warning(
            f"Two saves may outlast the {warning} s before the time limit, and the job would not "
            f"be requeued. Raise the number in {hardware.source}'s --signal to {3 * seconds:.0f}."
        )
    if warning and seconds > GRACE_SECONDS:
        log.warning(
            f"A save outlasts the {GRACE_SECONDS} s that SLURM gives a preempted job by default, "
            "so a preemption costs the steps since the last one. --save_minutes limits that."
        )


def check_room(cfg: Config, size: int) -> Iterator[str]:
    """For checkpoints of so many bytes."""
    disk = find_disk(cfg)
    if not is_writable(disk):
        yield f"cannot write the run to {disk}."
        return
    earlier = list_checkpoints(Path(cfg.output_dir or "runs", "checkpoints"))
    # Beside those that are kept: the best, and the one that is being written.
    milestones = (cfg.steps or 0) // cfg.keep_every if cfg.keep_every else 0
    needed = size * max(1, cfg.keep_checkpoints + milestones + 2 - len(earlier))
    free = shutil.disk_usage(disk).free
    room = f"checkpoints of {size / 1e6:,.1f} MB need {needed / 1e6:,.1f} MB"
    room += f", and the disk of {disk} has {free / 1e6:,.0f} MB free (your quota was not measured)"
    if needed > free:
        yield f"{room}. Lower --keep_checkpoints, or use another --output_dir."
    else:
        log.info("There is room: %s.", room)


def find_disk(cfg: Config) -> Path:
    """The run's folder, or the nearest above it that exists."""
    run_dir = Path(cfg.output_dir or "runs").absolute()
    return next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())


def is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def _time_the_disk(folder: Path, checkpoint_bytes: int) -> float:
    """Bytes a second, for one writer."""
    content = os.urandom(min(max(checkpoint_bytes, 2**20), MOST_BYTES_TO_TIME))
    with tempfile.TemporaryDirectory(prefix=".check-", dir=folder) as temporary:
        began = time.perf_counter()
        with synced_file(Path(temporary, "trial")) as file:
            file.write(content)
        return len(content) / (time.perf_counter() - began)


def _describe(parts: Mapping[str, int]) -> str:
    listed = "; ".join(f"{name} {size / GIB:,.1f}" for name, size in parts.items())
    return f"{_in_gib(sum(parts.values()))} ({listed})"


def _in_gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"
