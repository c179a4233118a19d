"""Find the largest micro-batch that fits into the GPU's memory, by trying."""

import contextlib
import gc
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from config import Config
from engine.checks.trial_run import Trial, as_only_rank, trial_settings, tries_on_cpu
from engine.loop.task import plans_batches

log = logging.getLogger(__name__)

LARGEST_TRIED = 4096
SHARE_OF_THE_MEMORY = 0.9  # the rest is for NCCL, and for the gaps that a long run leaves


class Fitted(Exception):
    """It ends a try ahead of the evaluation and the save."""


def _end_after_two(step: int) -> None:
    if step == 2:
        raise Fitted


def check_memory(cfg: Config, train: Callable[[Config], int]) -> Iterator[str]:
    """Two steps of the real loop for each size. One process cannot show what FSDP2 would need."""
    if tries_on_cpu(cfg) or cfg.parallel == "fsdp" or plans_batches(cfg.task.name):
        return

    def try_size(size: int) -> None:
        log.info("Trying a micro-batch of %d", size)
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            as_only_rank(cfg.quiet),
            contextlib.suppress(Fitted),
        ):
            trial = trial_settings(cfg, Path(folder), Trial(cfg.batch_size, True, _end_after_two))
            # With two passes, as the second has the gradients of the first beside it.
            trial.micro_batch_size, trial.batch_size = size, 2 * size
            trial.eval_every = trial.save_every = trial.steps = max(trial.steps or 0, 3)
            trial.compile = trial.background_save = False
            train(trial)

    size = min(cfg.micro_batch_size, cfg.batch_size)
    largest = find_largest(size, try_size)
    if largest is None:
        yield "not even one sample fits into this GPU's memory. Try --parallel fsdp on several."
    elif largest < size:
        log.warning("A micro-batch of %d is too much for this GPU's memory, or nearly so.", size)
    if largest:
        log.info(
            "The largest that fitted into nine tenths of this GPU, uncompiled: "
            "--micro_batch_size %d. It must divide the batch_size, with one for each process.",
            largest,
        )


def find_largest(start: int, try_size: Callable[[int], None]) -> int | None:
    """Of `start` and its doubles, or else of its halves. None if not even one sample fits."""
    size = start
    if _fits(try_size, size):
        while 2 * size <= LARGEST_TRIED and _fits(try_size, 2 * size):
            size *= 2
        return size
    while size := size // 2:
        if _fits(try_size, size):
            return size
    return None


def _fits(try_size: Callable[[int], None], size: int) -> bool:
    _limit_memory(SHARE_OF_THE_MEMORY)
    try:
        try_size(size)
    except torch.OutOfMemoryError:
        return False
    finally:
        _limit_memory(1.0)
    return True


def _limit_memory(share: float) -> None:
    gc.collect()  # the last try's model may live on in a cycle
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(share)
