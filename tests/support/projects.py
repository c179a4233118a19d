"""Generate projects, make data for them, and read their runs."""

import atexit
import csv
import functools
import importlib.util
import json
import py_compile
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from support.processes import start_training

TEMPLATE = Path(__file__).resolve().parents[2]
SOURCES = TEMPLATE / "{{cookiecutter.project_slug}}"

TINY = [
    *("--task.model_args", "{widths: [4, 8, 8]}"),
    *("--batch_size", 12, "--micro_batch_size", 4, "--num_threads", 1, "--device", "cpu"),
]
# All that draws random numbers or keeps state. The data below has 39 training images, so steps
# straddle epochs.
EVERYTHING = [
    *TINY,
    *("--dropout", 0.2, "--ema_decay", 0.9, "--num_workers", 1),
    *("--task.randaugment", "rand-m5-n1", "--task.erasing", 0.3),
    *("--task.mixup", 0.4, "--task.cutmix", 1.0, "--task.label_smoothing", 0.1),
    *("--steps", 20, "--log_every", 3, "--eval_every", 5, "--save_every", 4),
]


def cookiecutter(folder, *options, template=TEMPLATE, **answers):
    # -P, or the local_extensions.py of the current folder would stand in for the template's.
    command = [
        sys.executable,
        "-Pm",
        "cookiecutter",
        template,
        "--no-input",
        "-o",
        folder,
        *options,
    ]
    command += [f"{name}={answer}" for name, answer in answers.items()]
    return subprocess.run(command, capture_output=True, text=True)


def generate(folder, *options, **answers):
    """A project of the test's own. cookiecutter runs once for each set of answers."""
    answers = {"project_slug": "project", **answers}
    original = _generate_once(options, tuple(answers.items())) / answers["project_slug"]
    return shutil.copytree(original, Path(folder, original.name))


@functools.cache
def _generate_once(options, answers):
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    result = cookiecutter(folder, *options, **dict(answers))
    assert result.returncode == 0, result.stdout + result.stderr
    for source in folder.rglob("*.py"):  # or each copy's first run would compile it
        (cached := Path(importlib.util.cache_from_source(source))).parent.mkdir(exist_ok=True)
        cached.write_bytes(_compile(source.read_bytes()))
    return folder


@functools.cache
def _compile(source):
    """As a .pyc that Python checks against the source's hash, so an edit still takes effect."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "module.py")).write_bytes(source)
        mode = py_compile.PycInvalidationMode.CHECKED_HASH
        return Path(py_compile.compile(file, invalidation_mode=mode)).read_bytes()


def script(project, name, *arguments, ranks=None, before=()):
    """Run one of a project's other scripts, and wait for it."""
    return start_training(project, arguments, ranks, before, name).wait()


def write_images(folder, counts, size=(16, 16), mode="RGB", seed=0):
    """Class folders of noise, each class brighter in a channel of its own."""
    generator = np.random.RandomState(seed)
    for label, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.randint(0, 150, (size[1], size[0], 3), dtype=np.uint8)
            pixels[..., label % 3] += 60
            Image.fromarray(pixels).convert(mode).save(folder / name / f"{number}.png")
    return folder


def write_dataset(folder):
    write_images(folder / "train", {"red": 13, "green": 13, "blue": 13})
    write_images(folder / "val", {"red": 4, "green": 4, "blue": 3}, seed=1)
    return folder


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def logged(run):
    """The rows without what the clock decides."""
    timings = ("_per_s", "train/data_wait", "train/memory_gb", "train/mfu")
    return [{k: v for k, v in row.items() if not k.endswith(timings)} for row in rows(run)]


def weights(run, checkpoint="latest"):
    if is_sharded(run, checkpoint):
        return _read_sharded(run / "checkpoints" / checkpoint)["model"]
    return torch.load(run / "checkpoints" / checkpoint / "model.pt", weights_only=True)


def trainer(run, checkpoint="latest"):
    if is_sharded(run, checkpoint):
        return _read_sharded(run / "checkpoints" / checkpoint)
    return torch.load(run / "checkpoints" / checkpoint / "trainer.pt", weights_only=True)


def is_sharded(run, checkpoint="latest"):
    return (run / "checkpoints" / checkpoint / ".metadata").exists()


def _read_sharded(folder):
    """With torch's own converter, by the format as the manual has it."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(folder, file.name)
        whole = torch.load(file.name, weights_only=True)
    first_keys = {}

    def fill(key, value):
        if isinstance(value, dict):
            return {name: fill([*key, str(name)], item) for name, item in value.items()}
        if torch.is_tensor(value) and value.is_meta:
            return whole[first_keys.setdefault(id(value), ".".join(key))]
        return value

    return fill([], torch.load(folder / "trainer.pt", weights_only=True))


def meta(run, checkpoint="latest"):
    return json.loads((run / "checkpoints" / checkpoint / "meta.json").read_text())


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step_????????"))


def tensorboard_steps(run, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        event.step for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)
    ]


def read_tables(project, root):
    """compare.py's: each run's row by its name, and the rows of the means."""
    with tempfile.TemporaryDirectory() as folder:
        each, means = Path(folder, "each.csv"), Path(folder, "means.csv")
        command = [sys.executable, "compare.py", root, "--runs_csv", each, "--csv", means]
        subprocess.run(command, cwd=project, check=True, capture_output=True)
        each, means = (list(csv.DictReader(f.read_text().splitlines())) for f in (each, means))
    return {row["run"]: row for row in each}, means


def files(folder):
    """Every file's content and time of last change."""
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def parameter_distance(first, second):
    """The largest difference of any parameter. BatchNorm's running statistics are none."""
    first, second = weights(first), weights(second)
    keys = [key for key in first if "running_" not in key and "num_batches" not in key]
    return max((first[key] - second[key]).abs().max().item() for key in keys)


def assert_same_run(run, reference):
    """Bit for bit: weights, optimizer, EMA, scaler, logged numbers and the best step."""
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(weights(run), weights(reference), **exactly)
    ours, theirs = trainer(run), trainer(reference)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], **exactly)
    torch.testing.assert_close(ours.get("ema", {}), theirs.get("ema", {}), **exactly)
    assert ours["scaler"] == theirs["scaler"]
    assert logged(run) == logged(reference)
    assert meta(run)["progress"] == meta(reference)["progress"]
    torch.testing.assert_close(weights(run, "best"), weights(reference, "best"), **exactly)


def check_types(project, *paths):
    """On a copy of the cache that `make lint` leaves, which spares mypy half a minute of torch."""
    with tempfile.TemporaryDirectory() as cache:
        if (TEMPLATE / ".mypy_cache/project").is_dir():
            shutil.copytree(TEMPLATE / ".mypy_cache/project", cache, dirs_exist_ok=True)
        command = ["mypy", "--disallow-untyped-defs", "--cache-dir", cache, *paths]
        result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
