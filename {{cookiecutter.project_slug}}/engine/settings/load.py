"""Gather a run's settings from the command line and the files. Imports no torch."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from config import EVERYDAY, NOT_SAVED, Config
from engine.folder.older_runs import is_of_a_run, with_older_values
from engine.folder.run_dir import folder_of_job
from engine.folder.saved_run import SavedRun, checkpoints_by_step, pick_checkpoint
from engine.settings.derived import CAUSES, digest_causes, still_derived, without_derived
from engine.settings.parsing import Entry, as_entries, as_flow, flatten, split_file, split_flags
from engine.settings.rules import check_fixed_settings, check_settings
from engine.settings.saved import read_run_folder, settings_to_save
from engine.settings.schema import Schema
from tasks.settings import find_settings_class, names_for_task
from utils.errors import UsageError

DEFAULTS = Path(__file__).parents[2] / "configs" / "default.yaml"
GROUPS: dict[str, Any] = {
    field.name: field.type
    for field in dataclasses.fields(Config)
    if dataclasses.is_dataclass(field.type)
}
FILLED_AT_ONCE = ("optimizer.betas", "optimizer.eps", "optimizer.momentum")
DESCRIPTION = """Train a model. Later wins: configs/default.yaml, the run's settings on a resume or
a branch, each --config FILE, flags. In a file, --optimizer.lr is `lr` nested under `optimizer`."""


def as_words(flags: Sequence[object]) -> list[str]:
    if isinstance(flags, str):
        raise UsageError(f"flags are a list of words, such as {flags.split()}, and not one string.")
    is_yaml = dict | list | tuple | None
    return [as_flow(flag) if isinstance(flag, is_yaml) else str(flag) for flag in flags]


def load_config(arguments: Sequence[str], use_job_folder: bool = True) -> Config:
    defaults, *files, flags = read_layers(arguments)
    output_dir = _last("output_dir", defaults, *files, flags)
    if not output_dir and use_job_folder:
        output_dir = folder_of_job()
    run_dir = Path(os.path.expanduser(output_dir)) if output_dir else None
    saved, edited = read_run_folder(run_dir, GROUPS) if run_dir else ([], [])
    parent = None if saved else _last("branch_from", defaults, *files, flags)
    if parent:
        checkpoint = pick_checkpoint(Path(os.path.expanduser(parent)))
        saved = as_entries(SavedRun(checkpoint).settings | {"branch_from": parent}, checkpoint)

    task_name = _last("task.name", defaults, saved, edited, *files, flags)
    task = find_settings_class(task_name)
    schema = Schema(Config, GROUPS | {"task": task})
    if task_name != _last("task.name", defaults):  # it may lack some settings of the default task
        defaults = [e for e in defaults if e.key in schema.hints or not e.key.startswith("task.")]
    saved = with_older_values(saved, task)
    files = [with_older_values(file, task) if is_of_a_run(file) else file for file in files]
    default_values, *given_values = map(schema.read, [defaults, *files, flags])
    unasked = _find_unasked([*files, flags], schema, default_values)
    if saved:  # what another run has worked out is no instruction to this one
        given_values = list(map(without_derived, given_values))
    saved_values, edited_values = _read_run(schema, saved, edited, given_values)
    values = _merge(default_values, saved_values, edited_values, *given_values)
    anew = _derive_anew(schema.build(values), given_values, saved_values)
    config: Config = schema.build(values := values | anew)
    if {"-h", "--help"} & set(arguments):
        with contextlib.suppress(BrokenPipeError):  # as in `--help | head`
            print(schema.help(DESCRIPTION, schema.values(config), EVERYDAY), flush=True)
        sys.exit(0)

    config.output_dir = str(run_dir) if run_dir else None
    config.given = {key for layer in given_values for key in layer} - anew.keys() - unasked
    has_checkpoint = run_dir and checkpoints_by_step(run_dir / "checkpoints")
    config.task.is_new_run = not (parent or has_checkpoint)
    config.task.is_overfitting = bool(config.overfit)
    config.task.follow_flags(names_for_task(config.given))
    if config.branch_from:
        config.branch_from = os.path.abspath(os.path.expanduser(config.branch_from))
    if saved:
        # A setting that was added since has had its default.
        before = schema.values(schema.build(_merge(default_values, saved_values)))
        config.saved = {key: value for key, value in before.items() if key not in NOT_SAVED}
        # A run keeps its sizes; but asking for more passes is asking for smaller ones.
        config.given.add("batch_size")
        if config.accumulation_steps is None:
            config.given.add("micro_batch_size")
    left_open = {key: None for key in FILLED_AT_ONCE if values.get(key) is None}
    config.asked = flatten(settings_to_save(config)) | left_open
    check_settings(config)
    if saved:
        check_fixed_settings(config, schema.values(config), is_new_branch=bool(parent))
    return config


def _find_unasked(given: list[list[Entry]], schema: Schema, defaults: dict[str, Any]) -> set[str]:
    """A run's config.yaml has all settings of the optimizer and the scheduler, chosen or not.

    A task that builds its own must warn only of those that were.
    """
    usual = schema.values(schema.build(defaults))
    unasked = {key for key in usual if key.startswith(("optimizer.", "scheduler."))}
    for layer in given:
        for key, value in without_derived(schema.read(layer)).items():
            if value != usual[key] or not is_of_a_run(layer):
                unasked.discard(key)
    return unasked


def _derive_anew(
    config: Config, given: list[dict[str, Any]], saved: dict[str, Any]
) -> dict[str, Any]:
    """What had been asked for, in place of the derived values whose causes have changed."""
    values = flatten(settings_to_save(config))
    place = max((n for n, layer in enumerate(given) if "derived" in layer), default=-1)
    told = {key for layer in given[place + 1 :] for key in layer}
    keys = [key for key in still_derived(config.derived, values) if key not in told]
    derived = {key: config.derived[key] for key in keys}
    if saved:  # a run keeps its own, but a threshold means nothing under another mode
        keys = [k for k in keys if k == "clip.threshold" and config.clip.mode != saved["clip.mode"]]
    elif digest_causes(config, values, keys) == config.derived.get(CAUSES):
        keys = []
    return {key: derived[key].get("asked") for key in keys} | {"derived": derived}


def _read_run(
    schema: Schema, saved: list[Entry], edited: list[Entry], given: list[dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values in a run's checkpoint, and in its config.yaml. The code may have changed since."""
    try:
        edited_values = schema.read(edited)
    except UsageError as error:
        raise UsageError(f"{error} If the code has changed, mend or delete that line.") from None
    saved_values: dict[str, Any] = {}
    for entry in (entry for entry in saved if entry.key in schema.hints):
        try:
            saved_values |= schema.read([entry])
        except UsageError as error:
            if not any(entry.key in values for values in [edited_values, *given]):
                raise UsageError(f"{error} Give another in --{entry.key}.") from None
    return saved_values, edited_values


def find_output_dir(arguments: Sequence[str]) -> str | None:
    return _last("output_dir", *read_layers(arguments))


def read_layers(arguments: Sequence[str]) -> list[list[Entry]]:
    """The entries of the defaults, of each --config file, and of the flags."""
    flags = split_flags([word for word in arguments if word not in ("-h", "--help")])
    files = [DEFAULTS]
    for entry in (entry for entry in flags if entry.key == "config"):
        if not any(entry.words):
            raise UsageError("--config needs a file.")
        files += [Path(os.path.expanduser(word)) for word in entry.words]
    flags = [entry for entry in flags if entry.key != "config"]
    return [*(split_file(file, GROUPS) for file in files), flags]


def _last(key: str, *layers: list[Entry]) -> str | None:
    texts = [" ".join(entry.words) for layer in layers for entry in layer if entry.key == key]
    return texts[-1] if texts and texts[-1] != "null" else None


def _merge(*layers: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if key in ("steps", "epochs") and value is not None:
                merged |= {"steps": None, "epochs": None}
            merged[key] = value
    return merged
