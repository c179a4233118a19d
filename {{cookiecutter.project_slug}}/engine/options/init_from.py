"""Start a new run from the weights of another run, a checkpoint or a state-dict file."""

import argparse
import contextlib
import json
import logging
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from config import Config
from engine.checks.loaded_weights import check_stored_results, find_misfits, report_misfits
from engine.folder.saved_run import find_weights, hold_checkpoint
from engine.loop.data import Data
from tasks.base import Task
from tasks.settings import find_task_settings
from utils.errors import UsageError, check_choice
from utils.parallel import trans_state_dict
from utils.storage.checkpoint_files import Damaged, check_checksums
from utils.storage.open_checkpoint import HUB_INDEX, OpenCheckpoint
from utils.storage.saved_states import StoredTensor, check_together, read_weights
from utils.wrappers import is_shard, is_sharded, shard_like

log = logging.getLogger(__name__)

CONTAINERS = ("model", "state_dict", "model_state_dict")
USUAL_PREFIXES = ("model.", "model.module.", "module.", "net.")
MOVING_AVERAGE = re.compile("(?<![a-z])ema(?![a-z])|averaged", re.IGNORECASE)

Weights = dict[str, Tensor]


def start_from_weights(cfg: Config, task: Task, model: nn.Module, data: Data) -> None:
    path = Path(cfg.init_from or "")
    is_whole = load_weights(model, path, cfg.init_key, task.adapt_weights, cfg.init_partly)
    file = find_weights(path)
    if not (is_whole and find_task_settings(file).get("name") == cfg.task.name):
        return
    try:
        checkpoint = OpenCheckpoint(file.parent)
    except Damaged:  # an export has no meta.json, and no results
        return
    took_average = "ema" in checkpoint.meta["contents"] and file != path and cfg.init_key != "model"
    if took_average:  # the stored results are those of the raw weights
        _copy_into(model, read_weights(checkpoint, "model", check=False))
    check_stored_results(cfg, task, model, data, checkpoint.meta)
    if took_average:
        _copy_into(model, read_weights(checkpoint, "ema", check=False))


def load_weights(
    model: nn.Module,
    path: Path | str,
    key: str | None = None,
    adapt: Callable[[nn.Module, Weights, Path], Weights] | None = None,
    partly: bool = False,
) -> bool:
    """Load by name and shape, and say whether all were taken as they are. A run gives its best.

    `key` picks one of several sets of weights in a file. `adapt` may change them first.
    For a sharded model, every rank must call it.
    """
    own = model.state_dict(keep_vars=True)
    file, tensors = _read_weights(Path(path), key, on_all_ranks=is_sharded(model))
    stored = _match_prefix(tensors, own, file)
    stored = {name: _read_needed_rows(value, own.get(name)) for name, value in stored.items()}
    found = adapt(model, dict(stored), file) if adapt else stored
    fitting = {k: v for k, v in found.items() if k in own and own[k].shape == v.shape}
    if not any(value.ndim for value in fitting.values()):
        example = f" It has names like {next(iter(found))}." if found else ""
        raise UsageError(f"no weight in {file} fits this model by name and shape.{example}")
    misfits = find_misfits(model, own, found, fitting)
    report_misfits(misfits, file, partly)
    _copy_into(model, fitting)
    log.info("Loaded %d of the model's %d tensors from %s", len(fitting), len(own), file)
    is_adapted = any(found.get(name) is not value for name, value in stored.items())
    return not (misfits or is_adapted)


def _copy_into(model: nn.Module, weights: Mapping[str, Any]) -> None:
    own = model.state_dict(keep_vars=True)
    shards = {k: shard_like(_read_needed_rows(v, own[k]), own[k]) for k, v in weights.items()}
    model.load_state_dict(shards, strict=False)


def _read_needed_rows(value: Any, own: Tensor | None) -> Tensor:
    if not isinstance(value, StoredTensor):
        return value
    if own is not None and is_shard(own) and own.shape == value.shape:
        return value.read_into(torch.empty_like(own))
    return value.read()


def _read_weights(path: Path, key: str | None, on_all_ranks: bool) -> tuple[Path, dict[str, Any]]:
    """Of a run or a checkpoint, those that its figures belong to."""
    file = find_weights(path)
    meta = file.with_name("meta.json")
    is_checkpoint = meta.is_file() and b'"format_version"' in meta.read_bytes()
    was_just_pruned = not file.parent.exists()
    if file == path or not (is_checkpoint or was_just_pruned):
        return file, _pick_tensors(_read_file(file), key, file)
    checkpoint = hold_checkpoint(path)
    choices = [name for name in ("ema", "model") if name in checkpoint.meta["contents"]]
    name = key or choices[0]
    check_choice("--init_key for a checkpoint", name, choices)
    file = checkpoint.folder / ("trainer.pt" if checkpoint.shards or name == "ema" else "model.pt")
    if name == "ema" and checkpoint.folder.exists() and not file.exists():
        raise UsageError(f"{file} is gone. It holds the moving average, so try --init_key model.")
    if name == "ema" and not key:
        log.info("Taking the moving average, which the run evaluated. --init_key model does not.")
    if checkpoint.shards and on_all_ranks:
        check_together(checkpoint)
        return file, read_weights(checkpoint, name, check=False)
    return file, read_weights(checkpoint, name)


