"""`train.py --check`: find what would stop or corrupt a run, before it waits in a queue."""

import contextlib
import copy
import json
import logging
import os
import re
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from config import Config
from tasks.base import find_task_class
from utils.checkpoint import list_checkpoints, read_meta
from utils.data import plan_batches
from utils.distributed import end_training
from utils.errors import RunError, UnreadableSample, UsageError
from utils.launcher import find_launcher
from utils.logs import init_logger
from utils.resume import Progress
from utils.signals import EXIT_STATUS

log = logging.getLogger("preflight")

BATCH_SCRIPT = Path(__file__).parent / "scripts" / "slurm.sbatch"


def check_run(cfg: Config, train: Callable[[Config], int]) -> int:
    """Report all problems at once, and return the exit status. `train` is the real loop."""
    if find_launcher().world_size > 1:
        raise UsageError("--check is for plain python. It reads the batch script by itself.")
    for number, status in EXIT_STATUS.items():  # nothing to save, but a folder to remove
        signal.signal(number, lambda *_, status=status: sys.exit(status))
    init_logger(stdout_only=True, quiet=cfg.quiet)
    problems: dict[str, None] = {}
    for findings in (check_batches(cfg), check_data(cfg), check_trial(cfg, train)):
        try:
            for problem in findings:
                problems[problem] = None
        except (UsageError, RunError) as error:
            problems[str(error)] = None
        except Exception as error:
            traceback.print_exception(error)
            problems[f"{type(error).__name__}: {error} (see the traceback above)"] = None
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise UsageError(f"{len(problems)} problem(s) would stop or corrupt the run:{listed}")
    log.info("No problems found.")
    return 0


def check_batches(cfg: Config) -> Iterator[str]:
    nodes, tasks, gpus = read_hardware()
    where = "scripts/slurm.sbatch" if BATCH_SCRIPT.exists() else "this machine"
    if 0 < gpus < tasks and cfg.device != "cpu":
        yield f"{where} starts {tasks} tasks on a node with {gpus} GPU(s)."
    if cfg.parallel == "dp" and nodes * tasks > 1:
        yield f"parallel dp is for one process, but {where} starts {nodes * tasks}."
    if not gpus and (cfg.device.startswith("cuda") or cfg.batch_norm == "sync"):
        yield f"device {cfg.device} with batch_norm {cfg.batch_norm} needs GPUs; {where} has none."
    if cfg.logger_rank >= nodes * tasks:
        yield f"logger_rank is {cfg.logger_rank}, but {where} starts {nodes * tasks} process(es)."
    drives_all = nodes * tasks == 1 and cfg.parallel in ("auto", "dp")
    try:
        plan = plan_batches(
            cfg.batch_size,
            cfg.micro_batch_size,
            nodes * tasks,
            accumulation_steps=cfg.accumulation_steps,
            devices_per_process=max(1, gpus) if drives_all else 1,
            given=cfg.given,
            even=cfg.batch_norm == "sync",
        )
        log.info("On the %d node(s) of %s: %s", nodes, where, plan)
    except UsageError as error:
        yield f"on the {nodes} node(s) of {where}, {error}"


