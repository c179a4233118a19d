"""See to it that the weights of `--init_from` give the model that they came from."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from config import Config
from engine.checks.changed_code import Reference, choose_datasets
from engine.loop.data import Data
from engine.settings.parsing import show
from engine.settings.saved import settings_to_save
from tasks.base import Task
from tasks.settings import names_for_task
from utils.distributed import gather_objects
from utils.errors import UsageError, flag
from utils.wrappers import local_part

log = logging.getLogger(__name__)

# Outside the numbered blocks.
HEAD = re.compile(r"(\D*\.)?(\w*head\w*|\w*classifier|fc|score|cls|pooler|vocab_\w+)\.")
POSITIONS = re.compile(r"pos(ition)?s?_?(emb|bias)|embed_positions|rel_pos|wpe")
ADAPTER = re.compile(r"lora_|adapter")
OTHER_SHAPE, MISSING = "Of another shape there", "Missing there"
EXTRA, UNTIED = "Not in the model", "Tied in the model, but different there"


class Misfit(NamedTuple):
    kind: str
    name: str
    is_usual: bool
    """As a new head is."""


def find_misfits(
    model: nn.Module,
    own: Mapping[str, Tensor],
    found: Mapping[str, Tensor],
    fitting: Mapping[str, Tensor],
) -> list[Misfit]:
    layers = [name for name, layer in model.named_modules() if [*layer.parameters(recurse=False)]]

    def is_usual(name: str, value: Tensor) -> bool:
        is_last = len(layers) > 1 and name.rpartition(".")[0] == layers[-1] and name in found
        return bool(is_last or HEAD.match(name) or not value.is_floating_point())

    loaded = {id(own[name]): value for name, value in fitting.items()}  # tied ones count once
    misfits = [Misfit(EXTRA, k, is_usual(k, v)) for k, v in found.items() if k not in own]
    for name, value in own.items():
        if id(value) not in loaded:
            kind, usual = (OTHER_SHAPE, POSITIONS) if name in found else (MISSING, ADAPTER)
            misfits.append(Misfit(kind, name, bool(is_usual(name, value) or usual.search(name))))
        elif not _are_equal(fitting.get(name, loaded[id(value)]), loaded[id(value)]):
            misfits.append(Misfit(UNTIED, name, False))
    return misfits


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """On all ranks."""
    return first is second or all(gather_objects(torch.equal(*map(local_part, (first, second)))))


def report_misfits(misfits: list[Misfit], file: Path, partly: bool) -> None:
    unusual = [misfit for misfit in misfits if not (misfit.is_usual or partly)]
    lines = []
    for kind in (OTHER_SHAPE, MISSING, EXTRA, UNTIED):
        if names := sorted(misfit.name for misfit in unusual or misfits if misfit.kind == kind):
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            lines.append(f"{kind}: {', '.join(names[:6])}{more}")
    if unusual:
        cure = "Give the settings of that model or, to load only what fits, add --init_partly."
        raise UsageError("\n  ".join([f"{file} is of another model.", *lines, cure]))
    for line in lines:
        log.warning("Not loaded. %s", line)


def check_stored_results(
    cfg: Config, task: Task, model: nn.Module, data: Data, meta: Mapping[str, Any]
) -> None:
    """Unless the user has changed a setting of the task that may define the model or its input."""
    ours, theirs = settings_to_save(cfg)["task"], meta["settings"]["task"]
    others = (*cfg.task.TRAINING_ONLY, *cfg.task.WITHOUT_EFFECT, *cfg.task.PLACES)
    differing = [k for k, v in theirs.items() if ours.get(k, v) != v and k not in others]
    if cfg.accept_changes or set(differing) & set(names_for_task(cfg.given)):
        return
    stored = meta.get("reference", {})
    reference = Reference(task, model, choose_datasets(cfg, data.train_set, data.val_sets))
    is_same_data = stored.get("outline", {}).get("samples") == reference.outline.get("samples")
    has_state = task.extra_state() or task.state_dict() or "after_init" in meta["contents"]
    parts = ["model", "val"] if is_same_data and not has_state else ["model"]
    changes = reference.find_changes({part: stored[part] for part in parts if part in stored})
    if change := next(filter(None, gather_objects(next(iter(changes.values()), None))), None):
        flags = " ".join(flag(f"task.{key}", show(theirs[key])) for key in differing)
        cure = f"Its run had {flags}. Add those" if flags else "Undo the change to the code"
        raise UsageError(
            f"with the weights of {cfg.init_from}, {change}. {cure}, or go on with "
            "--accept_changes."
        )