def _read_file(file: Path) -> Any:
    if file.name == HUB_INDEX:
        try:
            names = set(json.loads(file.read_bytes())["weight_map"].values())
            parts = [file.with_name(name) for name in sorted(names)]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{file} is no index of weights: {error!r}") from error
        return {name: value for part in parts for name, value in _read_file(part).items()}
    if is_archive := zipfile.is_zipfile(file):
        check_checksums(file)
    try:
        with file.open("rb") as opened:
            if os.pread(opened.fileno(), 1, 8) == b"{":  # after its header's length comes JSON
                return safetensors.torch.load_file(file)
            # Many scripts save their flags beside the weights; a Namespace runs no code.
            with torch.serialization.safe_globals([argparse.Namespace]):
                path = f"/dev/fd/{opened.fileno()}"  # torch would go by the file's suffix
                # Mapped if it can be, so that a rank reads only its own rows.
                return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except Exception as error:  # other formats, broken files and pickled code all end here
        raise UsageError(f"{file} cannot be loaded safely: {_why_not(file, error)}") from error


def _pick_tensors(content: Any, key: str | None, file: Path) -> Weights:
    """Those under `key`, which is a dictionary's or a prefix; or else under the usual keys."""
    if not isinstance(content, Mapping):
        raise UsageError(f"{file} holds a {type(content).__name__}, not a state dict.")
    everything = dict(_flatten(content))
    if any(isinstance(value, Tensor) and value.is_meta for value in everything.values()):
        raise UsageError(f"{file} has shapes, but no values. Name its checkpoint's folder.")
    place = _find_place(everything, key.rstrip("."), file) if key else ""
    while not key and (inner := [k for k in CONTAINERS if isinstance(content.get(k), Mapping)]):
        content, place = content[inner[0]], f"{place}{inner[0]}."
    if key:
        content = {n.removeprefix(place): v for n, v in everything.items() if n.startswith(place)}
    tensors = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        where = f"under {key}" if key else "at the top or under model or state_dict"
        keys = list(dict.fromkeys(name.partition(".")[0] for name in everything))
        raise UsageError(
            f"{file} has no tensors {where}. Its keys are {keys[:8]}; name one in --init_key."
        )

    if key:
        log.info("Taking the weights under %s in %s", key, file)
    elif average := _find_moving_average(everything, len(tensors)):
        raw = f"--init_key {place[:-1]}" if place else "--init_key with their own key"
        log.info("%s holds a moving average, which is taken. %s takes the raw weights.", file, raw)
        return _pick_tensors(everything, average, file)
    return trans_state_dict(tensors)


def _find_place(names: Collection[str], key: str, file: Path) -> str:
    """The key with what stands before it, as `state_dict.module.` may before `encoder`."""
    if any(name.startswith(f"{key}.") for name in names):
        return f"{key}."
    places = sorted({name.partition(f".{key}.")[0] for name in names if f".{key}." in name})
    if len(places) > 1:
        raise UsageError(f"{file} has {key} under {' and '.join(places)}. Name one in --init_key.")
    return f"{places[0]}.{key}." if places else f"{key}."


def _flatten(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _find_moving_average(everything: Mapping[str, Any], taken: int) -> str | None:
    """Its key, if it stands beside other weights. A layer that is called `ema` is too small."""
    names = [name for name, value in everything.items() if isinstance(value, Tensor)]
    keys = Counter(
        name[: name.index(".", match.end())]
        for name in names
        if (match := MOVING_AVERAGE.search(name.rpartition(".")[0]))
    )
    return next((key for key, count in keys.items() if taken / 4 <= count < len(names)), None)


def _why_not(file: Path, error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    with contextlib.suppress(RuntimeError, ValueError, IndexError, OSError):
        name = torch.serialization.get_unsafe_globals_in_checkpoint(file)[0]
        return f"it holds a pickled {name}, which could run code. Save state_dict() alone."
    return "it is cut short, or neither a state dict of torch.save nor a safetensors file."


def _match_prefix(found: Weights, own: Mapping[str, Tensor], file: Path) -> Weights:
    """Take off what a wrapper put before the names: the prefix under which most of them match."""
    matches = Counter(
        key[:cut]
        for key, value in found.items()
        for cut in [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        if key[cut:] in own and own[key[cut:]].shape == value.shape
    )
    most = max(matches.values(), default=0)
    # A few can match by chance, as layer1.0.conv1.weight does conv1.weight.
    if most == matches[""] or most < len(own) / 2:
        return found
    best = [prefix for prefix, count in matches.items() if count == most]
    best = [prefix for prefix in best if prefix in USUAL_PREFIXES][:1] or best
    if len(best) > 1:
        raise UsageError(f"{file} has weights under {' and '.join(best)} Name one in --init_key.")
    prefix = best[0]
    log.info("Taking the prefix %s off the names in %s", prefix, file)
    # What stands beside it, such as a criterion, is the wrapper's own.
    return {k.removeprefix(prefix): v for k, v in found.items() if k.startswith(prefix) or k in own}
