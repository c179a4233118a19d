"""compare.py's table goes into papers."""

import json
import os
import runpy
import shutil
import statistics
import subprocess
import sys
from functools import partial
from signal import SIGKILL

import numpy as np
import pytest

from support.faults import in_update, send
from support.projects import SOURCES, TINY, meta, read_tables, rows, write_images

pytestmark = pytest.mark.xdist_group("compare")
METHODS = """
def evaluate(self, model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
    return {"loss": loss * float(os.environ.get("FACTOR", 1))}

def build_dataset(self, split):
    inputs, labels = points(split, int(os.environ.get("SIZE", 40)))
    return TensorDataset(inputs * float(os.environ.get("SCALE", 1)), labels)

def build_model(self):
    return nn.Sequential(nn.Linear(8, 3), getattr(nn, os.environ.get("LAYER", "Tanh"))())
"""


@pytest.fixture(scope="module")
def task(own_task):
    return own_task(METHODS, above="import os")


@pytest.fixture(scope="module")
def seeds(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    for seed in (0, 1):
        task.train(folder / f"seed_{seed}", "--seed", seed).expect()
    return folder


@pytest.fixture
def root(seeds, tmp_path):
    return shutil.copytree(seeds, tmp_path / "runs", symlinks=True)


def _setenv(**variables):
    os.environ.update(variables)


def assert_mean_of_the_seeds(row, seeds, **counts):
    bests = [meta(run)["progress"]["best_value"] for run in seeds.iterdir()]
    assert float(row["mean"]) == statistics.fmean(bests)
    assert float(row["std"]) == statistics.stdev(bests)
    expected = {"count": 2, "unfinished": 0, "no_result": 0, "copies": 0} | counts
    assert {key: int(row[key.replace("_", " ")]) for key in expected} == expected


def test_copies_links_and_lost_links(task, seeds, root, tmp_path):
    shutil.copytree(root / "seed_0", root / "seed_0_backup")
    (root / "seed_1").rename(tmp_path / "elsewhere")
    (root / "seed_1").symlink_to(tmp_path / "elsewhere")
    (root / "alias").symlink_to("seed_0")
    (root / "loop").symlink_to(".")
    for name in ("best", "latest"):
        (root / "seed_0/checkpoints" / name).unlink()
    each, (mean,) = read_tables(task.project, root)
    assert {name: row["state"] for name, row in each.items()} == dict.fromkeys(
        ["seed_0", "seed_0_backup", "seed_1"], "done"
    )
    assert_mean_of_the_seeds(mean, seeds, copies=1)


def test_other_data_and_a_changed_rate_are_no_seeds(task, seeds, root):
    task.train(root / "changed", "--seed", 2, "--optimizer.lr", 0.5, "--stop_at", 4).expect()
    task.train(root / "changed", "--seed", 2, "--optimizer.lr", 0.001).expect()
    task.train(root / "other data", "--seed", 3, before=[partial(_setenv, SIZE="41")]).expect()
    _, means = read_tables(task.project, root)
    groups = {(row["optimizer.lr"], row["data fingerprint"][:2]): row for row in means}
    assert groups.keys() == {("0.001", "40"), ("0.001", "41"), ("0.5, 0.001 from step 4", "40")}
    assert_mean_of_the_seeds(groups["0.001", "40"], seeds)


def test_edits_that_no_setting_tells_of(task, seeds, root):
    task.train(root / "relu", "--seed", 2, before=[partial(_setenv, LAYER="ReLU")]).expect()
    task.train(root / "seed_1_b", "--seed", 1, before=[partial(_setenv, SCALE="2")]).expect()
    _, means = read_tables(task.project, root)
    assert len({row["layers fingerprint"] for row in means}) == 2
    assert len({row["data fingerprint"] for row in means}) == 2
    assert_mean_of_the_seeds(means[1], seeds)
    assert [row["count"] for row in means[::2]] == ["1", "1"]


def test_a_seed_without_a_finite_result_is_counted(task, seeds, root):
    task.train(root / "seed_2", "--seed", 2, before=[partial(_setenv, FACTOR="nan")]).expect()
    each, (mean,) = read_tables(task.project, root)
    assert each["seed_2"]["notes"] == "no finite result"
    assert_mean_of_the_seeds(mean, seeds, no_result=1)


def test_a_crashed_extension_is_not_done_and_a_shortened_run_is(task, root):
    kill = in_update(1, send(SIGKILL))
    task.train(root / "seed_0", "--steps", 20, before=[kill]).expect(-SIGKILL)
    task.train(root / "short", "--stop_at", 7).expect()
    task.train(root / "short", "--steps", 7).expect()
    each, _ = read_tables(task.project, root)
    assert (each["seed_0"]["state"], each["seed_0"]["steps"]) == ("UNFINISHED", "12")
    assert (each["short"]["state"], each["short"]["steps"]) == ("done", "12, 7 from step 7")


def test_folds_of_different_data_are_not_averaged(project, train, tmp_path):
    data = write_images(tmp_path / "data", {"ant": 9, "bee": 9})
    for fold in range(2):
        flags = ["--task.data", data, "--task.folds", 2, "--task.fold", fold, "--steps", 1]
        train(tmp_path / f"runs/{fold}", *TINY, *flags).expect()
        (data / f"ant/{fold}.png").unlink()
    _, means = read_tables(project, tmp_path / "runs")
    assert [row["count"] for row in means] == ["1", "1"]


def test_a_released_run_shows_what_its_log_says_was_changed(task, root):
    for file in root.glob("seed_0/checkpoints/step_*/meta.json"):
        saved = json.loads(file.read_text())
        del saved["history"], saved["reference"], saved["sha256"], saved["settings"]["unfreeze_at"]
        file.write_text(json.dumps(saved))
    with (root / "seed_0/run.log").open("a") as log:
        print("2026-01-01 10:00:00 INFO Resuming from a/checkpoints/step_00000004", file=log)
        print("2026-01-01 10:00:00 WARNING Changed setting optimizer.lr: 0.5 -> 0.001", file=log)
    each, means = read_tables(task.project, root)
    assert each["seed_0"]["optimizer.lr"] == "0.5, 0.001 from step 4"
    assert len(means) == 2 and "unfreeze_at" not in means[0]


@pytest.fixture
def plot(monkeypatch, tmp_path):
    """Run `compare.py --plot` in this process, and give the figure that it has saved."""
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (figures.append(a[0]), save(*a, **k)))
    monkeypatch.chdir(tmp_path)

    def plot(*arguments):
        monkeypatch.setattr(sys, "argv", ["compare.py", *map(str, arguments)])
        runpy.run_path(str(SOURCES / "compare.py"), run_name="__main__")
        return figures[-1]

    return plot


