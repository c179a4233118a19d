"""For `--check`: the memory of each device and each host, and the time of a save, by arithmetic."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from config import Config
from engine.checks.disk import find_disk, is_writable, time_the_disk
from engine.checks.sizes import Sizes, accumulates, uses_gpus
from engine.process.hardware import GIB, Hardware, this_machine
from engine.process.layout import count_shards, saves_shards

log = logging.getLogger(__name__)

LIBRARY_BYTES = GIB // 2  # of each process, before it builds a model
GRACE_SECONDS = 30  # SLURM's default KillWait, from a preemption to the kill


def fits_here(sizes: Sizes, on_cpu: bool) -> bool:
    """Whether one process on this machine can train the whole model, save it and compare two."""
    here, to_save = this_machine(), sizes.checkpoint + 2 * sizes.weights
    if on_cpu or here.gpu_bytes is None:
        return sizes.state + to_save <= (here.host_bytes or 0)
    return sizes.state <= here.gpu_bytes and to_save <= (here.host_bytes or 0)


@dataclass
class Estimate:
    """For those settings on that hardware."""

    cfg: Config
    hardware: Hardware
    sizes: Sizes

    @property
    def is_fsdp(self) -> bool:
        return self.cfg.parallel == "fsdp"

    @property
    def saves_shards(self) -> bool:
        return saves_shards(self.cfg, self.cfg.parallel, self.sizes.checkpoint)

    @property
    def shards(self) -> int:
        return count_shards(self.cfg.shard_size, self.hardware.processes) if self.is_fsdp else 1

    def check(self) -> Iterator[str]:
        yield from self.check_device()
        yield from self.check_host()
        if is_writable(disk := find_disk(self.cfg)):
            self.note_save_time(time_the_disk(disk, self.sizes.checkpoint))

    def on_a_device(self) -> dict[str, int]:
        parts = {"weights, gradients and optimizer": self.sizes.state // self.shards}
        if self.is_fsdp:
            parts["gathered blocks"] = self.sizes.gathered
        elif self.hardware.processes > 1 and accumulates(self.cfg, self.hardware):
            parts["DDP's buckets"] = self.sizes.gradients  # which else hold the only gradients
        return parts | {"activations": self.sizes.activations or 0}

    def on_a_host_at_the_start(self) -> dict[str, int]:
        """A resume takes no more, as it maps the checkpoint and copies it tensor by tensor."""
        sizes, tasks = self.sizes, self.hardware.tasks
        parts = {"libraries": tasks * LIBRARY_BYTES}
        if sizes.starts_empty:
            return parts | {"shards": tasks * sizes.weights // self.shards}
        return parts | {"whole models": tasks * (sizes.weights + sizes.moving_average)}

    def on_a_host_in_a_save(self) -> dict[str, int]:
        """The fullest one."""
        sizes, tasks = self.sizes, self.hardware.tasks
        parts = {"libraries": tasks * LIBRARY_BYTES}
        if not uses_gpus(self.cfg, self.hardware):
            parts["training"] = tasks * sum(self.on_a_device().values())
        if self.saves_shards:
            copy = sizes.checkpoint // self.hardware.nodes if self.cfg.background_save else 0
        elif self.cfg.background_save or self.is_fsdp:
            copy = sizes.checkpoint
        else:  # the rest is written tensor by tensor
            copy = sizes.weights if uses_gpus(self.cfg, self.hardware) else 0
        return parts | {"the copy to save": copy}

    def check_device(self) -> Iterator[str]:
        if self.sizes.activations is None:
            log.info("Activations are not counted, as the loss does not run on fake tensors.")
        if not uses_gpus(self.cfg, self.hardware):
            return
        need, limit = self.on_a_device(), self.hardware.gpu_bytes
        text = f"GPU needs about {_describe(need)}"
        if limit is None:
            log.info("Each %s. To compare, name its type, as in --gpus-per-node=h100:8.", text)
        elif sum(need.values()) <= limit:
            log.info("Each %s, and has at most %s.", text, _in_gib(limit))
        elif sum(need.values()) - need["activations"] <= limit:
            cure = "Lower --micro_batch_size, or recompute the activations."
            log.warning("Each %s, but has at most %s. %s", text, _in_gib(limit), cure)
        else:
            cure = "Shard over more GPUs." if self.is_fsdp else "Use --parallel fsdp on several."
            yield f"each {text}, but has at most {_in_gib(limit)}. {cure}"

    def check_host(self) -> Iterator[str]:
        start, save = self.on_a_host_at_the_start(), self.on_a_host_in_a_save()
        limit, source = self.hardware.host_bytes, self.hardware.source
        text = (
            f"host needs about {_describe(start)} to start or resume, and {_describe(save)} to save"
        )
        if limit is None:
            log.info("A %s; %s names no amount.", text, source)
        elif max(sum(start.values()), sum(save.values())) <= limit:
            log.info("A %s, and %s gives it %s.", text, source, _in_gib(limit))
        else:
            yield f"a {text}, but {source} gives it {_in_gib(limit)}."

    def note_save_time(self, bytes_per_second: float) -> None:
        writers = self.hardware.nodes if self.saves_shards else 1
        seconds = self.sizes.checkpoint / writers / bytes_per_second
        log.info(
            "A %s checkpoint of %s takes about %.1f s, if %d node(s) write at the %.0f MB/s that "
            "this one just did.",
            *("sharded" if self.saves_shards else "whole", _in_gib(self.sizes.checkpoint)),
            *(seconds, writers, bytes_per_second / 1e6),
        )
        warning = self.hardware.warning_seconds
        # A signal may find one save under way, and the last one waits for that.
        if warning and 2 * seconds > warning:
            log.warning(
                "Two saves may outlast the %d s before the time limit, and the job would not be "
                "requeued. Raise the number in %s's --signal to %d or more.",
                *(warning, self.hardware.source, 3 * seconds),
            )
        if warning and seconds > GRACE_SECONDS:
            log.warning(
                "A save outlasts the %d s that SLURM gives a preempted job by default, so a "
                "preemption costs the steps since the last one. --save_minutes limits that.",
                GRACE_SECONDS,
            )


def _describe(parts: Mapping[str, int]) -> str:
    listed = "; ".join(f"{name} {size / GIB:,.1f}" for name, size in parts.items())
    return f"{_in_gib(sum(parts.values()))} ({listed})"


def _in_gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"
