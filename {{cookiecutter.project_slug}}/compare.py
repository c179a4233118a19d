"""Print a table of the runs in a folder, and the mean of those that differ in seed or fold alone.

python compare.py
python compare.py runs/sweep --csv results.csv --plot curves.png
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

from engine.after.outputs import new_output, write_csv
from engine.after.results import Run, find_runs, read_run, warn
from engine.checks.samples import find_other_samples
from utils.errors import UsageError
from utils.files import short_hash
from utils.reading.missing import missing_path

DATA = "data fingerprint"
CODE = {part: f"{part} fingerprint" for part in ("layers", "loss", "metrics")}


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
    """As far as their checkpoints tell, so None fits anything."""
    pairs = [(first.metric, second.metric)]
    pairs += [(first.outline.get(part), second.outline.get(part)) for part in CODE]
    if first.fold != second.fold:
        pairs.append((first.data_before_folds, second.data_before_folds))
    elif find_other_samples(first.samples, second.samples):
        return False
    else:
        pairs.append((first.data, second.data))
    is_alike = all(one == other or None in (one, other) for one, other in pairs)
    return is_alike and shared_settings(first, keys) == shared_settings(second, keys)


def shared_settings(run: Run, keys: list[str]) -> dict[str, str | None]:
    shared = [key for key in keys if key not in ("seed", run.fold_key)]
    own = run.keys_that_follow_the_fold
    return {key: None if key in own else run.settings.get(key) for key in shared}


def without_copies(group: list[Run]) -> list[Run]:
    """One run for each seed and fold: the one that has come furthest. The others get a note."""
    counted: dict[tuple[str | None, str | None], Run] = {}
    for run in sorted(group, key=lambda run: (not run.is_finished, -run.step, bool(run.notes))):
        kept = counted.setdefault((run.settings.get("seed"), run.fold), run)
        if run is not kept:
            run.notes.append(f"repeats {kept.name}, so not in the mean")
            if run.is_finished and run.best != kept.best:
                warn(
                    f"{run.name} and {kept.name} have one seed and the same settings, but other "
                    f"results. The mean has {kept.name}; move it away if that is the wrong one."
                )
    return list(counted.values())


def warn_of_other_samples(group: list[Run]) -> None:
    """They stay in one group, because a task may draw its data or its split from the seed."""
    first_of_fold: dict[str | None, Run] = {}
    for run in (run for run in group if "samples" in run.outline):
        first = first_of_fold.setdefault(run.fold, run)
        if run.outline["samples"] != first.outline["samples"]:
            run.notes.append(f"other samples than {first.name}")
            warn(f"{run.name} is averaged with {first.name}, but has had other samples.")


def name_the_fingerprints(groups: list[list[Run]], keys: list[str]) -> list[str]:
    """If two groups would look alike, add those that differ to the settings, and give the keys."""
    looks = {(*shared_settings(group[0], keys).values(), group[0].metric) for group in groups}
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


def describe_run(run: Run, keys: list[str], with_notes: bool) -> dict[str, Any]:
    row = {"run": run.name, "state": run.state, "step": run.step}
    row |= {"metric": run.metric, "best": run.best, "best step": run.best_step}
    row |= {key: run.settings.get(key) for key in keys}
    return row | {"notes": "; ".join(run.notes)} if with_notes else row


def summarize_group(group: list[Run], counted: list[Run], keys: list[str]) -> dict[str, Any]:
    """Each run counts in one of the last four columns. Only `count` is in the mean."""
    finished = [run for run in counted if run.is_finished]
    bests = [run.best for run in finished if run.best is not None]
    return {
        **shared_settings(group[0], keys),
        "metric": next((run.metric for run in counted if run.has_result), None),
        "mean": statistics.fmean(bests) if bests else None,
        "std": statistics.stdev(bests) if bests[1:] else None,
        "count": len(bests),
        "unfinished": len(counted) - len(finished),
        "no result": len(finished) - len(bests),
        "copies": len(group) - len(counted),
    }


def label(group: list[Run], keys: list[str]) -> str:
    parts = [f"{key} {value}" for key, value in shared_settings(group[0], keys).items() if value]
    return "; ".join([*parts, f"n = {sum(run.has_result for run in group)}"])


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
    counted = [without_copies(group) for group in groups]
    means = [summarize_group(*pair, keys) for pair in zip(groups, counted, strict=True)]
    has_notes = any(run.notes for run in runs)
    each = [describe_run(run, keys, has_notes) for run in runs]
    print_table(each)
    if len(means) < len(each):
        print_table(means)
    if arguments.plot:
        from engine.after.plotting import plot_curves

        plot_curves([(label(group, keys), group) for group in counted], arguments.plot)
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
    parser.add_argument(
        "--plot", type=Path, nargs="?", const="curves.png", help="draw the curves to this new file"
    )
    try:
        main(parser.parse_args())
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
