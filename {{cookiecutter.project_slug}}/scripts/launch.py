"""torchrun for train.py, as torchrun.sh calls it: `launch.py TORCHRUN_FLAGS -- TRAIN_FLAGS`.

torchrun's own command answers every mistake and every signal with a traceback and status 1. This
one checks the settings before it starts anything, and exits with the workers' status.
"""

import logging
import os
import signal
import sys
import threading
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PROJECT))

from utils.errors import UsageError
from utils.launcher import Launch, cpus_per_process
from utils.runs.signals import EXIT_STATUS, stop_signals

SECONDS_TO_SAVE = 600  # torchrun would kill its workers 30 seconds after a signal


def quit_on_second_ctrl_c() -> None:
    """torchrun's handlers would only start waiting anew. The workers end when this process does."""

    def watch() -> None:
        interrupts = 0
        while interrupts < 2:
            interrupts += os.read(reader, 1)[0] == signal.SIGINT
        os._exit(EXIT_STATUS[signal.SIGINT])

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)  # gets the number of every signal, whoever handles it
    threading.Thread(target=watch, daemon=True).start()


def stop_before_the_start(number: int, frame: object) -> None:
    """Until there are workers, there is nothing to save. An import may swallow exceptions."""
    os.write(2, f"Stopped by {signal.Signals(number).name} before training began.\n".encode())
    os._exit(EXIT_STATUS[signal.Signals(number)])


def main(torchrun_flags: list[str], train_flags: list[str]) -> int:
    for number in stop_signals():
        signal.signal(number, stop_before_the_start)
    script = train_flags.pop(0) if train_flags[:1] == ["evaluate.py"] else "train.py"
    try:
        if script == "train.py" and (PROJECT / "engine/settings").is_dir():  # else workers do
            from engine.settings.load import load_config

            load_config(train_flags)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    arguments = torchrun.parse_args([*torchrun_flags, str(PROJECT / script)])
    arguments.training_script_args = train_flags
    arguments.signals_to_handle = ",".join(number.name for number in stop_signals())
    if arguments.nproc_per_node == "gpu":
        arguments.nproc_per_node = str(max(1, torch.cuda.device_count()))
    cpus = cpus_per_process(Launch("torchrun", local_world_size=int(arguments.nproc_per_node)))
    os.environ.setdefault("OMP_NUM_THREADS", str(min(cpus, torch.get_num_threads())))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    logging.disable(logging.ERROR)  # the workers say what went wrong, and say it once

    quit_on_second_ctrl_c()
    try:
        torchrun.run(arguments)
    except SignalException as error:
        return EXIT_STATUS[error.sigval]
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            # Workers catch SIGTERM and report their own errors; no one else tells of a kill.
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                print(f"error: rank {rank} was killed by {failure.signal_name()}.", file=sys.stderr)
        statuses = {failure.exitcode for failure in error.failures.values()}
        return next((status for status in (2, *EXIT_STATUS.values()) if status in statuses), 1)
    return 0


if __name__ == "__main__":
    separator = sys.argv.index("--")
    sys.exit(main(sys.argv[1:separator], sys.argv[separator + 1 :]))
