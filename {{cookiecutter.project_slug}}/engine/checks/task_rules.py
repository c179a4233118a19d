"""Test a task against the rules in tasks/base.py, on a few samples and without the loop."""

import logging
from collections.abc import Iterator

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from engine.checks.losses import check_loss
from engine.checks.metrics import check_evaluation
from engine.checks.probe import Probe, build_probe, without_tf32
from engine.checks.randomness import (
    check_order,
    check_passes,
    check_samples,
    compare_starts,
    describe_start,
)
from engine.checks.state import check_buffers
from tasks.settings import TaskSettings

log = logging.getLogger(__name__)


def check_task(settings: TaskSettings, device: torch.device, batch_norm: str) -> Iterator[str]:
    """Each problem, with its cure. What is only worth knowing goes to the log."""
    with without_tf32():
        problems = list(check_seeding(settings, device))
        yield from problems
        probe = build_probe(settings, device)
        if not problems:  # or else any two results would differ
            yield from list(check_buffers(probe)) or check_loss(probe)
            yield from check_evaluation(probe)
        _note_batch_norm(probe, batch_norm)


def check_seeding(settings: TaskSettings, device: torch.device | str = "cpu") -> Iterator[str]:
    first_start = describe_start(build_probe(settings, device))
    probe = build_probe(settings, device)
    second_start = describe_start(probe)
    problems = dict.fromkeys(check_samples(probe))
    yield from problems or compare_starts(first_start, second_start)
    yield from check_order(probe)
    yield from check_passes(probe)


def _note_batch_norm(probe: Probe, mode: str) -> None:
    if mode == "auto":
        mode = probe.task.recipe(probe.model, "adamw").batch_norm
    if mode != "frozen" and any(isinstance(m, _BatchNorm) for m in probe.model.modules()):
        log.info(
            "Note: BatchNorm couples the samples of a micro-batch. The updates are the same on "
            "any number of processes only with the same --micro_batch_size."
        )
