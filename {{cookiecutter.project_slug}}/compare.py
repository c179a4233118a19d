"""Print a table of the runs in a folder, and the mean of those that differ in seed or fold alone.

python compare.py
python compare.py runs/sweep --csv results.csv
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from engine.after.outputs import new_output, write_csv
from engine.after.results import Run, find_runs, read_run
from engine.checks.samples import find_other_samples
from utils.errors import UsageError
from utils.files import short_hash
from utils.reading.missing import missing_path

DATA, CODE = "data fingerprint", {"layers": "layers fingerprint", "loss": "loss fingerprint"}


def differing(runs: list[Run]) -> list[str]:
    readable = [run for run in runs if run.settings]
    keys = dict.fromkeys(
        key for run in readable for key in run.settings if key not in run.keys_that_follow_the_fold
    )
    return [key for key in keys if len({run.settings.get(key) for run in readable}) > 1]


def find_groups(runs: list[Run], keys: list[str]) -> list[list[Run]]:
    """A group's runs have the same data, code, metric and settings, but for seed and fold."""
    groups: list[list[Run]] = []
    with_data_first = sorted(runs, key=lambda run: run.data is None)
    for run in (run for run in with_data_first if run.settings):
        own = next((g for g in groups if all(are_repeats(run, other, keys) for other in g)), None)
        if own is None:
            groups.append([run])
        else:
            own.append(run)
    return groups


def are_repeats(first: Run, second: Run, keys: list[str]) -> bool:
    metrics = {run.progress.get("best_metric") for run in (first, second)} - {None}
    same_settings = shared_settings(first, keys) == shared_settings(second, keys)
    code = ({run.outline.get(part) for run in (first, second)} - {None} for part in CODE)
    is_alike = len(metrics) <= 1 and all(len(digests) <= 1 for digests in code)
    return same_settings and is_alike and have_same_data(first, second)


def shared_settings(run: Run, keys: list[str]) -> dict[str, str | None]:
    shared = [key for key in keys if key not in run.repeat_keys]
    own = run.keys_that_follow_the_fold
    return {key: None if key in own else run.settings.get(key) for key in shared}


def have_same_data(first: Run, second: Run) -> bool:
    """As far as their checkpoints tell."""
    if first.fold == second.fold:
        is_other = find_other_samples(first.samples, second.samples)
        return len({first.data, second.data} - {None}) <= 1 and not is_other
    return len({first.data_before_folds, second.data_before_folds} - {None}) <= 1


def without_copies(group: list[Run]) -> list[Run]:
    """One run for each seed and fold: the one that has come furthest. The others get a note."""
    twins = defaultdict(list)
    for run in group:
        twins[tuple(run.settings.get(key) for key in run.repeat_keys)].append(run)
    counted = []
    for runs in twins.values():
        kept = max(
            runs, key=lambda run: (run.is_finished, run.progress.get("step", 0), not run.notes)
        )
        counted.append(kept)
        for run in (run for run in runs if run is not kept):
            run.notes.append(f"repeats {kept.name}, so not in the mean")
            if run.is_finished and run.progress["best_value"] != kept.progress["best_value"]:
                warn(
                    f"{run.name} and {kept.name} have one seed and the same settings, but other "
                    f"results. The mean has {kept.name}; move it away if that is the wrong one."
                )
    return counted


def warn_of_other_samples(group: list[Run]) -> None:
    """They stay in one group, because a task may draw its data or its split from the seed."""
    first_of_fold: dict[str | None, Run] = {}
    for run in (run for run in group if "samples" in run.outline):
        first = first_of_fold.setdefault(run.fold, run)
        if run.outline["samples"] != first.outline["samples"]:
            run.notes.append(f"other samples than {first.name}")
            warn(f"{run.name} is averaged with {first.name}, but has had other samples.")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def name_the_fingerprints(groups: list[list[Run]], keys: list[str]) -> list[str]:
    """If two groups would look alike, add those that differ to the settings, and give the keys."""
    looks = {
        (*shared_settings(g[0], keys).values(), g[0].progress.get("best_metric")) for g in groups
    }
    if len(looks) == len(groups):
        return []
    for group in groups:
        first = group[0]
        samples = f", {short_hash(first.samples)[:6]}" if first.samples else ""
        shown = {DATA: (first.data_before_folds or first.data or "") + samples}
        shown |= {key: first.outline.get(part, "") for part, key in CODE.items()}
        for run in group:
            run.settings |= shown
    keys = [DATA, *CODE.values()]
    return [key for key in keys if len({group[0].settings[key] for group in groups}) > 1]


def list_runs(runs: list[Run], keys: list[str]) -> Iterator[dict[str, Any]]:
    has_notes = any(run.notes for run in runs)
    for run in runs:
        yield {
            "run": run.name,
            "state": run.state,
            "step": run.progress.get("step", 0),
            "metric": run.progress.get("best_metric"),
            "best": run.progress.get("best_value"),
            "best step": run.progress.get("best_step"),
            **{key: run.settings.get(key) for key in keys},
            **({"notes": "; ".join(run.notes)} if has_notes else {}),
        }


def summarize_group(group: list[Run], keys: list[str]) -> dict[str, Any]:
    """Each run counts in one of the last four columns. Only `count` is in the mean."""
    counted = without_copies(group)
    finished = [run.progress for run in counted if run.is_finished]
    scored = [progress for progress in finished if progress["best_value"] is not None]
    bests = [progress["best_value"] for progress in scored]
    return {
        **shared_settings(group[0], keys),
        "metric": scored[0]["best_metric"] if scored else None,
        "mean": statistics.fmean(bests) if bests else None,
        "std": statistics.stdev(bests) if bests[1:] else None,
        "count": len(bests),
        "unfinished": len(counted) - len(finished),
        "no result": len(finished) - len(scored),
        "copies": len(group) - len(counted),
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
    groups = find_groups(runs, keys)
    keys += name_the_fingerprints(groups, keys)
    for group in groups:
        warn_of_other_samples(group)
    means = [summarize_group(group, keys) for group in groups]
    each = list(list_runs(runs, keys))
    print_table(each)
    if len(means) < len(each):
        print_table(means)
    for output, rows in [(arguments.csv, means), (arguments.runs_csv, each)]:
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