def read_hardware() -> tuple[int, int, int]:
    """The nodes, and each one's tasks and GPUs: the batch script's, or else this machine's."""
    if not BATCH_SCRIPT.exists():
        return 1, max(1, torch.cuda.device_count()), torch.cuda.device_count()
    options = " ".join(re.findall(r"^#SBATCH([^#\n]*)", BATCH_SCRIPT.read_text(), re.MULTILINE))

    def number(name: str) -> int:
        found = re.findall(rf" (?:{name})[= :]*(?:[\w.-]+:)?(\d+)", options)
        return int(found[-1]) if found else 0

    nodes = number("--nodes|-N") or 1
    tasks = number("--ntasks-per-node") or max(1, number("--ntasks|-n") // nodes)
    gpus = number("--gpus-per-node|--gres[= ]gpu") or tasks * number("--gpus-per-task")
    return nodes, tasks, gpus or number("--gpus|-G") // nodes


def check_data(cfg: Config) -> Iterator[str]:
    skipped = 0
    for finding in find_task_class(cfg.task.name).audit(copy.deepcopy(cfg.task)):
        if isinstance(finding, UnreadableSample) and cfg.unreadable == "skip":
            log.warning("Unreadable: %s", finding)
            skipped += 1
        else:
            yield str(finding)
    if skipped:
        log.warning("A run will skip those %d unreadable sample(s).", skipped)


def check_trial(cfg: Config, train: Callable[[Config], int]) -> Iterator[str]:
    """Train, evaluate, save and resume, on the disk that the run would use."""
    run_dir = Path(cfg.output_dir or "runs").absolute()
    disk = next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())
    if not disk.is_dir() or not os.access(disk, os.W_OK):
        yield f"cannot write the run to {disk}."
        disk = Path(tempfile.gettempdir())
    log.info("Fetching the model, then trying a step, an evaluation and a checkpoint")
    with tempfile.TemporaryDirectory(prefix=".check-", dir=disk) as folder:
        for step in (1, 2):
            with _as_only_rank(quiet=cfg.quiet):
                train(_trial_settings(cfg, Path(folder), step))
        trial = list_checkpoints(Path(folder, "run/checkpoints"))[-1]
        size, meta = _bytes_in(trial), read_meta(trial)
        row = json.loads(Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1])
    for key in ("train/loss", "val/loss"):
        if row.get(key, 0) is None:
            yield f"{key} is not finite in the second step."

    earlier = list_checkpoints(run_dir / "checkpoints")
    # Beside those that are kept: the best, and the one that is being written.
    needed, free = (
        size * max(1, cfg.keep_checkpoints + 2 - len(earlier)),
        shutil.disk_usage(disk).free,
    )
    room = f"checkpoints of {size / 1e6:,.1f} MB need {needed / 1e6:,.1f} MB"
    room += f", and {disk} has {free / 1e6:,.0f} MB free"
    if needed > free:
        yield f"{room}. Lower --keep_checkpoints, or use another --output_dir."
    else:
        log.info("That worked; %s.", room)
    if earlier:
        Progress(**read_meta(earlier[-1])["progress"]).check_data(meta["progress"]["data"])


def _trial_settings(cfg: Config, folder: Path, step: int) -> Config:
    """Two samples a step, which a login node can afford."""
    trial = copy.deepcopy(cfg)
    trial.output_dir, trial.dist_url = str(folder / "run"), f"file://{folder}/meeting{step}"
    trial.batch_size = trial.micro_batch_size = trial.eval_batch_size = 2
    trial.steps, trial.stop_at, trial.eval_every, trial.eval_at_start = 2, step, 1, False
    trial.accumulation_steps, trial.logger_rank, trial.num_workers, trial.saved = None, 0, 0, {}
    trial.tracker.name, trial.patience = "none", None
    trial.quiet, trial.stdout_only, trial.profile = True, True, False
    if cfg.saved and not Path(cfg.init_from or "").exists():  # a resume no longer needs it
        trial.init_from = None
    if cfg.device == "cpu" or not torch.cuda.is_available():
        trial.device, trial.precision, trial.compile = "cpu", "fp32", False
        trial.batch_norm = "reduce" if cfg.batch_norm == "sync" else cfg.batch_norm
    return trial


@contextlib.contextmanager
def _as_only_rank(quiet: bool) -> Iterator[None]:
    """A group of one, so that DDP or FSDP2 gets to object to the model."""
    os.environ.update(RANK="0", WORLD_SIZE="1")
    # What the data has to say has been said, but --init_from's report is new.
    logging.getLogger("tasks").setLevel(logging.ERROR)
    try:
        yield
    finally:
        end_training()
        init_logger(stdout_only=True, quiet=quiet)


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
