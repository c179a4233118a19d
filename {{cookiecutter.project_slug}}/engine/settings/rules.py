"""Refuse settings that contradict each other, or the run that they go on with."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from config import FIXED_FOR_A_RUN, Config
from engine.folder.saved_run import find_weights
from engine.options.tracking import list_trackers
from engine.settings.parsing import flatten, show
from engine.settings.saved import settings_to_save
from tasks.settings import find_task_settings, names_for_task, task_keys
from utils.errors import UsageError, check_choice, flag
from utils.reading.missing import missing_path
from utils.settings import OPTIMIZER_DEFAULTS


def check_settings(config: Config) -> None:
    if config.steps is None and config.epochs is None:
        raise UsageError("the run has no length. Give --steps or --epochs.")
    if config.unfreeze_at and not config.freeze:
        raise UsageError("--unfreeze_at needs the parts that are frozen until then, in --freeze.")
    if "compile_mode" in config.given and config.compile_mode != "default" and not config.compile:
        raise UsageError("--compile_mode needs --compile.")
    if "shard_size" in config.given and config.shard_size and config.parallel != "fsdp":
        raise UsageError("--shard_size needs --parallel fsdp.")
    needs_timm = config.optimizer.name not in OPTIMIZER_DEFAULTS or config.clip.mode == "agc"
    if needs_timm and not find_spec("timm"):
        raise UsageError(
            "--clip.mode agc, and optimizers other than adamw, sgd and muon, need the library "
            "timm. Run `pip install '.[timm]'` or `uv sync --extra timm`."
        )
    check_choice("tracker.name", config.tracker.name, ["none", *list_trackers()])
    config.task.check()
    config.asked |= flatten({"task": settings_to_save(config)["task"]})  # with its paths resolved
    if config.init_key and not config.init_from:
        raise UsageError("--init_key names a part of the file in --init_from, which is not given.")
    if config.init_from:
        config.init_from = os.path.abspath(os.path.expanduser(config.init_from))
        if not config.saved:
            _inherit(config, Path(config.init_from))


def check_fixed_settings(config: Config, values: dict[str, Any], is_new_branch: bool) -> None:
    """On a resume or a branch. `values` are today's."""
    changed = [key for key, value in config.saved.items() if values[key] != value]
    of_the_task = [name for name in config.task.FIXED if name not in config.task.places()]
    fixed = [*FIXED_FOR_A_RUN, *task_keys(of_the_task)]
    if "branch_from" in changed and not is_new_branch:
        raise UsageError(
            f"{config.output_dir} already holds a run. A branch needs an --output_dir of its own; "
            "to resume this one, leave --branch_from out."
        )
    for key in changed:
        if is_new_branch and key in (*fixed, "init_from") and key != "seed":
            raise UsageError(
                f"a branch goes on with its parent's {key}, which is {show(config.saved[key])}. "
                f"Leave --{key} out, or start afresh with --init_from and no --branch_from."
            )
        if key in fixed and not is_new_branch:
            undo = f"Leave --{key} out" if key in config.given else "Undo that in its config.yaml"
            raise UsageError(
                f"{config.output_dir} holds a run with {key} {show(config.saved[key])}, not "
                f"{show(values[key])}. {undo} to resume it, or use another --output_dir for a "
                f"new run ({flag('init_from', config.output_dir)} starts it from these weights)."
            )


def _inherit(config: Config, weights: Path) -> None:
    if not weights.exists():
        raise missing_path("init_from", weights)
    file = find_weights(weights)
    theirs = find_task_settings(file)
    if not theirs:
        theirs = config.task.of_foreign_weights(file)
    elif theirs.get("name") != config.task.name:
        return
    config.task.inherit(theirs, names_for_task(config.given), weights)
