"""Flags and files, read as train.py reads them."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from config import Config
from engine.settings import load as cli
from engine.settings.saved import find_changed_settings, settings_to_save
from tasks.classification.settings import Settings
from utils.errors import UsageError


@pytest.fixture
def load(project, tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "DEFAULTS", project / "configs/default.yaml")
    monkeypatch.chdir(tmp_path)

    def load(flags="", **files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return cli.load_config(flags.split())

    return load


def save_run(config, folder):
    folder.mkdir()
    (folder / "starts.jsonl").touch()
    (folder / "config.yaml").write_text(yaml.safe_dump(settings_to_save(config)))


def test_later_wins(load, run):
    save_run(load("--log_every 1 --save_every 1 --eval_every 1 --keep_checkpoints 1"), run)
    config = load(
        f"--eval_every 4 --config a --config b --output_dir {run}",
        a="save_every: 2\nlog_every: 2\neval_every: 2",
        b="log_every: 3\neval_every: 3",
    )
    assert (config.keep_checkpoints, config.save_every) == (1, 2)
    assert (config.log_every, config.eval_every) == (3, 4)
    assert find_changed_settings(config, {}) == {
        "eval_every": ("1", "4"),
        "log_every": ("1", "3"),
        "save_every": ("1", "2"),
    }


@pytest.mark.parametrize(
    ("flags", "steps", "epochs"),
    [
        ("--steps 5", 5, None),
        ("--steps 5 --epochs 2", None, 2),
        ("--steps 1 --epochs 2 --steps 5", 5, None),
        ("--epochs 2 --config a", None, 2),
        ("--config a", 7, None),
    ],
)
def test_steps_and_epochs_replace_each_other(load, flags, steps, epochs):
    config = load(flags, a="steps: 7")
    assert (config.steps, config.epochs) == (steps, epochs)


def test_values_as_people_write_them(load):
    config = load(
        "--config a --batch-size=1_024 --quiet --freeze stem,head stage1.0 "
        "--optimizer.betas 0.8 0.9",
        a="\ufeffoutput_dir: 2024\r\ndeterministic: yes\r\noptimizer:\r\n  lr: 1e-4\r\n"
        "  lr_scales:\r\n    stage1.0: 1e1\r\ntask:\r\n  mean:\r\n    - 0.5\r\nclip:\r\n",
    )
    assert (config.batch_size, config.quiet, config.deterministic) == (1024, True, True)
    assert (config.freeze, config.output_dir) == (["stem", "head", "stage1.0"], "2024")
    assert (config.optimizer.lr, config.optimizer.lr_scales) == (1e-4, {"stage1.0": 10})
    assert (config.optimizer.betas, config.task.mean) == ((0.8, 0.9), [0.5])


def test_saved_settings_read_back_whole_without_those_of_the_moment(load, run):
    config = load(
        '--freeze a,b --task.model_args {"w":[1,2],"x":1e-6} --stop_at 3 --accumulation_steps 2'
    )
    save_run(config, run)
    again = load(f"--config {run}/config.yaml")
    assert settings_to_save(again) == settings_to_save(config)
    assert (again.stop_at, again.accumulation_steps, again.output_dir) == (None, None, None)


def test_a_runs_file_asks_only_for_the_optimizer_and_schedule_that_were_chosen(load, run):
    """A task that builds its own warns of each one that it ignores."""
    config = load("--scheduler.min_lr_ratio 0.1")
    config.optimizer.lr, config.scheduler.warmup_steps = 0.001, 5  # as the run works them out
    save_run(config, run)
    for more in ([], ["--output_dir", str(run)]):  # a requeue repeats the flags
        flags = ["--config", str(run / "config.yaml"), "--optimizer.name", "adamw", *more]
        given = cli.load_config(flags).given
        chosen = {key for key in given if key.startswith(("optimizer.", "scheduler."))}
        assert chosen == {"optimizer.name", "scheduler.min_lr_ratio"}
        assert "micro_batch_size" in given


@pytest.mark.parametrize("weights", ["{rare: 5}", "{'a, b': 2, 7: 0.5}", "[1, 5]", "balanced"])
def test_a_setting_that_is_a_map_or_a_list_resumes(load, run, weights):
    config = cli.load_config(["--task.class_weights", weights])
    save_run(config, run)
    assert load(f"--output_dir {run}").task.class_weights == config.task.class_weights


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 3", "'epoch'. Did you mean 'epochs'"),
        ("--lr 3", "Did you mean 'optimizer.lr'"),
        ("--optimizer sgd", "Did you mean 'optimizer.name'"),
        ("--scheduler.name cosin", "Did you mean 'cosine'"),
        ("--task.name classify", "Did you mean 'classification'"),
        ("--batch_size 0", "batch_size must be a whole number from 1 up, not '0'"),
        ("--batch_size null", "batch_size must be"),
        ("--optimizer.lr 0,001", "optimizer.lr must be a number above 0"),
        ("--optimizer.lr .nan", "optimizer.lr must be"),
        ("--optimizer.lr .inf", "optimizer.lr must be"),
        ("--optimizer.betas 0.9,1", "below 1"),
        ("--num_workers -1", "from 0 up, or auto"),
        ("--quiet maybe", "true or false"),
        ("--steps", "steps needs a value"),
        ("--epochs null", "no length"),
        ("--resume runs/run_1", "give its --output_dir"),
        ("--array 0-1", "goes before the script"),
        ("run_1", "not a flag"),
        ("--config aa", "aa does not exist. Did you mean a"),
        ("--config a", "a, line 2: unknown setting 'optimizer.lrr'"),
        ("--config twice", "twice, line 2: seed is set twice"),
        ("--task.data cifar1", "Did you mean 'cifar10'"),
        ("--seed 1:30", "seed must be"),
        ("--steps 1.5e0", "steps must be"),
        ("--output_dir a", "is a file"),
        ("--init_from ./nowhere", "does not exist"),
    ],
)
def test_mistakes(load, flags, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(flags, a="optimizer:\n  lrr: 1", twice="seed: 1\nseed: 2")


def test_names_that_look_like_numbers_stay_text(load, tmp_path):
    for name in ("2024", "695e0514"):
        (tmp_path / name).mkdir()
        config = load(f"--config a --task.data {name}", a=f"output_dir: {name}")
        assert (config.output_dir, config.task.data) == (name, str(tmp_path / name))
    config = load("--freeze 0,1.10 --config a", a="optimizer:\n  lr_scales: {0: 2, 1.10: 3}")
    assert (config.freeze, config.optimizer.lr_scales) == (["0", "1.10"], {"0": 2, "1.10": 3})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_editors_save_them(load, tmp_path, encoding):
    text = "steps: 1e4\r\nsave-every: 10_000\r\nquiet: True\r\noutput_dir: café"
    (tmp_path / "a").write_bytes(text.encode(encoding))
    config = load("--config a --config empty", empty="")
    assert [config.steps, config.save_every, config.quiet, config.output_dir] == [
        10_000,
        10_000,
        True,
        "café",
    ]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer:\n\tlr: 1", r"line 2: .*lr: 1.*not tabs"),
        ("optimizer:\n  lr: 0,001", "line 2: optimizer.lr must be"),
        ("dropout: NaN", "line 1: dropout must be"),
        ("batch_size: -4", "line 1: batch_size must be"),
        ("optimizer:\n  lr_scales: {fc: 1, fc: 2}", "line 2: fc is set twice"),
        ("optimizer.lr: 1\noptimizer:\n  lr: 2", "line 3: optimizer.lr is set twice"),
        ("task:\n  model_args: {drop_rate: 0,1}", "line 2: write numbers with a point"),
        ("seed: !!python/object/apply:os.getpid []", "line 1: seed must be"),
        ("# note\n" * 100_000, "over 500,000 bytes"),
        ("seed: " + "[" * 5000, "more than 20 levels"),
        (LAUGHS, "over 20,000 values"),
        ("seed: &a [*a]", "more than 20 levels"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_file_is_refused_with_its_name(load, text, message):
    with pytest.raises(UsageError, match=rf"^mine\b.*{message}"):
        load("--config mine", mine=text)


def test_weights_from_a_run_bring_its_input_along(load, run):
    settings = settings_to_save(load("--task.mean 0.25 --task.image_size 48"))
    (best := run / "checkpoints/best").mkdir(parents=True)
    (best / "meta.json").write_text(json.dumps({"settings": settings}))
    (best / "model.pt").touch()
    for weights in (run, best, best / "model.pt", shutil.copytree(best, run.with_name("copy"))):
        task = load(f"--init_from {weights} --task.image_size 64").task
        assert (task.mean, task.image_size) == ([0.25], 64)
    (run / "foreign.pth").touch()
    assert load(f"--init_from {run}/foreign.pth").task.mean is None

    settings["task"]["model"] = "resnet18"
    (best / "meta.json").write_text(json.dumps({"settings": settings}))
    with pytest.raises(UsageError, match=r"trained with --task\.model resnet18"):
        load(f"--init_from {run}")
    assert load(f"--init_from {run} --task.model resnet34").task.mean == [0.25]


def test_a_setting_of_ones_own(load, run, monkeypatch, capsys):
    @dataclasses.dataclass
    class Mine(Settings):
        weight: float = 0.1
        extra: Path | None = None

    save_run(load(), run)
    with monkeypatch.context() as patch:
        patch.setattr(cli, "find_settings_class", lambda name: Mine)
        with pytest.raises(SystemExit):
            load("--help")
        assert "--task.weight X" in capsys.readouterr().out
        config = load(f"--output_dir {run} --task.extra here")
        assert find_changed_settings(config, {}) == {"task.extra": ("null", "here")}
        save_run(config, run / "new")
        assert load(f"--output_dir {run}/new").task.extra == Path("here")
    with pytest.raises(UsageError, match=r"task\.extra.*delete that line"):
        load(f"--output_dir {run}/new")


def test_a_setting_of_ones_own_may_be_called_like_an_sbatch_option(load, monkeypatch):
    mine = dataclasses.make_dataclass("Mine", [("nodes", int, 1)], bases=(Config,))
    monkeypatch.setattr(cli, "Config", mine)
    assert load("--nodes 3").nodes == 3


def test_a_folder_of_runs_is_no_run(load, tmp_path):
    (tmp_path / "runs/run_1").mkdir(parents=True)
    (tmp_path / "runs/run_1/starts.jsonl").touch()
    with pytest.raises(UsageError, match="such as runs/run_1"):
        load("--output_dir runs")


def test_a_batch_job_has_a_folder_of_its_own(load, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    assert load().output_dir is None
    monkeypatch.setenv("ENVIRONMENT", "BATCH")
    assert load().output_dir == "runs/job_12"


@pytest.mark.parametrize(
    ("task", "of_the_task"), [("classification", ["task.data", "task.model"]), ("custom", [])]
)
def test_help_begins_with_the_everyday_settings(load, capsys, task, of_the_task):
    with pytest.raises(SystemExit):
        load(f"--task.name {task} --help")
    page = capsys.readouterr().out
    _usage, _description, first, *others = page.split("\n\n")
    assert first.startswith("Everyday settings:")
    flags = re.findall(r"^  --(\S+)", first, re.M)
    assert flags == [
        *("config", "output_dir", *of_the_task, "epochs", "steps", "batch_size"),
        *("micro_batch_size", "optimizer.lr", "seed", "init_from", "check"),
    ]
    assert not set(flags) & set(re.findall(r"^  --(\S+)", "\n".join(others), re.M))
    text = " ".join(page.lower().split())
    for words in ("gradient accumulation", "learning rate", "mixed precision", "early stopping"):
        assert words in text


def test_help_explains_every_setting_before_torch_is_imported(project):
    command = [sys.executable, "-X", "importtime", "train.py", "--help"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|numpy)$", result.stderr, re.MULTILINE)
    page = result.stdout.replace("  --config FILE", "")  # which has no default
    explained = dict(re.findall(r"^  --(\S+) \S+\s+(.*?)\(default:", page, re.M | re.S))
    groups = cli.GROUPS | {"task": Settings}
    keys = {f.name for f in dataclasses.fields(Config) if f.init and f.name not in groups}
    keys |= {f"{name}.{f.name}" for name, cls in groups.items() for f in dataclasses.fields(cls)}
    assert explained.keys() == keys and all(len(text) > 10 for text in explained.values())
