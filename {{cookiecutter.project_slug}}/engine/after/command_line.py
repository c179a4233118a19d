"""The command line of the scripts that take a finished run. Imports no torch."""

import argparse
import ast
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path

from config import FOR_AFTER_TRAINING, OF_THE_MACHINE, Config
from engine.folder.older_runs import with_older_values
from engine.folder.saved_run import hold_checkpoint
from engine.settings.load import GROUPS
from engine.settings.parsing import as_entries, split_flags
from engine.settings.schema import Schema, unknown_setting
from engine.start import refuse
from tasks.settings import find_settings_class, names_for_task, task_keys
from utils.errors import UsageError
from utils.storage.checkpoint_files import damaged
from utils.storage.open_checkpoint import OpenCheckpoint


def run_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="After the rest, train.py's settings for the machine and the data work too, such\n"
        "as --device, --precision, --eval_batch_size, --seed and --task.data.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="a run folder, for its best, or a checkpoint")
    parser.add_argument("--weights", choices=["model", "ema"], help="default: those evaluated")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_run_command(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Config]:
    """The script's own arguments with `checkpoint`, and its settings under the flags."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to save
    arguments, flags = parser.parse_known_args()
    script = getattr(sys.modules["__main__"], "__file__", None)
    try:
        arguments.checkpoint = hold_checkpoint(Path(os.path.expanduser(arguments.run)))
        read_by_script = settings_read_in(Path(script)) if script else set()
        config = read_settings(arguments.checkpoint, flags, read_by_script, options=vars(arguments))
    except UsageError as error:
        refuse(error)
    return arguments, config


def read_settings(
    checkpoint: OpenCheckpoint,
    flags: list[str],
    also_allowed: Collection[str] = (),
    options: Collection[str] = (),
) -> Config:
    """The checkpoint's, under the flags. `options` are the script's own, for suggestions."""
    try:
        settings = checkpoint.meta["settings"]
        task = find_settings_class(settings["task"]["name"])
    except (LookupError, TypeError) as error:
        raise damaged(checkpoint.folder / "meta.json", repr(error)) from error
    schema = Schema(Config, GROUPS | {"task": task})

    of_the_task = [key for key in schema.hints if key.startswith("task.")]
    allowed = [key for key in of_the_task if key.removeprefix("task.") not in task.TRAINING_ONLY]
    allowed += [key for key in schema.hints if key in (*FOR_AFTER_TRAINING, *also_allowed)]
    entries = split_flags(flags)
    for key in (entry.key for entry in entries if entry.key not in allowed):
        if key in schema.hints or key == "config":
            hint = " Did you mean --eval_batch_size?" if key == "batch_size" else ""
            raise UsageError(f"--{key} is for train.py, and would do nothing here.{hint}")
        raise unknown_setting(key, [*allowed, *(set(options) - {"run", "checkpoint"})])
    given = schema.read(entries)

    left_behind = [*OF_THE_MACHINE, *task_keys(task.OF_THE_MACHINE)]
    if settings.get("bitwise"):
        left_behind.remove("num_threads")
    is_new_data = task.is_other_data(names_for_task(given))
    if is_new_data:  # these pointed into the old data
        left_behind += task_keys(task.PLACES)
    saved = with_older_values(as_entries(settings, checkpoint.folder), task, is_new_data)
    own = schema.read(e for e in saved if e.key in schema.hints and e.key not in left_behind)
    config = schema.build(own | given)
    config.given, config.task.is_new_run = set(given), False
    config.task.follow_flags(names_for_task(given))
    return config


def settings_read_in(script: Path) -> set[str]:
    """Each `cfg.NAME` in its code, so that a script can take a setting of the user's own."""
    return {
        node.attr
        for node in ast.walk(ast.parse(script.read_bytes()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("cfg", "config")
    }
