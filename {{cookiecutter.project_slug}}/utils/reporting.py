"""Show a run's numbers: the banner, the progress bar, the log, metrics.jsonl and TensorBoard."""

import json
import logging
import math
import os
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from utils.distributed import NoOp, World, get_rank
from utils.files import write_atomically
from utils.logs import FILE_ONLY, add_scalars, add_settings, init_tb_logger
from utils.runs import flatten
from utils.tracking import TrackerProcess

log = logging.getLogger(__name__)

LARGE_WAIT, SECONDS_BEFORE_HINT = 0.3, 20
SECONDS_BETWEEN_CURVE_UPDATES = 1


def log_banner(world: World, parallel: str, facts: Mapping[str, object]) -> None:
    on_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if on_gpu else world.device.type
    lines = {
        "torch": torch.__version__,
        "device": f"{device}, {torch.get_num_threads()} CPU thread(s) a process",
        "processes": f"{world.world_size} on {world.nodes} node(s), parallel: {parallel}",
        **facts,
    }
    log.info("\n%s\n", "\n".join(f"  {name:<14} {value}" for name, value in lines.items() if value))


class Reporter:
    """For the logging rank. Rows past `finished_step` are dropped, as they will be made again."""

    def __init__(
        self,
        run_dir: Path,
        settings: Mapping[str, Any],
        finished_step: int,
        total_steps: int,
        quiet: bool = False,
    ) -> None:
        self.total_steps = total_steps
        self.starved_since: float | None = None
        self.unsent: list[tuple[int, dict[str, float]]] = []
        self.sent_at = time.monotonic()
        _drop_rows_after(finished_step, run_dir / "metrics.jsonl")
        self.rows = (run_dir / "metrics.jsonl").open("a", encoding="utf-8")
        self.tensorboard = init_tb_logger(
            run_dir / "tensorboard", logger_rank=get_rank(), purge_step=finished_step + 1
        )
        add_settings(self.tensorboard, flatten(settings), max(0, finished_step))
        name, project = settings["tracker"]["name"], settings["tracker"]["project"]
        self.tracker: Any = NoOp() if name == "none" else TrackerProcess(name, project, run_dir)
        self.bar = tqdm(
            initial=max(0, finished_step),
            total=total_steps,
            unit="step",
            dynamic_ncols=True,
            leave=False,
            file=sys.stdout,
            disable=quiet or not sys.stdout.isatty(),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *rest: object) -> None:
        self.bar.close()
        self._send_curves()
        self.tensorboard.close()
        self.rows.close()
        self.tracker.close(failed=error is not None)

    def advance(self, step: int) -> None:
        self.bar.update(step - self.bar.n)

    def write(
        self, step: int, epoch: float, train: Mapping[str, float], val: Mapping[str, float]
    ) -> None:
        row = {f"train/{k}": v for k, v in train.items()} | {f"val/{k}": v for k, v in val.items()}
        self.unsent.append((step, row))
        if time.monotonic() > self.sent_at + SECONDS_BETWEEN_CURVE_UPDATES:
            self._send_curves()
        valid = {key: value if math.isfinite(value) else None for key, value in row.items()}
        print(json.dumps({"step": step, "epoch": epoch, **valid}), file=self.rows, flush=True)

        where = f"step {step}/{self.total_steps}  epoch {epoch:.2f}"
        if train:
            log.info("%s  %s", where, _format(train), extra=None if self.bar.disable else FILE_ONLY)
        if val:
            log.info("%s  val: %s", where, _format(val))
        if not self.bar.disable:
            shown = {k: v for k, v in train.items() if k == "loss" or k.endswith("_per_s")}
            self.bar.set_postfix_str(_format(shown), refresh=False)
        self._watch_data_wait(train.get("data_wait", 0))

    def _send_curves(self) -> None:
        """In bursts: each time TensorBoard's thread wakes, it takes turns with training."""
        for step, row in self.unsent:
            add_scalars(self.tensorboard, row, step)
        self.unsent, self.sent_at = [], time.monotonic()
        self.tracker.check()

    def _watch_data_wait(self, share: float) -> None:
        """Give one hint, when the share has stayed large for a while."""
        if self.starved_since == math.inf:
            return
        self.starved_since = (
            (self.starved_since or time.monotonic()) if share > LARGE_WAIT else None
        )
        if self.starved_since and time.monotonic() - self.starved_since >= SECONDS_BEFORE_HINT:
            self.starved_since = math.inf
            log.info(
                "Hint: %.0f%% of the time goes to waiting for data. Try more --num_workers and "
                "CPUs, a local disk, or for images --task.cache_side.",
                100 * share,
            )

    def show(self, step: int, examples: Mapping[str, object]) -> None:
        """Pictures go to TensorBoard, and texts to the log too."""
        for name, example in examples.items():
            if isinstance(example, Image.Image):
                self.tensorboard.add_image(
                    name, np.array(example.convert("RGB")), step, dataformats="HWC"
                )
            elif isinstance(example, str):
                # A model can write anything, a terminal's control codes included.
                text = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in example)
                block = textwrap.indent(text, "    ")  # which Markdown leaves as it is
                self.tensorboard.add_text(name, block, step)
                log.info("%s at step %d:\n%s", name, step, block)

    def flush(self) -> None:
        """Call it before a save, so that no checkpoint is ever ahead of the curves."""
        self._send_curves()
        self.tensorboard.flush()
        os.fsync(self.rows.fileno())


def _format(values: Mapping[str, float]) -> str:
    return "  ".join(f"{k} {v:.0f}" if abs(v) >= 1e3 else f"{k} {v:.4g}" for k, v in values.items())


def _drop_rows_after(step: int, path: Path) -> None:
    if not path.exists():
        return
    kept = []
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
        try:
            if json.loads(line)["step"] <= step:
                kept.append(line + "\n")
        except ValueError:  # cut short by a kill
            continue
    write_atomically(path, "".join(kept))
