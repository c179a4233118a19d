"""Fit the batch sizes to a number of processes, or say which sizes would fit."""

import logging
import math
from collections.abc import Collection

from utils.data import BatchPlan
from utils.errors import UsageError

log = logging.getLogger(__name__)


def plan_batches(
    batch_size: int,
    micro_batch_size: int,
    world_size: int = 1,
    *,
    accumulation_steps: int | None = None,
    devices_per_process: int = 1,
    given: Collection[str] = ("batch_size", "micro_batch_size"),
    even: bool = False,
) -> BatchPlan:
    """Fit the sizes to the hardware. Those named in `given` are the user's, and never change.

    `even` demands the same number of micro-batches on every rank, as SyncBatchNorm does.
    """
    replicas = world_size * devices_per_process
    if accumulation_steps is not None:
        passes = accumulation_steps * replicas
        if "batch_size" not in given:
            batch_size = micro_batch_size * passes
        elif "micro_batch_size" not in given and batch_size % passes == 0:
            micro_batch_size = batch_size // passes
        elif batch_size != micro_batch_size * passes:
            nearest = _multiples_near(batch_size, passes)
            if "micro_batch_size" in given:
                nearest = str(micro_batch_size * passes)
            raise UsageError(
                f"batch_size {batch_size} cannot be made of {accumulation_steps} accumulation "
                f"steps on {replicas} device(s). Use --batch_size {nearest}, or leave "
                "--accumulation_steps out."
            )

    # A size fits if it divides the batch into at least one micro-batch for each device.
    micro_batch_counts = range(replicas, batch_size + 1, replicas if even else 1)
    fitting = [batch_size // count for count in micro_batch_counts if batch_size % count == 0]
    if micro_batch_size not in fitting:
        if "micro_batch_size" in given or not fitting:
            raise _sizes_do_not_fit(batch_size, micro_batch_size, replicas, fitting, even)
        smaller = max(size for size in fitting if size < micro_batch_size)
        level = logging.INFO if smaller > 1 else logging.WARNING  # 1 is slow, and bad for BatchNorm
        message = "micro_batch_size shrinks from %d to %d, to fit batch_size %d on %d device(s)."
        log.log(level, message, micro_batch_size, smaller, batch_size, replicas)
        micro_batch_size = smaller
    return BatchPlan(batch_size, micro_batch_size, world_size, devices_per_process)


def _sizes_do_not_fit(
    batch: int, micro: int, replicas: int, fitting: list[int], even: bool
) -> UsageError:
    if batch % micro:
        cause = f"batch_size {batch} is not a multiple of micro_batch_size {micro}"
    elif batch // micro < replicas:
        cause = f"batch_size {batch} holds {batch // micro} micro-batch(es) of {micro}"
        cause += f", too few for {replicas} devices"
    else:
        cause = f"SyncBatchNorm needs the same number of micro-batches on all {replicas} devices"
    unit = micro * replicas if even else micro
    remedy = f"--batch_size {_multiples_near(max(batch, micro * replicas), unit)}"
    if fitting:
        nearest_two = sorted(fitting, key=lambda size: abs(size - micro))[:2]
        sizes = " or ".join(str(size) for size in sorted(nearest_two))
        remedy = f"--micro_batch_size {sizes}, or {remedy}"
    return UsageError(f"{cause}. Use {remedy}.")


def _multiples_near(number: int, unit: int) -> str:
    below = max(1, number // unit) * unit
    above = math.ceil(number / unit) * unit
    return str(below) if below == above else f"{below} or {above}"


def describe_plan(plan: BatchPlan) -> str:
    passes = f"{plan.accumulation_steps}"
    if plan.micro_batches % plan.replicas:
        passes = f"{plan.accumulation_steps - 1} or {passes}"
    unit = "processes" if plan.devices_per_process == 1 else "GPUs"
    return (
        f"micro-batch {plan.micro_batch_size} x accumulation {passes} "
        f"x {unit} {plan.replicas} = {plan.batch_size}"
    )
