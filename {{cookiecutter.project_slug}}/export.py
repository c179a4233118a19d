"""Export a run's best weights, then load the result back and compare it with the trained model.

python export.py runs/run_1 --format onnx --output model.onnx
python export.py runs/run_1 --format hub --output my_model
"""

from engine.after.command_line import parse_run_command, run_parser

if __name__ == "__main__":
    parser = run_parser(__doc__)
    formats = ["safetensors", "pt2", "onnx", "hub", "adapter"]
    parser.add_argument("--format", required=True, choices=formats)
    parser.add_argument("--output", required=True, help="a new file; for hub and adapter, a folder")
    arguments, config = parse_run_command(parser)

import logging
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from config import Config
from engine.after import exporting
from engine.after.outputs import new_output
from engine.after.restoring import Trained, empty_model_is_enough, open_run
from engine.loop.model import build_model
from tasks.base import Export, Task
from utils.errors import RunError, UsageError
from utils.runs.exits import run_and_exit

log = logging.getLogger("export")

TOLERANCE = 1e-3  # as a share of the largest output


def write(kind: str, run: Trained, export: Export | None, path: Path) -> Any:
    """Write the export, and return what was loaded back from it."""
    settings = run.meta["settings"]["task"]
    for_init_from = settings.keys() & {"name", "model", *run.task.settings.INHERITED}
    task = {key: settings[key] for key in sorted(for_init_from)}
    facts = {**(export.facts if export else {}), "step": run.meta["step"], "task": task}
    if export and kind in ("pt2", "onnx"):
        save = exporting.save_pt2 if kind == "pt2" else exporting.save_onnx
        return save(export, facts, path)
    if kind == "hub":
        twin = run.task.save_for_hub(run.model, path)
    elif kind == "adapter":
        twin = run.task.save_adapter(run.model, path)
    else:
        is_enough = empty_model_is_enough(run.task, run.config, run.meta)
        blank = build_model(run.task, "empty" if is_enough else "whole")
        twin = exporting.save_safetensors(run.model, blank, facts, path)
    return run.task.describe_export(twin.eval()).module if export else twin


def compare(run: Trained, export: Export | None, loaded: Any) -> str:
    """By the outputs or, if the task has no input for that, by the weights."""
    if export is None:
        theirs = loaded.state_dict()
        for key, value in run.model.state_dict().items():
            if key not in theirs or not torch.equal(theirs[key].to(value), value):
                raise RunError(f"the export's {key} is not the run's, so it was not kept.")
        return "it has the run's weights"
    batch = export.make_batch(3)
    expected = export.module(batch)
    difference = float((loaded(batch) - expected).abs().max())
    if not difference <= TOLERANCE * float(expected.abs().max()):
        raise RunError(f"the export's outputs are off by {difference:.3g}, so it was not kept.")
    return f"it is within {difference:.1e} of the run"


def main(arguments: Namespace, cfg: Config) -> int:
    if arguments.format == "onnx":
        exporting.require_onnx()
    cfg.device = "cpu"  # so that the file loads anywhere
    output = Path(os.path.expanduser(arguments.output)).absolute()
    disk = next(folder for folder in output.parents if folder.is_dir())
    run = open_run(arguments, cfg, scratch=disk if arguments.format == "hub" else None)
    has_its_own = type(run.task).describe_export is not Task.describe_export
    is_traced = arguments.format in ("pt2", "onnx")
    export = run.task.describe_export(run.model) if has_its_own or is_traced else None
    with new_output(Path(arguments.output)) as path, torch.no_grad():
        try:
            loaded = write(arguments.format, run, export, path)
        except SafetensorError as error:  # it stands for the disk's errors too
            cause = str(error).rpartition(": ")[2]
            raise UsageError(f"cannot write {arguments.output}: {cause}.") from error
        result = compare(run, export, loaded)
    log.info("Wrote %s. Loaded back, %s.", arguments.output, result)
    return 0


if __name__ == "__main__":
    run_and_exit(lambda: main(arguments, config))
