#!/usr/bin/env python3
"""Run a hyperparameter sweep on this machine: one trial on each free GPU, or on the CPU.

python scripts/sweep.py sweep.txt --output_dir runs/rates --epochs 3

Each line of the file has the flags of one trial. Further flags go to every trial, and {index}
stands for the trial's number. After Ctrl-C or a kill, the same command goes on.
"""

import argparse
import contextlib
import fcntl
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

PROJECT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PROJECT))

from config import NOT_SAVED, WITHOUT_EFFECT
from engine.after.results import read_run
from engine.folder.history import read_starts
from engine.folder.ownership import is_run
from engine.settings.load import load_config
from engine.settings.parsing import Entry, split_flags
from engine.settings.saved import find_changed_settings
from utils.errors import UsageError
from utils.launcher import Launch, cpus_per_process
from utils.reading.missing import missing_path
from utils.runs.folder import make_folder
from utils.runs.signals import EXIT_STATUS, StopRequest
from utils.textfiles import read_blocks

# shlex would also begin a comment inside a word, and so read the path `a#2` as `a`.
QUOTED_OR_COMMENT = re.compile(r"""(\\.|'[^']*'|"(\\.|[^"\\])*")|(^|\s)#.*""")
MAY_CHANGE = {*WITHOUT_EFFECT, *NOT_SAVED} - {"branch_from", "accumulation_steps"}
MOST_MIB_OF_A_FREE_GPU = 500  # by memory, as a container does not see the processes of others


def read_sweep(path: Path) -> list[list[str]]:
    """Each line's words, split as a shell would but never run. Comments and blanks do not count."""
    if not path.is_file():
        raise missing_path("the sweep file", path)
    lines = []
    for number, line in enumerate("".join(read_blocks(path)).split("\n"), 1):
        try:
            words = shlex.split(QUOTED_OR_COMMENT.sub(r"\1", line))
            if any(entry.key == "output_dir" for entry in split_flags(words)):
                raise UsageError("--output_dir belongs on the command line, for the whole sweep.")
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from error
        lines += [words] if words else []
    if not lines:
        raise UsageError(f"{path} has no line of flags.")
    return lines


def trial_flags(flags: list[str], index: int, sweep_dir: Path) -> list[str]:
    words = [word.replace("{index}", str(index)) for word in flags]
    return [*words, "--output_dir", str(sweep_dir / f"task_{index}")]


@dataclass
class Trial:
    folder: Path
    flags: list[str]
    is_finished: bool = False
    device: str | None = None

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    def end_of_log(self) -> str:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 4096))
            return file.read().decode(errors="replace").strip()

    def describe_progress(self) -> str:
        steps = re.findall(r"step (\d+/\d+)", self.end_of_log())
        return f"{self.folder.name} {steps[-1] if steps else '...'}"

    def describe_failure(self, status: int) -> str:
        text = self.end_of_log()
        _, found, error = f"\n{text}".rpartition("\nerror: ")
        cause = error if found else text.rpartition("\n")[2]
        how = f"status {status}" if status > 0 else f"signal {-status}"
        return f"error: {self.folder.name} failed with {how}, see {self.log}: {cause}"


def with_effect(flags: list[str]) -> list[Entry]:
    return [entry for entry in split_flags(flags) if entry.key not in MAY_CHANGE]


def plan_trial(flags: list[str]) -> Trial:
    trial = Trial(Path(flags[-1]), flags)
    asked = with_effect(flags)
    if starts := read_starts(trial.folder):
        # A resume keeps the settings that it is not given, so it would mix the two lines.
        began_with = shlex.split(starts[0]["command"].partition("train.py")[2].removeprefix("'"))
        if with_effect(began_with) != asked:
            raise UsageError(
                f"{trial.folder} began with `{shlex.join(began_with)}`, but would now get "
                f"`{shlex.join(flags)}`. Undo the change, and add new lines at the file's end. "
                "Or remove that folder to train it anew, or use another --output_dir."
            )
    try:
        cfg = load_config(flags)
    except UsageError as error:  # it gets its turn, as it may need what an earlier trial writes
        print(f"warning: {trial.folder.name} may fail: {error}", file=sys.stderr)
        return trial
    trial.device = cfg.device
    # After an edit of a --config file, train.py decides what becomes of the run.
    if starts and not find_changed_settings(cfg, {}):
        trial.is_finished = read_run(trial.folder, trial.folder.parent).is_finished
    return trial


