"""Put a run's best weights to use: on images or folders, on prompts, or on your task's inputs.

python predict.py runs/run_1 photos/ one.jpg --output labels.csv
python predict.py runs/run_1 'Once upon a time'
python predict.py runs/run_1 'What is a tensor?' --chat
"""

from argparse import BooleanOptionalAction, Namespace

from engine.after.command_line import parse_run_command, positive, run_parser

if __name__ == "__main__":
    parser = run_parser(__doc__)
    parser.add_argument("inputs", nargs="+", metavar="INPUT")
    parser.add_argument("--output", help="a .csv or .jsonl file; default: the console")
    parser.add_argument("--top_k", type=positive, default=5, help="labels an image, in .jsonl")
    parser.add_argument("--length", type=positive, default=200, help="tokens to write at most")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument(
        "--chat",
        action=BooleanOptionalAction,
        help="answer each input as a user's turn; default: if the run was trained on chats",
    )
    arguments, config = parse_run_command(parser)

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch

from config import Config
from engine.after.outputs import new_output, write_csv
from engine.after.restoring import open_run
from tasks.base import Request
from utils.errors import UsageError, check_choice
from utils.runs.exits import run_and_exit
from utils.seeding import seed_device

log = logging.getLogger("predict")

Row = dict[str, Any]


def without_failures(results: Iterable[Row | Exception]) -> Iterator[Row]:
    done = failed = 0
    for result in results:
        if isinstance(result, Exception):
            failed += 1
            log.warning("Skipping %s", result)
        else:
            done += 1
            yield result
    if not done:
        raise UsageError("none of the inputs could be read.")
    log.info("Made %d prediction(s)%s.", done, f", and skipped {failed}" if failed else "")


def write(rows: Iterable[Row], file: TextIO, kind: str, separator: str = "") -> None:
    if kind == ".csv":  # a cell holds no list
        write_csv(({k: v for k, v in row.items() if not isinstance(v, list)} for row in rows), file)
    else:
        for row in rows:
            print(json.dumps(row) if kind == ".jsonl" else separator.join(row.values()), file=file)


def main(arguments: Namespace, cfg: Config) -> int:
    if arguments.output:
        check_choice("kind of --output", Path(arguments.output).suffix.lower(), [".csv", ".jsonl"])
    if not 0 <= arguments.temperature < float("inf"):
        raise UsageError("--temperature must be a number from 0 up.")
    run = open_run(arguments, cfg)
    batch_size = cfg.eval_batch_size or cfg.micro_batch_size
    options = arguments.top_k, arguments.length, arguments.temperature, arguments.chat
    request = Request(arguments.inputs, run.world.device, batch_size, *options)
    seed_device(run.world.device, cfg.seed, "predict")
    with torch.no_grad(), run.autocast():
        rows = without_failures(run.task.predict(run.model, request))
        if arguments.output is None:
            write(rows, sys.stdout, run.task.console_format, "\n" if request.chat else "")
        else:
            with (
                new_output(Path(arguments.output)) as path,
                path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            ):
                write(rows, file, path.suffix.lower())
    return 0


if __name__ == "__main__":
    run_and_exit(lambda: main(arguments, config))
