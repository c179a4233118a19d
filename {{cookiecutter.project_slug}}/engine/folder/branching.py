"""`--branch_from`: begin a run folder with copies of its parent's checkpoints."""

import shutil
from pathlib import Path

from engine.folder.history import History
from engine.folder.progress import Progress
from engine.folder.saved_run import SavedRun
from utils.files import discard, sync_folder, synced_file
from utils.storage.checkpoint_files import format_meta, own_files, read_meta, step_folder
from utils.storage.checkpoint_folder import create_temporary, explaining_failure, update_links


def copy_checkpoints(parent: SavedRun, progress: Progress, directory: Path, given_as: str) -> None:
    """The one that the branch begins at, and the best so far. The parent is then no longer needed.

    They keep the settings that made them, but for `branch_from`, which is `given_as`.
    """
    best_step, history = progress.best_step, progress.history
    steps = [parent.step]
    if best_step is not None and best_step != parent.step:
        steps.append(best_step)
    with explaining_failure(step_folder(directory, parent.step)):
        temporary = create_temporary(step_folder(directory, parent.step))
        try:
            for step in steps:
                _copy(parent.checkpoints[step], step_folder(temporary, step), history, given_as)
            for step in steps:
                step_folder(temporary, step).rename(step_folder(directory, step))
        finally:
            discard(temporary)
        sync_folder(directory)
    update_links(step_folder(directory, parent.step), best_step)


def _copy(source: Path, target: Path, history: History, given_as: str) -> None:
    target.mkdir(parents=True)
    for name in (name for name in own_files(source) if name != "meta.json"):
        with (source / name).open("rb") as original, synced_file(target / name) as file:
            shutil.copyfileobj(original, file)

    meta = read_meta(source)
    meta["settings"]["branch_from"] = given_as
    meta["history"] = vars(SavedRun(source).history) | {"parent": history.parent}
    with synced_file(target / "meta.json") as file:
        file.write(format_meta(meta))
    sync_folder(target)
