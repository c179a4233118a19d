"""Start a script whose settings are one dataclass: read them, and open or resume its run."""

import argparse
import json
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING, asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

import jsonargparse
import yaml

from ..errors import UsageError
from ..files import write_atomically
from ..settings import Bounds
from ..storage.checkpoint_files import list_checkpoints, pick_newest_sound, read_meta
from ..storage.checkpoint_folder import set_aside
from .folder import drop_rows_after, lock_run_dir, make_folder

T = TypeVar("T")
PARSER: dict[str, Any] = {"as_positional": False, "allow_abbrev": False, "exit_on_error": False}


def read_settings(cls: type[T], defaults: Path, arguments: Sequence[str]) -> T:
    """Later wins: `defaults`, the config.yaml of a run in --output_dir, each --config, flags."""
    files = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    files.add_argument("--config", action="append", default=[])
    given, flags = files.parse_known_args(arguments)
    if any(flag.startswith("--epochs") for flag in flags):
        flags.insert(0, "--steps=null")  # which would win

    def parse(*configs: Path) -> Any:
        words = [*(f"--config={file}" for file in configs), *flags]
        try:
            return jsonargparse.auto_cli(cls, words, default_config_files=[defaults], **PARSER)
        except (argparse.ArgumentError, UnicodeError) as error:
            raise UsageError(" ".join(str(error).split())) from error

    settings = parse(*given.config)
    run_dir = Path(settings.output_dir or "").expanduser()
    is_run = settings.output_dir and (run_dir / "starts.jsonl").exists()
    if is_run and (run_dir / "config.yaml").exists():
        settings = parse(run_dir / "config.yaml", *given.config)
    in_the_file = jsonargparse.dict_to_namespace(yaml.safe_load(defaults.read_bytes()) or {})
    for name, value, field in _walk(settings):
        _check_bounds(name, value, field.type)
        if field.default is not MISSING and name in in_the_file:  # which would win unseen
            raise UsageError(f"{name} has a value in train.py and in {defaults}. Delete one.")
    return settings


def _walk(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each setting's dotted name, value and field."""
    for field in fields(settings):
        if is_dataclass(value := getattr(settings, field.name)):
            yield from _walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field


def _check_bounds(name: str, value: Any, hint: Any) -> None:
    is_number = isinstance(value, int | float)
    if isinstance(hint, Bounds) and is_number and value not in hint:
        raise UsageError(f"{name} must be {hint.wording}, not {value}.")
    for inner in get_args(hint):
        _check_bounds(name, value, inner)


def as_yaml(settings: Any) -> str:
    return yaml.safe_dump(json.loads(json.dumps(asdict(settings), default=str)), sort_keys=False)


def open_run(settings: Any, recipe: dict[str, Any]) -> tuple[Path, Path | None]:
    """Lock the run's folder, and give it with its newest sound checkpoint. Call it on one rank.

    `recipe` must be the one that the checkpoint has in its meta.json.
    """
    run_dir = make_folder(Path(settings.output_dir).expanduser() if settings.output_dir else None)
    for name in ("config.yaml", "metrics.jsonl", "checkpoints"):
        if (run_dir / name).exists() and not (run_dir / "starts.jsonl").exists():
            raise UsageError(f"{run_dir} is no run, but has a {name}. Use another --output_dir.")
    lock_run_dir(run_dir)
    checkpoint, faults = pick_newest_sound(list_checkpoints(run_dir / "checkpoints"))
    meta: Any = read_meta(checkpoint) if checkpoint else {"step": 0, "recipe": {}}
    for key, before in meta["recipe"].items():
        if recipe.get(key, before) != before:
            raise UsageError(
                f"{run_dir} holds a run with {key} {before}, not {recipe[key]}. Go back to that "
                "to resume it, or use another --output_dir."
            )
    for folder, damage in faults.items():
        set_aside(folder, "damaged", f"is damaged ({damage})")
    with (run_dir / "starts.jsonl").open("a", encoding="utf-8") as file:
        print(json.dumps({"command": shlex.join(sys.orig_argv)}), file=file)
    lasting = replace(settings, output_dir=None, stop_at=None)  # these belong to one start
    write_atomically(run_dir / "config.yaml", as_yaml(lasting))
    drop_rows_after(meta["step"], run_dir)
    return run_dir, checkpoint


def describe_recipe(settings: Any, may_change: Collection[str]) -> dict[str, str]:
    """All the other settings, by their dotted names."""
    return {name: str(value) for name, value, _ in _walk(settings) if name not in may_change}
