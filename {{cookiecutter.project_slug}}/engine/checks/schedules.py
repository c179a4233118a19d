"""A task's own scheduler is stepped after each update. Find one that was written for epochs."""

import copy
from collections.abc import Iterator
from typing import Any

MOST_STEPS_TRIED = 100_000
NEGLIGIBLE_SHARE = 1e-4  # of the peak


def check_schedule(own: Any, total_steps: int) -> Iterator[str]:
    """A copy of the scheduler is played forward, if it is an OwnScheduler that follows the step."""
    if getattr(own, "follows_metric", True):
        return
    parameters = [p for group in own.optimizer.param_groups for p in group["params"]]
    twin = copy.deepcopy(own, {id(item): item for item in [*parameters, own.optimizer.state]})
    rates = []
    for _ in range(min(total_steps, MOST_STEPS_TRIED)):
        rates.append(max(twin.get_last_lr()))
        twin.step()
    peak, last = max(rates), rates[-1]
    useful = max(step for step, rate in enumerate(rates, 1) if rate >= NEGLIGIBLE_SHARE * peak)
    moving = max((step for step, rate in enumerate(rates, 1) if rate != last), default=0)
    period = getattr(own.scheduler, "T_max", total_steps)
    if useful < len(rates) / 2:
        fault = f"has nearly stopped training after step {useful}, and ends at a rate of {last:.2g}"
    elif moving < len(rates) / 10 and last < peak / 2:
        fault = f"has made its last change after step {moving}, to a rate of {last:.2g}"
    elif period < total_steps / 4:
        fault = f"rises again after its T_max of {period} steps"
    else:
        return
    yield (
        f"build_scheduler() gave a {type(own.scheduler).__name__} that {fault}, in a run of "
        f"{total_steps:,} steps. It is stepped after each update, and not after each epoch, so "
        "work out its numbers from `total_steps`."
    )
