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
        arguments.checkpoint = pick_checkpoint(Path(os.path.expanduser(arguments.run)))
        saved = flatten(json.loads((arguments.checkpoint / "meta.json").read_bytes())["settings"])
        schema = Schema(Config, GROUPS | {"task": find_settings_class(saved["task.name"])})
        own = [Entry(key, [_as_word(saved[key])], f"{arguments.checkpoint}: ") for key in saved]
        own = [
            entry for entry in own if entry.key in schema.hints and entry.key not in OF_THE_MACHINE
        ]
        given = schema.read(split_flags(flags))
        if "task.data" in given:  # these pointed into the old data
            own = [entry for entry in own if entry.key not in ("task.val_data", "task.image_dir")]
        config = schema.build(schema.read(own) | given)
        config.given = set(given)
    except UsageError as error:
        refuse(error)
    except (ValueError, KeyError) as error:
        refuse(UsageError(f"a meta.json in {arguments.run} is damaged: {error!r}"))
    return arguments, config


def _as_word(value: Any) -> str:
    return (
        yaml.safe_dump(value, default_flow_style=True)
        if isinstance(value, list | dict)
        else show(value)
    )
