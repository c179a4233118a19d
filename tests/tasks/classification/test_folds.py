"""Cross-validation: its splits, and its table."""

import csv
import fcntl
import statistics
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.projects import TINY, meta, rows
from tasks.classification.holdout import pick_fold


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), max_size=60),
    st.integers(2, 5),
    st.booleans(),
)
def test_folds_cover_the_data_once(samples, folds, grouped):
    labels, groups = np.array([*samples, *((0, 20 + n) for n in range(5))]).T
    groups = groups if grouped else np.arange(len(labels))
    masks = np.array([pick_fold(labels, groups, folds, fold, 0) for fold in range(folds)])
    assert (masks.sum(0) == 1).all() and masks.any(1).all()
    if grouped:
        assert not any(set(groups[mask]) & set(groups[~mask]) for mask in masks)
    else:
        assert np.ptp([np.bincount(labels[mask], minlength=4) for mask in masks], axis=0).max() <= 1


def test_the_table_groups_folds_and_seeds(project, train, tmp_path):
    def start(name, *flags):
        flags = [*TINY, "--steps", 2, "--task.folds", 3, "--best_metric", "loss", *flags]
        train(tmp_path / name, *flags).expect()
        return meta(tmp_path / name)["progress"]["best_value"]

    bests = [start(f"folds/task_{fold}", "--task.fold", fold) for fold in range(3)]
    assert [rows(run)[-1]["val/samples"] for run in tmp_path.glob("folds/*")] == [13] * 3
    other = start("=other", "--optimizer.lr", 0.5, "--num_workers", 1)
    start("cut", "--optimizer.lr", 0.5, "--seed", 1, "--stop_at", 1)
    start("live", "--optimizer.lr", 0.5, "--seed", 2, "--stop_at", 1)
    command = [sys.executable, "compare.py", tmp_path, "--csv", tmp_path / "means.csv"]
    with (tmp_path / "live/.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        output = subprocess.check_output(
            [*command, "--runs_csv", tmp_path / "runs.csv"], cwd=project, text=True
        )
    assert output.split("\n")[0].split()[7:] == ["seed", "optimizer.lr", "task.fold"]
    states = {row["run"]: row["state"] for row in csv.DictReader((tmp_path / "runs.csv").open())}
    assert (states["cut"], states["live"], states["'=other"]) == ("UNFINISHED", "RUNNING", "done")
    means = {row["optimizer.lr"]: row for row in csv.DictReader((tmp_path / "means.csv").open())}
    expected = [statistics.fmean(bests), statistics.stdev(bests), 3, 0]
    assert [
        float(means["0.001"][k]) for k in ("mean", "std", "count", "unfinished")
    ] == pytest.approx(expected)
    assert [means["0.5"][k] for k in ("mean", "std", "count", "unfinished")] == [
        str(other),
        "",
        "1",
        "2",
    ]
