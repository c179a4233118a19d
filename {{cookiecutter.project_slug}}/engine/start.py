"""The ways into train.py's `main`: from the command line, and from Python.

It imports torch only once that is called, so that `--help` and the signal handlers come first.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from config import Config
from engine.folder.history import is_evaluation, with_nan
from engine.settings.load import as_words, load_config
from utils.errors import UsageError
from utils.launcher import find_launcher
from utils.reading.stopping import Stopped, current_stop
from utils.runs.folder import stream_rows
from utils.runs.signals import StopRequest

Main = Callable[[Config, StopRequest], int]


def read_command_line() -> tuple[Config, StopRequest]:
    """On --help, or on a mistake, print and exit. From here on, a signal only asks for a stop."""
    stop = StopRequest()
    try:
        return load_config(sys.argv[1:]), stop
    except UsageError as error:
        refuse(error)


def refuse(error: UsageError) -> NoReturn:
    if find_launcher().rank == 0:
        print(f"error: {error}", file=sys.stderr)
    else:
        time.sleep(2)  # a launcher kills all ranks when one exits, and rank 0 has yet to speak
    sys.exit(2)


def run_then_exit(main: Main, cfg: Config, stop: StopRequest) -> NoReturn:
    from utils.runs.exits import run_and_exit

    run_and_exit(lambda: _train_or_check(main, cfg, stop))


def run_in_this_process(main: Main, flags: Sequence[object]) -> dict[str, float]:
    """A mistake raises. It returns the last row of metrics.jsonl that has an evaluation."""
    from engine.process.in_process import borrowed_process

    words = as_words(flags)
    if {"-h", "--help"} & set(words):
        raise UsageError("for the help, run `python train.py --help`.")
    # In a SLURM job, all trials of a search would otherwise be one run.
    cfg = load_config(words, use_job_folder=False)
    cfg.command = shlex.join(["python", "train.py", *words])
    with borrowed_process() as stop:
        _train_or_check(main, cfg, stop)
    rows = stream_rows(Path(cfg.output_dir)) if cfg.output_dir else iter([])
    last_evaluation = {}
    for row in rows:
        if is_evaluation(row):
            last_evaluation = row
    return with_nan(last_evaluation)


def _train_or_check(main: Main, cfg: Config, stop: StopRequest) -> int:
    if cfg.bitwise:
        from engine.options.bitwise import fix_settings

        fix_settings(cfg)
    if cfg.parallel == "fsdp":
        # Large tensors get new memory several times as fast. torch looks when it makes its first.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if cfg.check:
        from engine.checks.preflight import check_run

        return check_run(cfg, partial(_train, main, stop=stop))
    return _train(main, cfg, stop)


def _train(main: Main, cfg: Config, stop: StopRequest) -> int:
    current_stop.set(stop)
    try:
        return main(cfg, stop)
    except Stopped as stopped:
        print("Stopped before the first step. The same command goes on.", file=sys.stderr)
        return stopped.args[0]
    except ValueError as error:  # only a forward pass shows this mistake
        if "Expected more than 1 value per channel" not in str(error):
            raise
        raise UsageError(
            "a BatchNorm layer got one value for each channel, and cannot take statistics of that. "
            "Raise --micro_batch_size to 2 or more, or add --batch_norm frozen."
        ) from error
    finally:
        current_stop.set(None)
