"""For `--check`: find the largest micro-batch that fits into the GPU's memory, by trying."""

import contextlib
import gc
import logging
import tempfile
from collections.abc import Iterator

import torch

from config import Config
from engine.checks.trial_run import Train, Trial, train_alone, trial_settings, tries_on_cpu
from engine.loop.task import plans_batches

log = logging.getLogger(__name__)

LARGEST_TRIED = 4096
SHARE_OF_THE_MEMORY = 0.9  # the rest is for NCCL, and for the gaps that a long run leaves


class Fitted(Exception):
    """It ends a try ahead of the evaluation and the save."""


def check_memory(cfg: Config, train: Train) -> Iterator[str]:
    """Two steps of the real loop for each size. One process cannot show what FSDP2 would need."""
    if tries_on_cpu(cfg) or cfg.parallel == "fsdp" or plans_batches(cfg.task.name):
        return
    size = given = min(cfg.micro_batch_size, cfg.batch_size)
    while size and not _fits(cfg, train, size):
        size //= 2
    while given <= size <= LARGEST_TRIED / 2 and _fits(cfg, train, 2 * size):
        size *= 2
    if not size:
        yield "not even one sample fits into this GPU's memory. Try --parallel fsdp on several."
        return
    if size < given:
        log.warning("A micro-batch of %d is too much for this GPU's memory, or nearly so.", given)
    log.info(
        "The largest that fitted into nine tenths of this GPU, uncompiled: "
        f"--micro_batch_size {size}. It must divide the batch_size, with one for each process."
    )


def _fits(cfg: Config, train: Train, size: int) -> bool:
    log.info("Trying a micro-batch of %d", size)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trial = trial_settings(cfg, folder, Trial(cfg.batch_size, after_update=_end_after_two))
        # With two passes, as the second has the gradients of the first beside it.
        trial.micro_batch_size, trial.batch_size = size, 2 * size
        trial.eval_every = trial.save_every = trial.steps = max(trial.steps or 0, 3)
        trial.compile = trial.background_save = False
        _limit_memory(SHARE_OF_THE_MEMORY)
        try:
            with contextlib.suppress(Fitted):
                train_alone(train, trial, cfg.quiet)
        except torch.OutOfMemoryError:
            return False
        finally:
            _limit_memory(1.0)
    return True


def _end_after_two(step: int) -> None:
    if step == 2:
        raise Fitted


def _limit_memory(share: float) -> None:
    gc.collect()  # the last try's model may live on in a cycle
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(share)