def curve(run):
    return [[row["step"], row["val/loss"]] for row in rows(run) if "val/loss" in row]


def test_the_band_is_of_the_tables_runs_and_the_branch_stands_apart(task, root, plot, tmp_path):
    kill = in_update(10, send(SIGKILL))  # step 9 is logged twice
    task.train(root / "resumed", "--seed", 2, before=[kill]).expect(-SIGKILL)
    task.train(root / "resumed").expect()
    task.train(root / "unfinished", "--seed", 3, "--stop_at", 4).expect()
    parent = root / "seed_0/checkpoints/step_00000004"
    task.train(root / "branch", "--branch_from", parent, "--optimizer.lr", 0.5).expect()
    shutil.copytree(root / "seed_0", root / "seed_0_backup")

    figure = plot(root, "--plot")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "optimizer.lr 0.001, 0.5 from step 4; n = 1",
        "optimizer.lr 0.001; n = 3",
    ]
    train, val = figure.axes
    assert train.lines[-1].get_xdata().tolist() == list(range(1, 13))
    branch, _, *_, unfinished, mean = val.lines
    assert branch.get_xydata().tolist() == curve(root / "branch")
    assert unfinished.get_xydata().tolist() == curve(root / "unfinished")
    assert unfinished.get_linestyle() == "--"
    seeds = np.array([curve(root / name) for name in ("seed_0", "seed_1", "resumed")])
    np.testing.assert_allclose(mean.get_xydata(), seeds.mean(0))
    (band,) = val.collections
    upper = [max(y for x, y in band.get_paths()[0].vertices if x == step) for step in (4, 8, 12)]
    np.testing.assert_allclose(upper, (seeds.mean(0) + seeds.std(0, ddof=1))[:, 1])


@pytest.mark.parametrize(
    ("second", "mean"),
    [
        ({4: 3, 8: 4}, [[4, 2], [8, 3]]),  # it stopped early
        ({2: 1, 6: 5, 10: 5}, [[4, 2], [6, 3.25], [8, 3.5], [10, 5.25]]),  # a smaller fold
        ({4: 3, 8: None, 12: 1}, [[4, 2], [8, np.nan], [12, 5]]),
    ],
)
def test_the_mean_is_of_all_seeds_at_every_step(root, plot, second, mean):
    for seed, values in enumerate([{4: 1, 8: 2, 12: 9}, second]):
        lines = [json.dumps({"step": step, "val/loss": value}) for step, value in values.items()]
        (root / f"seed_{seed}/metrics.jsonl").write_text("\n".join(lines))
    (val,) = plot(root, "--plot", "new/curves.svg").axes
    np.testing.assert_allclose(val.lines[-1].get_xydata(), mean)
    assert val.lines[0].get_xdata().tolist() == [4, 8, 12]


def test_only_a_plot_needs_matplotlib(task, seeds, tmp_path):
    (tmp_path / "matplotlib.py").write_text("raise ImportError")
    command, env = [sys.executable, "compare.py", seeds], os.environ | {"PYTHONPATH": str(tmp_path)}
    run = partial(subprocess.run, cwd=task.project, env=env, capture_output=True, text=True)
    assert run(command).returncode == 0
    result = run([*command, "--plot"])
    assert result.returncode == 2 and "pip install matplotlib" in result.stderr
