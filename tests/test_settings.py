"""Flags and files, read as train.py reads them."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import cli
from config import Config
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
    (folder / "config.yaml").write_text(yaml.safe_dump(cli.settings_to_save(config)))


def test_later_wins(load, run):
    save_run(load("--log_every 1 --save_every 1 --eval_every 1 --keep_checkpoints 1"), run)
    config = load(
        f"--eval_every 4 --config a --config b --output_dir {run}",
        a="save_every: 2\nlog_every: 2\neval_every: 2",
        b="log_every: 3\neval_every: 3",
    )
    assert [config.keep_checkpoints, config.save_every, config.log_every, config.eval_every] == [
        1,
        2,
        3,
        4,
    ]
    assert sorted(cli.describe_changes(config)) == [
        "eval_every: 1 -> 4",
        "log_every: 1 -> 3",
        "save_every: 1 -> 2",
    ]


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
    assert cli.settings_to_save(again) == cli.settings_to_save(config)
    assert (again.stop_at, again.accumulation_steps, again.output_dir) == (None, None, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 3", "'epoch'. Did you mean 'epochs'"),
        ("--lr 3", "Did you mean 'optimizer.lr'"),
        ("--optimizer sgd", "Did you mean 'optimizer.name'"),
        ("--optimizer.name adam", "Did you mean 'adamw'"),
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
        ("--task.data a", "is a file"),
        ("--output_dir a", "is a file"),
        ("--init_from ./nowhere", "does not exist"),
    ],
)
def test_mistakes(load, flags, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(flags, a="optimizer:\n  lrr: 1", twice="seed: 1\nseed: 2")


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
        assert cli.describe_changes(config) == ['task.extra: null -> "here"']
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


def test_help_explains_every_setting_before_torch_is_imported(project):
    command = [sys.executable, "-X", "importtime", "train.py", "--help"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|numpy)$", result.stderr, re.MULTILINE)
    explained = dict(re.findall(r"^  --(\S+) \S+\s+(.*?)\(default:", result.stdout, re.M | re.S))
    groups = cli.GROUPS | {"task": Settings}
    keys = {f.name for f in dataclasses.fields(Config) if f.init and f.name not in groups}
    keys |= {f"{name}.{f.name}" for name, cls in groups.items() for f in dataclasses.fields(cls)}
    assert explained.keys() == keys and all(len(text) > 10 for text in explained.values())