def lock_sweep(folder: Path) -> int:
    """The trials inherit this lock, so a new sweep also waits for those of one that was killed."""
    lock = os.open(folder / ".sweep_lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(f"Waiting for another sweep in {folder}, or its trials, to end.", flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        print(f"warning: {folder} has no locks. Start no second sweep there.", file=sys.stderr)
    return lock


def find_gpus() -> list[str]:
    """By their names in CUDA_VISIBLE_DEVICES."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi counts them
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return [name.strip() for name in visible.split(",")][:count]


def is_busy(gpu: str) -> bool:
    command = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.used", "--format=csv,noheader"]
    with contextlib.suppress(OSError, ValueError):  # without an answer, it counts as free
        answer = subprocess.run(command, capture_output=True, text=True).stdout
        return int(answer.partition(" ")[0]) > MOST_MIB_OF_A_FREE_GPU
    return False


def start(trial: Trial, gpu: str | None, at_once: int, lock: int) -> subprocess.Popen[bytes]:
    of_a_launcher = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    env = {name: value for name, value in os.environ.items() if name not in of_a_launcher}
    env["TORCHELASTIC_RUN_ID"] = "sweep"  # with it, train.py ends when its parent is killed
    # For threads and loader workers. The last trials get no more, as that would change their bits.
    env["LOKY_MAX_CPU_COUNT"] = str(max(1, cpus_per_process(Launch()) // at_once))
    if gpu:
        env["CUDA_VISIBLE_DEVICES"] = gpu
    tqdm.write(f"{trial.folder.name} on GPU {gpu}" if gpu else f"{trial.folder.name} starts")
    command = [sys.executable, str(PROJECT / "train.py"), *trial.flags]
    with trial.log.open("wb") as log:
        return subprocess.Popen(command, env=env, stdout=log, stderr=log, pass_fds=[lock])


def run_trials(trials: list[Trial], options: argparse.Namespace, lock: int) -> list[str]:
    """It returns the failures. On a signal, it exits once the trials have saved."""
    waiting = [trial for trial in trials if not trial.is_finished]
    devices = {trial.device for trial in trials if trial.device}
    gpus = find_gpus() if waiting and devices != {"cpu"} else []
    slots: list[str | None] = [*gpus] or [None] * (options.jobs or 1)
    at_once = min(options.jobs or len(slots), len(slots))
    if not options.share_gpus and (busy := list(filter(is_busy, gpus))):
        print(f"GPU {', '.join(busy)}: in use, so left out until free. --share_gpus takes it now.")
    running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}
    stop, failures = StopRequest(), []
    bar = tqdm(initial=len(trials) - len(waiting), total=len(trials), leave=False, disable=None)
    while (waiting or running) and not stop:
        for slot, gpu in enumerate(slots):
            has_room = waiting and slot not in running and len(running) < at_once
            if has_room and (not gpu or options.share_gpus or not is_busy(gpu)):
                trial = waiting.pop(0)
                running[slot] = trial, start(trial, gpu, at_once, lock)
        progress = ", ".join(trial.describe_progress() for trial, _ in running.values())
        bar.set_postfix_str(progress or "waiting for a free GPU")
        time.sleep(0.5)
        for slot, (trial, process) in list(running.items()):
            if process.poll() is not None and not stop:
                del running[slot]
                bar.update()
                ended = len(trials) - len(waiting) - len(running)
                tqdm.write(f"{trial.folder.name} has ended ({ended} of {len(trials)})")
                if process.returncode:
                    failures.append(trial.describe_failure(process.returncode))
                    tqdm.write(failures[-1], sys.stderr)
    for _, process in running.values():
        process.terminate()
    for _, process in running.values():
        process.wait()
    bar.close()
    if stop:
        print("Stopped. The same command goes on.", file=sys.stderr)
        sys.exit(EXIT_STATUS[min(stop.received)])
    return failures


def main(options: argparse.Namespace, flags: list[str]) -> int:
    lines, folder = read_sweep(options.file), options.output_dir.expanduser()
    if options.jobs is not None and options.jobs < 1:
        raise UsageError("--jobs must be 1 or more.")
    if is_run(folder):
        raise UsageError(f"{folder} is a single run. Give a folder for task_0, task_1 and so on.")
    lock = lock_sweep(make_folder(folder))
    trials = [plan_trial(trial_flags(flags + line, i, folder)) for i, line in enumerate(lines)]
    failures = run_trials(trials, options, lock)
    status = subprocess.call([sys.executable, PROJECT / "compare.py", folder])
    for failure in failures:  # again, as they have long scrolled away
        print(failure, file=sys.stderr)
    return 1 if failures else status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--output_dir", type=Path, required=True, help="for task_0, task_1, ...")
    parser.add_argument("--jobs", type=int, help="trials at once; by default one, or one a GPU")
    parser.add_argument("--share_gpus", action="store_true", help="also take GPUs that are in use")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` makes it ignored
    try:
        sys.exit(main(*parser.parse_known_args()))
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped before any trial began.\n")
