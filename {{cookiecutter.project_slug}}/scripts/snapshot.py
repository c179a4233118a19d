"""Freeze the code and settings of a SLURM job, as slurm.sbatch calls it: `snapshot.py DIR FLAGS`.

It works out the flags of each array index (0 without an array), and ends them with the run folder.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from sweep import read_sweep, trial_flags  # first, as the project's top may have a sweep.py too

PROJECT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PROJECT))

from engine.folder.run_dir import GIT_STATE_FILE, git_state
from engine.settings.load import find_output_dir, load_config, read_layers
from engine.settings.parsing import Entry, split_flags
from utils.errors import UsageError
from utils.files import write_atomically
from utils.runs.snapshots import new_job_folder, write_snapshot
from utils.storage.shared_disks import private_folder


def main(snapshot: Path, flags: list[str]) -> None:
    job_dir = Path(find_output_dir(flags) or new_job_folder(snapshot)).expanduser()
    is_array = "SLURM_ARRAY_TASK_ID" in os.environ
    if is_array:
        commands = array_commands(flags, job_dir)
    elif os.environ.get("SWEEP"):
        raise UsageError("SWEEP needs an array job, as in `sbatch --array 0-2`.")
    else:
        commands = {0: [*flags, "--output_dir", str(job_dir)]}
        load_config(commands[0])  # a mistake is found before anything is written

    # The tasks of an array start together. Each makes a copy, and the first to finish counts.
    with private_folder(snapshot.parent) as draft:
        (draft / GIT_STATE_FILE).write_text(json.dumps(git_state()))
        frozen = {i: with_frozen_configs(words, draft, snapshot) for i, words in commands.items()}
        write_snapshot(PROJECT, snapshot, draft, frozen, find_data(commands.values()))
    if is_array and os.environ.get("SWEEP"):  # for an index that is submitted again without it
        job_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(job_dir / "sweep.txt", Path(os.environ["SWEEP"]).read_bytes())


def array_commands(flags: list[str], job_dir: Path) -> dict[int, list[str]]:
    if (job_dir / "config.yaml").exists():
        raise UsageError(
            f"{job_dir} is a single run, but an array's --output_dir is the folder that holds "
            f"task_0, task_1 and so on. Did you mean {job_dir.parent}?"
        )
    first, last = (int(os.environ[f"SLURM_ARRAY_TASK_{end}"]) for end in ("MIN", "MAX"))
    kept = job_dir / "sweep.txt"
    sweep = Path(os.environ.get("SWEEP") or kept)
    lines: list[list[str]] = [[]] * (last + 1)
    if sweep != kept or kept.exists():
        lines = read_sweep(sweep)
        if last >= len(lines):
            raise UsageError(
                f"{sweep} has {len(lines)} line(s) of flags, for --array 0-{len(lines) - 1}; "
                f"there is none for index {last}."
            )
    elif last > first and not any("{index}" in word for word in flags):
        print(
            "warning: all indices get the same flags, as there is no {index} in them and no SWEEP. "
            "Where sbatch exports nothing, give it --export=SWEEP=FILE.",
            file=sys.stderr,
        )
    return {n: trial_flags(flags + lines[n], n, job_dir) for n in range(first, last + 1)}


def find_data(commands: Iterable[list[str]]) -> set[Path]:
    """The files and folders that the task's settings name."""
    entries: list[Entry] = []
    for command in commands:
        with contextlib.suppress(UsageError):  # train.py names it, for that index alone
            entries += itertools.chain(*read_layers(command))
    words = [word for entry in entries if entry.key.startswith("task.") for word in entry.words]
    return {Path(word).resolve() for word in map(os.path.expanduser, words) if os.path.exists(word)}


def with_frozen_configs(command: list[str], draft: Path, snapshot: Path) -> list[str]:
    words = []
    for key, values, _ in split_flags(command):
        words.append(f"--{key}")
        for value in values:
            source = Path(os.path.abspath(os.path.expanduser(value)))
            if key == "config" and source.is_file():  # train.py will name a missing one
                copy = Path("given_configs", *source.parts[1:])
                (draft / copy).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, draft / copy)
                value = str(snapshot / copy)
            words.append(value)
    return words


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2:])
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
