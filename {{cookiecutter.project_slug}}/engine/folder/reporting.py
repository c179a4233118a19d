"""Show a run's numbers: the banner, the progress bar, the log, metrics.jsonl and TensorBoard."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from tqdm import tqdm

from config import Config
from engine.folder.history import with_nan
from engine.folder.showing import add_scalars, add_settings, as_number, show
from engine.loop.data import Data
from engine.options.tracking import TrackerProcess
from engine.process.batch_sizes import describe_plan
from engine.settings.parsing import flatten
from engine.settings.saved import settings_to_save
from utils.distributed import NoOp, World
from utils.errors import UsageError
from utils.logs import FILE_ONLY, init_tb_logger
from utils.precision import resolve_precision
from utils.runs.folder import drop_rows_after, format_row
from utils.summary import get_net_params

log = logging.getLogger(__name__)

Metrics = Mapping[str, float]

LARGE_WAIT = 0.1
SECONDS_BEFORE_HINT = 20
SECONDS_BETWEEN_CURVE_UPDATES = 1


def log_banner(
    cfg: Config, world: World, parallel: str, state: Mapping[str, Any], data: Data, steps: int
) -> None:
    on_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if on_gpu else world.device.type
    model, optimizer, scheduler = state["model"], state["optimizer"], state["scheduler"]
    peak, of_the_task = float(scheduler.base_lrs[0]), getattr(scheduler, "scheduler", None)
    schedule = cfg.scheduler.name if of_the_task is None else type(of_the_task).__name__
    schedule += f" after {cfg.scheduler.warmup_steps} of warm-up" * (of_the_task is None)
    groups, names = optimizer.param_groups, ("weight_decay", "betas", "eps", "momentum")
    decaying = max(groups, key=lambda group: group.get("weight_decay") or 0)
    per_epoch = data.order.steps_per_epoch
    lines = {
        "torch": torch.__version__,
        "device": f"{device}, {torch.get_num_threads()} CPU thread(s) a process",
        "processes": f"{world.world_size} on {world.nodes} node(s), parallel: {parallel}",
        "precision": resolve_precision(cfg.precision, world.device),
        "batch": "planned by the task" if data.is_planned else describe_plan(data.plan),
        "steps": f"{steps:,} ({per_epoch:,.1f} an epoch)" if per_epoch else f"{steps:,}",
        "learning rate": f"{peak:g}, {type(optimizer).__name__}, {schedule}",
        "lr scales": cfg.optimizer.lr_scales,
        "optimizer": ", ".join(f"{name} {decaying[name]}" for name in names if name in decaying),
        "clipping": "none" if cfg.clip.mode == "none" else f"{cfg.clip.mode} {cfg.clip.threshold}",
        "moving average": cfg.ema_decay,
        "dropout": cfg.dropout,
        "BatchNorm": "frozen" * (cfg.batch_norm == "frozen"),
        "parameters": f"{get_net_params(model, False):,} ({get_net_params(model):,} trainable)",
        "run folder": cfg.output_dir,
    }
    banner = "\n".join(f"  {name:<14} {value}" for name, value in lines.items() if value)
    log.info("\n%s\n", banner)


class Reporter:
    """For the logging rank. Rows past `finished_step` are dropped, as they will be made again."""

    def __init__(self, cfg: Config, run_dir: Path, finished_step: int, total_steps: int) -> None:
        self.total_steps = total_steps
        self.waiting_since: float | None = None
        self.has_hinted = False
        self.cure_for_waiting = ""
        self.unsent: list[tuple[int, dict[str, float]]] = []
        self.notes: dict[tuple[int, float], dict[str, float]] = {}  # by step and epoch
        self.sent_at = time.monotonic()
        drop_rows_after(finished_step, run_dir)
        self.rows = (run_dir / "metrics.jsonl").open("a", encoding="utf-8")
        self.tensorboard = init_tb_logger(
            run_dir / "tensorboard", logger_rank=cfg.logger_rank, purge_step=finished_step + 1
        )
        add_settings(self.tensorboard, flatten(settings_to_save(cfg)), max(0, finished_step))
        self.tracker: Any = NoOp()
        if cfg.tracker.name != "none":
            self.tracker = TrackerProcess(cfg.tracker, run_dir)
        self.bar = tqdm(
            initial=max(0, finished_step),
            total=total_steps,
            unit="step",
            dynamic_ncols=True,
            leave=False,
            file=sys.stdout,
            disable=cfg.quiet or not sys.stdout.isatty(),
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

    def inherit(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Begin a branch's metrics and curves with its parent's."""
        for row in rows:
            print(json.dumps(row), file=self.rows, flush=True)
            metrics = {key: value for key, value in with_nan(row).items() if "/" in key}
            add_scalars(self.tensorboard, metrics, row["step"])
        self.flush(0)

    def note(self, step: int, epoch: float, name: str, value: Any) -> None:
        """A number waits for its step's row."""
        if (number := as_number(name, value)) is None:
            show(self.tensorboard, f"train/{name}", value, step)
        else:
            self.notes.setdefault((step, epoch), {})[name] = number

    def with_notes(self, step: int, epoch: float, train: Metrics) -> dict[str, float]:
        numbers = self.notes.pop((step, epoch), {})
        if taken := numbers.keys() & train.keys():
            raise UsageError(f"run.log() was given the name {taken.pop()!r}, which is taken.")
        return {**train, **numbers}

    def _write_notes(self, last_step: int) -> None:
        """In rows of their own, as their steps had none."""
        for step, epoch in [each for each in self.notes if each[0] <= last_step]:
            self._add_row(step, epoch, {"train": self.notes.pop((step, epoch))})

    def _add_row(self, step: int, epoch: float, splits: Mapping[str, Metrics]) -> None:
        row = {f"{split}/{key}": value for split in splits for key, value in splits[split].items()}
        self.unsent.append((step, row))
        if time.monotonic() > self.sent_at + SECONDS_BETWEEN_CURVE_UPDATES:
            self._send_curves()
        print(format_row(step, epoch, row), file=self.rows, flush=True)

    def write(
        self, step: int, epoch: float, train: Metrics, validation: dict[str, Metrics]
    ) -> None:
        """Log one step. `validation` has each split's metrics, if the step was evaluated."""
        self._write_notes(step - 1)
        train = self.with_notes(step, epoch, train)
        self._add_row(step, epoch, {"train": train, **validation})

        where = f"step {step}/{self.total_steps}  epoch {epoch:.2f}"
        has_bar = not self.bar.disable
        if train:
            log.info("%s  %s", where, _format(train), extra=FILE_ONLY if has_bar else None)
        for split, metrics in validation.items():
            log.info("%s  %s: %s", where, split, _format(metrics))
        if has_bar:
            shown = {k: v for k, v in train.items() if k == "loss" or k.endswith("_per_s")}
            self.bar.set_postfix_str(_format(shown), refresh=False)
        self._watch_data_wait(train.get("data_wait", 0))

    def _send_curves(self) -> None:
        """In bursts: each time TensorBoard's thread wakes, it slows training down."""
        for step, row in self.unsent:
            add_scalars(self.tensorboard, row, step)
        self.unsent = []
        self.sent_at = time.monotonic()
        self.tracker.check()

    def _watch_data_wait(self, share: float) -> None:
        """Give one hint, when the share has stayed large for a while."""
        if share <= LARGE_WAIT or self.has_hinted:
            self.waiting_since = None
            return
        self.waiting_since = self.waiting_since or time.monotonic()
        if time.monotonic() - self.waiting_since >= SECONDS_BEFORE_HINT:
            self.has_hinted = True
            hint = f"Hint: {share:.0%} of the time goes to waiting for data."
            log.info("%s %s", hint, self.cure_for_waiting)

    def show(self, step: int, examples: Mapping[str, Any], split: str = "val") -> None:
        for name, example in examples.items():
            show(self.tensorboard, name if split == "val" else f"{split}/{name}", example, step)

    def flush(self, step: int) -> None:
        """Call it before a save, so that no checkpoint is ever ahead of the curves."""
        self._write_notes(step)
        self._send_curves()
        self.tensorboard.flush()
        os.fsync(self.rows.fileno())


def _format(values: Metrics) -> str:
    parts = []
    for name, value in values.items():
        style = ".0f" if abs(value) >= 1e3 else ".4g"
        parts.append(f"{name} {value:{style}}")
    return "  ".join(parts)
