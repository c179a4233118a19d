"""Touch only what we made: where a run may begin, and what it may prune. Imports no torch."""

import contextlib
import filecmp
import logging
import os
import tempfile
from collections.abc import Container
from pathlib import Path

from engine.folder.history import read_rows, read_starts
from utils.errors import UsageError
from utils.files import write_atomically
from utils.storage.checkpoint_files import (
    LINKS,
    checkpoints_by_step,
    find_damage,
    is_link,
    list_checkpoints,
    list_copies,
    own_files,
    read_meta,
    resolve_checkpoint,
    step_folder,
    step_of,
)
from utils.storage.shared_disks import discard

log = logging.getLogger(__name__)

WRITTEN_BY_A_RUN = (
    *("config.yaml", "metrics.jsonl", "dropped_metrics.jsonl", "starts.jsonl"),
    *("run.log", "tracker.log", "logs/rank_*.log", "profile/rank_*.json", "tensorboard/*"),
    *("data_report.txt", "checkpoints/latest", "checkpoints/best", "checkpoints/step_*"),
)
NONE_YET = ".none_yet"
"""In checkpoints/ until the first save. It tells an early kill from deleted checkpoints."""


def is_run(folder: Path) -> bool:
    """Whether train.py has started there."""
    starts = folder / "starts.jsonl"
    if read_starts(folder) or (starts.is_file() and starts.stat().st_size == 0):
        return True
    for checkpoint in checkpoints_by_step(folder / "checkpoints").values():
        with contextlib.suppress(UsageError):
            if "progress" in read_meta(checkpoint):
                return True
    return False


def check_output_dir(folder: Path) -> None:
    """Refuse a start that would destroy something there."""
    directory = folder / "checkpoints"
    if not is_run(folder):
        found = [path for pattern in WRITTEN_BY_A_RUN for path in folder.glob(pattern)]
        if found:
            names = ", ".join(str(path.relative_to(folder)) for path in found[:5])
            raise UsageError(
                f"output_dir {folder} is no run of train.py, and a run there would overwrite "
                f"{names}. Use another --output_dir. Settings go in --config, and weights in "
                "--init_from."
            )
        return

    for link in (directory / name for name in LINKS):
        if link.exists() and not is_link(link) and link not in list_copies(directory):
            raise UsageError(f"{link} is no checkpoint, but the run needs that name. Move it away.")
    if not checkpoints_by_step(directory) and _has_lost_its_checkpoints(folder):
        raise UsageError(
            f"{folder} has metrics, but its checkpoints are gone, so it cannot go on. Restore "
            f"them, or train anew with --config {folder / 'config.yaml'} and another --output_dir."
        )


def _has_lost_its_checkpoints(run_dir: Path) -> bool:
    if (run_dir / "checkpoints" / NONE_YET).exists():
        return False
    rows = read_rows(run_dir)
    if any("settings" in start for start in read_starts(run_dir)):
        return bool(rows)
    # A run from before that mark is known to have saved once it has evaluated.
    return any(key.startswith("val/") for row in rows for key in row)


def users_files(checkpoint: Path) -> list[Path]:
    """Such as an export or a note. What a file manager or NFS leaves behind does not count."""
    ours = own_files(checkpoint)
    others = [path for path in checkpoint.iterdir() if path.name not in ours]
    return [path for path in others if not path.name.startswith((".DS_Store", "._", ".nfs"))]


def prune(newest: Path, keep: int, spared: Container[int] = ()) -> None:
    """Delete all but the last `keep`, the best, the `spared` steps, and any with a user's file."""
    best = resolve_checkpoint(newest.with_name("best"))
    for folder in list_checkpoints(newest.parent)[: -keep or None]:
        is_wanted = folder == newest or folder.resolve() == best or step_of(folder) in spared
        is_only_ours = folder.is_dir() and not folder.is_symlink() and not users_files(folder)
        if is_only_ours and not is_wanted:
            discard(folder)


def merge_into(checkpoint: Path, twin: Path) -> None:
    """Delete another folder of the same step. The user's files in it move to `checkpoint`."""
    for path in users_files(twin):
        if not os.path.lexists(checkpoint / path.name):
            path.rename(checkpoint / path.name)
    if all(_have_same_bytes(path, checkpoint / path.name) for path in users_files(twin)):
        discard(twin)
    else:
        set_aside(twin, "kept", "has files of yours")


def adopt_copies(directory: Path) -> None:
    """Give each checkpoint its step's name, so that `latest` and `best` can be links again."""
    for copy, step in list_copies(directory).items():
        folder = step_folder(directory, step)
        damage = find_damage(folder) if folder.exists() else None
        if damage:
            set_aside(folder, "damaged", f"is damaged ({damage})")
        if not folder.exists():
            copy.rename(folder)
            log.info("%s held step %d, and is now called %s.", copy, step, folder.name)
        elif copy.suffix == ".replaced" or all(
            _have_same_bytes(copy / name, folder / name) for name in own_files(copy)
        ):
            merge_into(folder, copy)
        else:
            set_aside(copy, "kept", f"differs from {folder.name}")


def _have_same_bytes(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def set_aside(path: Path, label: str, reason: str) -> None:
    """Under a name that no run reads or prunes."""
    new_name = Path(tempfile.mkdtemp(prefix=f"{path.name}.{label}-", dir=path.parent))
    new_name.rmdir()
    path.rename(new_name)
    log.warning("%s %s; moved it to %s.", path, reason, new_name.name)


def update_links(latest: Path, best_step: int | None) -> None:
    directory = latest.parent
    adopt_copies(directory)
    best = None if best_step is None else step_folder(directory, best_step)
    for link, target in [(directory / "latest", latest), (directory / "best", best)]:
        if link.exists() and not is_link(link):
            set_aside(link, "kept", "is no link")
        if target is None or not target.is_dir():
            link.unlink(missing_ok=True)
        elif resolve_checkpoint(link) != target.resolve():
            symlink_force(target.name, link)
    (directory / NONE_YET).unlink(missing_ok=True)


def symlink_force(target: Path | str, link: Path | str) -> None:
    """Point `link` at `target`, atomically. `target` is absolute, or relative to the link's folder.

    The link is relative, so the two can move together. Where the file system has no links, it is
    a text file that holds the target's path; `resolve_checkpoint` follows both kinds.
    """
    link = Path(link)
    relative = os.path.relpath(link.parent / target, link.parent)
    temporary = link.with_name(f".{link.name}.tmp")
    temporary.unlink(missing_ok=True)
    try:
        temporary.symlink_to(relative, target_is_directory=True)
    except OSError:
        write_atomically(link, relative)
    else:
        temporary.replace(link)
