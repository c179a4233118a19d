"""Find the checkpoint that a run goes on from, and load it."""

import contextlib
import logging
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

from config import Config
from engine.folder.ownership import adopt_copies, check_output_dir
from engine.folder.progress import Progress
from engine.folder.saved_run import SavedRun, checkpoints_by_step, pick_checkpoint
from utils.checkpoint import load_checkpoint
from utils.distributed import run_on_all_ranks, run_on_rank
from utils.errors import UsageError
from utils.runs.folder import lock_run_dir
from utils.storage.checkpoint_files import LINKS, Damaged, find_damage, pick_newest_sound, read_meta
from utils.storage.checkpoint_folder import set_aside, update_links
from utils.storage.open_checkpoint import OpenCheckpoint
from utils.storage.saved_states import check_together

log = logging.getLogger("train")


def find_start(cfg: Config) -> tuple[Path | None, Progress]:
    """The run's own newest checkpoint, or else the one that it branches from."""
    tested = _test_shards_together(cfg)

    def find() -> tuple[Path | None, Progress]:
        checkpoint, progress = find_checkpoint(cfg.output_dir, tested)
        if checkpoint or not cfg.branch_from:
            return checkpoint, progress
        checkpoint = pick_checkpoint(Path(cfg.branch_from))
        if checkpoint not in tested:
            OpenCheckpoint(checkpoint).check()
        return checkpoint, Progress.from_meta(SavedRun(checkpoint))

    checkpoint, progress = run_on_rank(cfg.logger_rank, find)
    began_with = cfg.saved.get("init_from", cfg.init_from)
    if checkpoint and cfg.init_from != began_with:
        log.warning("--init_from is ignored, as the run has a checkpoint of its own.")
        cfg.init_from = str(began_with) if began_with else None
    return checkpoint, progress


def _test_shards_together(cfg: Config) -> set[Path]:
    """The sound ones among the sharded checkpoints that this start is likely to need.

    One rank would read for minutes. It still has the last word on those that fail here.
    """

    def guess() -> set[Path]:
        paths = [Path(cfg.output_dir or "", "checkpoints", link) for link in LINKS]
        if cfg.branch_from and not paths[0].exists():
            paths = [Path(cfg.branch_from)]
        found = set()
        for path in paths:
            with contextlib.suppress(UsageError):
                if "shards" in read_meta(checkpoint := pick_checkpoint(path)):
                    found.add(checkpoint)
        return found

    sound = set()
    for checkpoint in sorted(run_on_rank(cfg.logger_rank, guess)):
        with contextlib.suppress(UsageError):
            run_on_all_ranks(partial(read_meta, checkpoint))  # so that all go on, or none
            check_together(OpenCheckpoint(checkpoint))
            sound.add(checkpoint)
    return sound


def find_checkpoint(
    run_dir: Path | str | None, tested: Container[Path] = ()
) -> tuple[Path | None, Progress]:
    """Lock the run, if there is one, and find its newest sound checkpoint. Call it on one rank.

    The checksums of the `tested` ones have just been found right.
    """
    if run_dir is None or not Path(run_dir).is_dir():
        return None, Progress()
    check_output_dir(Path(run_dir))
    lock_run_dir(Path(run_dir))
    directory = Path(run_dir, "checkpoints")
    adopt_copies(directory)
    newest, damaged = find_newest_sound(directory, tested)
    for folder, fault in damaged.items():
        set_aside(folder, "damaged", f"is damaged ({fault})")
    if newest is None:
        return None, Progress()

    run = SavedRun(newest)
    while run.best_checkpoint and run.best_checkpoint != newest:
        if not (damage := _find_damage(run.best_checkpoint, tested)):
            break
        set_aside(run.best_checkpoint, "damaged", f"is damaged ({damage})")
        run = SavedRun(newest)
    update_links(newest, run.progress["best_step"])
    return newest, Progress.from_meta(run)


def find_newest_sound(
    directory: Path, tested: Container[Path] = ()
) -> tuple[Path | None, dict[Path, str]]:
    """With the newer ones, and the damage of each. It changes nothing."""
    folders = list(checkpoints_by_step(directory).values())
    return pick_newest_sound(folders, partial(_find_damage, tested=tested))


def _find_damage(folder: Path, tested: Container[Path]) -> str | None:
    if folder.resolve() not in tested and (damage := find_damage(folder)):
        return damage
    try:
        SavedRun(folder)
    except Damaged as error:
        return f"meta.json: {error.__cause__ or error!r}"
    return None


def restore_state(checkpoint: Path, state: dict[str, Any]) -> None:
    """From the checkpoint of `find_start`, which has tested it."""
    contents = read_meta(checkpoint)["contents"]
    for name, what in {"after_init": "what after_init() makes", "train_stream": "a stream"}.items():
        if name in state and name not in contents:
            raise UsageError(
                f"{checkpoint} was saved without {what}. Undo the change to the task, or start a "
                "new run from these weights with --init_from."
            )
    load_checkpoint(checkpoint, state, check=False)
    if "ema" in state and "ema" not in contents:
        state["ema"].load_state_dict(state["model"].state_dict())
    log.info("Resuming from %s", checkpoint)
