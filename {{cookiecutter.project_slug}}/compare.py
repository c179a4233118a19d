"""Print a table of the runs in a folder, and the mean of those that differ in seed or fold alone.

python compare.py
python compare.py runs/sweep --csv results.csv
"""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate

from utils.errors import UsageError, missing_path
from utils.files import new_output
from utils.runs import flatten, is_live, resolve_checkpoint
from utils.settings import show
from utils.spreadsheets import write_csv

REPEATS = ("seed", "task.fold")
# A run works these out from its training data, so they differ a little among folds.
FOLLOW_THE_FOLD = ("task.mean", "task.std", "scheduler.warmup_steps")
WITHOUT_EFFECT = (
    *("device", "parallel", "num_workers", "num_threads", "timeout_minutes", "logger_rank"),
    *("log_every", "save_every", "save_minutes", "keep_checkpoints", "background_save"),
    *("stdout_only", "tracker.name", "tracker.project", "task.data_dir"),
)


@dataclass
class Run:
    name: str
    state: str
    progress: dict[str, Any]
    settings: dict[str, str]

    @property
    def is_finished(self) -> bool:
        return self.state in ("done", "stopped early")


def find_runs(root: Path) -> Iterator[Path]:
    for folder, below, files in os.walk(root):
        below[:] = sorted((name for name in below if name[0] != "."), key=lambda n: (len(n), n))
        if "starts.jsonl" in files:
            below.clear()
            yield Path(folder)


def read_run(folder: Path, root: Path) -> Run:
    name = str(folder.relative_to(root)) if folder != root else folder.name
    meta = resolve_checkpoint(folder / "checkpoints/latest") / "meta.json"
    try:
        saved = flatten(yaml.safe_load((folder / "config.yaml").read_bytes()))
        progress = json.loads(meta.read_bytes())["progress"] if meta.exists() else {}
    except (OSError, ValueError, LookupError, AttributeError, yaml.YAMLError) as error:
        print(f"warning: cannot read {folder}: {error}", file=sys.stderr)
        return Run(name, "UNREADABLE", {}, {})
    settings = {key: show(value) for key, value in saved.items() if key not in WITHOUT_EFFECT}
    state = "RUNNING" if is_live(folder) else progress.get("outcome") or "UNFINISHED"
    return Run(name, state, progress, settings)


def differing(runs: list[Run]) -> list[str]:
    readable = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in readable for key in settings)
    if any(settings.get("task.folds", "null") != "null" for settings in readable):
        keys = {key: None for key in keys if key not in FOLLOW_THE_FOLD}
    return [key for key in keys if len({settings.get(key) for settings in readable}) > 1]


def list_runs(runs: list[Run], keys: list[str]) -> Iterator[dict[str, Any]]:
    for run in runs:
        yield {
            "run": run.name,
            "state": run.state,
            "step": run.progress.get("step", 0),
            "metric": run.progress.get("best_metric"),
            "best": run.progress.get("best_value"),
            "best step": run.progress.get("best_step"),
            **{key: run.settings.get(key) for key in keys},
        }


def group_runs(runs: list[Run], keys: list[str]) -> Iterator[dict[str, Any]]:
    """Unfinished runs are counted apart, and stay out of the mean."""
    keys = [key for key in keys if key not in REPEATS]
    groups = defaultdict(list)
    for run in (run for run in runs if run.settings):
        groups[tuple(run.settings.get(key) for key in keys)].append(run)
    for values, members in groups.items():
        scored = [r.progress for r in members if r.is_finished and r.progress["best_metric"]]
        bests = [progress["best_value"] for progress in scored]
        yield {
            **dict(zip(keys, values, strict=True)),
            "metric": scored[0]["best_metric"] if scored else None,
            "mean": statistics.fmean(bests) if bests else None,
            "std": statistics.stdev(bests) if bests[1:] else None,
            "count": len(bests),
            "unfinished": sum(not run.is_finished for run in members),
        }


def print_table(rows: list[dict[str, Any]]) -> None:
    cells = [{k: f"{v:.4g}" if isinstance(v, float) else v for k, v in row.items()} for row in rows]
    print(tabulate(cells, "keys", disable_numparse=True), end="\n\n")


def main(arguments: argparse.Namespace) -> None:
    if not arguments.folder.is_dir():
        raise missing_path("the folder", arguments.folder)
    runs = [read_run(folder, arguments.folder) for folder in find_runs(arguments.folder)]
    if not runs:
        raise UsageError(f"{arguments.folder} holds no runs.")
    keys = differing(runs)
    each, groups = list(list_runs(runs, keys)), list(group_runs(runs, keys))
    print_table(each)
    if len(groups) < len(each):
        print_table(groups)
    for output, rows in [(arguments.csv, groups), (arguments.runs_csv, each)]:
        if output:
            with new_output(output) as path, path.open("w", encoding="utf-8", newline="") as file:
                write_csv(rows, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs"))
    parser.add_argument("--csv", type=Path, help="write the means to this new file")
    parser.add_argument("--runs_csv", type=Path, help="write a row for each run to this new file")
    try:
        main(parser.parse_args())
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
