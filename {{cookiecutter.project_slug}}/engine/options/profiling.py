"""`--profile`: a torch.profiler trace of a few steps."""

import logging
import os
from pathlib import Path
from typing import Any

from torch import profiler

from config import Config
from utils.distributed import NoOp, World

log = logging.getLogger(__name__)

STEPS_TO_SETTLE, STEPS_TRACED = 5, 5


def get_profiler(cfg: Config, steps_left: int, world: World) -> Any:
    """A context for the loop, whose `step()` ends each step."""
    if not cfg.profile:
        return NoOp()
    on_gpu = world.device.type == "cuda"
    if not on_gpu:  # or the tracer reports the missing GPU as an error
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    def write(result: profiler.profile) -> None:
        file = Path(cfg.output_dir or "", "profile", f"rank_{world.rank}.json")
        file.parent.mkdir(exist_ok=True)
        result.export_chrome_trace(str(file))
        column = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        table = result.key_averages().table(column, row_limit=10, max_name_column_width=40)
        log.info("%s\nThe trace is %s; Perfetto or chrome://tracing shows it.", table, file)

    kinds = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * on_gpu]
    settle = max(1, min(STEPS_TO_SETTLE, steps_left - STEPS_TRACED))
    plan = profiler.schedule(wait=settle - 1, warmup=1, active=STEPS_TRACED, repeat=1)
    return profiler.profile(activities=kinds, schedule=plan, on_trace_ready=write, acc_events=True)
