"""The command line of the scripts that take a finished run. Imports no torch."""

import argparse
import json
import os
import signal
from pathlib import Path
from typing import Any

import yaml

from cli import GROUPS, refuse
from config import OF_THE_MACHINE, Config
from tasks.settings import find_settings_class
from utils.entries import Entry, split_flags
from utils.errors import UsageError
from utils.runs import flatten, pick_checkpoint
from utils.settings import Schema, show


def run_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="train.py's settings work too, after the rest: --device, --seed and so on.",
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
    try:
        arguments.checkpoint, config = open_checkpoint(arguments.run, flags)
    except UsageError as error:
        refuse(error)
    return arguments, config


def open_checkpoint(run: Path | str, flags: list[str]) -> tuple[Path, Config]:
    """The run's best checkpoint, or the one that `run` is, and its settings under the flags."""
    try:
        checkpoint = pick_checkpoint(Path(os.path.expanduser(run)))
        saved = flatten(json.loads((checkpoint / "meta.json").read_bytes())["settings"])
        schema = Schema(Config, GROUPS | {"task": find_settings_class(saved["task.name"])})
    except UsageError:
        raise
    except (ValueError, KeyError) as error:
        raise UsageError(f"a meta.json in {run} is damaged: {error!r}") from error
    keys = [key for key in saved if key in schema.hints and key not in OF_THE_MACHINE]
    given = schema.read(split_flags(flags))
    if "task.data" in given:  # these pointed into the old data
        keys = [key for key in keys if key not in ("task.val_data", "task.image_dir")]
    own = schema.read(Entry(key, [_as_word(saved[key])], f"{checkpoint}: ") for key in keys)
    config = schema.build(own | given)
    config.given = set(given)
    return checkpoint, config


def _as_word(value: Any) -> str:
    return (
        yaml.safe_dump(value, default_flow_style=True)
        if isinstance(value, list | dict)
        else show(value)
    )
