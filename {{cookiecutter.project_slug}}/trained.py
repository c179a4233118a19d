"""Not a script: `trained.load` opens a finished run, in a notebook or in code of your own."""

import os
from collections.abc import Sequence
from pathlib import Path

from engine.after.command_line import read_settings
from engine.after.restoring import Trained, restore
from engine.folder.saved_run import hold_checkpoint
from engine.settings.load import as_words
from utils.distributed import World, pick_device
from utils.launcher import Launch
from utils.seeding import preserve_rng


def load(path: Path | str, flags: Sequence[object] = (), weights: str | None = None) -> Trained:
    """A run's best checkpoint, or the one that `path` is, with `.model`, `.task` and `.config`.

    `flags` are train.py's, such as `["--device", "cpu"]`. `weights` is `model` or `ema`, and by
    default those that were evaluated.
    """
    checkpoint = hold_checkpoint(Path(os.path.expanduser(path)))
    cfg = read_settings(checkpoint, as_words(flags))
    world = World.of(Launch(), pick_device(cfg.device, Launch()))
    checkpoint.check()
    with preserve_rng():
        return restore(checkpoint, cfg, world, weights)
