"""scripts/sweep.py, with real processes and signals."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys

import pytest

from support.processes import TIMEOUT, Result, live_processes, wait_for
from support.projects import SOURCES, assert_same_run, generate, meta
from support.tasks import SMALL, OwnTask
from utils.errors import UsageError

pytestmark = pytest.mark.xdist_group("sweep")

# It starts at once, keeps the books of a start, and takes signals as the real one does.
TRAIN = """
import json, os, sys, time
from pathlib import Path

from engine.start import read_command_line
from engine.folder.run_dir import create_run_dir, record_start
from engine.settings.saved import settings_to_save
from utils.launcher import cpus_per_process, find_launcher

cfg, stop = read_command_line()
run = create_run_dir(Path(cfg.output_dir))
record_start(run, settings_to_save(cfg))
facts = {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "launcher": find_launcher().launcher}
facts |= {"cpus": cpus_per_process(find_launcher()), "pid": os.getpid()}
(run / "draft").write_text(json.dumps(facts))
(run / "draft").rename(run / "facts")
while Path("hold").exists() and not stop:
    time.sleep(0.02)
if stop:
    (run / "saved").touch()
sys.exit(143 if stop else 0)
"""
TORCH = """
import os, types
__version__ = "2.14"
cuda = types.SimpleNamespace(device_count=lambda: os.environ["CUDA_VISIBLE_DEVICES"].count(",") + 1)
"""
NVIDIA_SMI = '#!/bin/sh\nif [ -e "busy${1#--id=}" ]; then echo 9000 MiB; else echo 4 MiB; fi\n'
HOLDS = """
def after_update(self, model, step):
    while step == 6 and os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """It has neither the batch script nor snapshot.py."""
    answers = {"task": "custom", "launcher": "torchrun", "parallel": "fsdp"}
    return generate(tmp_path_factory.mktemp("real"), **answers)


@pytest.fixture(scope="module")
def quick(real, tmp_path_factory):
    project = shutil.copytree(real, tmp_path_factory.mktemp("quick") / "my project")
    (project / "train.py").write_text(TRAIN)
    return project


class Sweep:
    def __init__(self, project, folder, log, flags, variables):
        self.log = log
        command = [sys.executable, project / "scripts/sweep.py", "sweep.txt"]
        command += ["--output_dir", folder / "runs", *map(str, flags)]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | variables,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def wait(self):
        return Result([self.process.wait(TIMEOUT)], self.log.read_text())

    def wait_until_it_says(self, text):
        wait_for(lambda: text in self.log.read_text(), text)


@pytest.fixture
def sweep(quick, tmp_path):
    started = []

    def sweep(lines, *flags, project=quick, device="cpu", **variables):
        (tmp_path / "sweep.txt").write_text("\n".join(lines))
        log, flags = tmp_path / f"output_{len(started)}", ["--device", device, *flags]
        started.append(Sweep(project, tmp_path, log, flags, variables))
        return started[-1]

    yield sweep
    (tmp_path / "hold").unlink(missing_ok=True)
    for each in started:
        each.process.kill()


def facts(tmp_path, index):
    file = tmp_path / f"runs/task_{index}/facts"
    wait_for(file.exists, f"trial {index}")
    return json.loads(file.read_text())


def count_starts(tmp_path):
    files = sorted(tmp_path.glob("runs/*/starts.jsonl"))
    return [file.read_text().count("\n") for file in files]


def test_a_stopped_sweep_ends_on_the_same_bits_and_a_failure_stops_no_other(real, sweep, tmp_path):
    task = OwnTask(real, HOLDS, above="import os, time")
    (tmp_path / "rate.yaml").write_text("optimizer: {lr: 0.01}")
    lines, run = ["--sede 1", "--config rate.yaml --seed {index}"], tmp_path / "runs/task_1"
    flags = [*SMALL, "--task.name", task.name]
    (tmp_path / "hold").touch()
    first = sweep(lines, *flags, project=real)
    wait_for((tmp_path / "held").exists, "step 6")
    os.killpg(first.process.pid, signal.SIGINT)  # as Ctrl-C does
    first.wait_until_it_says("Saving")
    (tmp_path / "hold").unlink()
    assert "Traceback" not in first.wait().expect(130).output and meta(run)["step"] == 6

    task.train(tmp_path / "whole", "--optimizer.lr", 0.01, "--seed", 1).expect()
    for _ in range(2):
        output = sweep(lines, *flags, project=real).wait().expect(1).output
        assert "task_1  done" in output
        assert f"{tmp_path}/runs/task_0.log: unknown setting 'sede'" in output.splitlines()[-1]
    assert "task_1 starts" not in output
    assert_same_run(run, tmp_path / "whole")

    (tmp_path / "rate.yaml").write_text("optimizer: {lr: 0.02}")
    output = sweep(lines, *flags, project=real).wait().expect(1).output
    assert "has finished with optimizer.lr 0.01" in output.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_trials_end_with_the_sweep_and_the_same_command_goes_on(sweep, tmp_path, number):
    lines = ["--seed 0", "--seed 1", "--seed 2"]
    (tmp_path / "hold").touch()
    first = sweep(lines, "--jobs", 2, LOKY_MAX_CPU_COUNT="2", RANK="1", WORLD_SIZE="2")
    for index in range(2):
        assert facts(tmp_path, index).items() >= {"cpus": 1, "launcher": None}.items()
    first.process.send_signal(number)
    first.wait().expect(143 if number == signal.SIGTERM else -number)
    wait_for(lambda: not live_processes(tmp_path), "the trials to end")
    assert len(list(tmp_path.glob("runs/*/saved"))) == (2 if number == signal.SIGTERM else 0)
    (tmp_path / "hold").unlink()
    assert "(3 of 3)" in sweep(lines, "--jobs", 2, LOKY_MAX_CPU_COUNT="2").wait().expect().output
    assert count_starts(tmp_path) == [2, 2, 1] and facts(tmp_path, 2)["cpus"] == 1


def test_a_second_sweep_waits_for_the_first_and_for_its_orphans(sweep, tmp_path):
    (tmp_path / "hold").touch()
    first = sweep(["--seed 1"])
    orphan = facts(tmp_path, 0)["pid"]
    second = sweep(["--seed 1"])
    second.wait_until_it_says("Waiting for another sweep")
    second.process.send_signal(signal.SIGINT)
    assert "Traceback" not in second.wait().expect(130).output

    os.kill(orphan, signal.SIGSTOP)
    try:
        first.process.kill()
        first.wait()
        third = sweep(["--seed 1"])
        third.wait_until_it_says("Waiting for another sweep")
    finally:
        os.kill(orphan, signal.SIGKILL)
    (tmp_path / "hold").unlink()
    third.wait().expect()
    assert count_starts(tmp_path) == [2]


def test_a_trial_that_is_killed_is_named(sweep, tmp_path):
    (tmp_path / "hold").touch()
    started = sweep(["--seed 0", "--seed 1"])
    os.kill(facts(tmp_path, 0)["pid"], signal.SIGKILL)
    facts(tmp_path, 1)
    (tmp_path / "hold").unlink()
    assert "task_0 failed with signal 9" in started.wait().expect(1).output.splitlines()[-1]


def test_a_trial_never_goes_on_under_other_flags(sweep, tmp_path):
    one, two = "--dropout 0.1 --accumulation_steps 2", "--dropout 0.2"
    sweep([one, two], "--jobs", 2).wait().expect()
    for lines, flags in [
        ([two, one], []),
        ([one, "--seed 1", two], []),
        (["--dropout 0.1", two], []),
        ([one, two], ["--epochs", 3]),
    ]:
        sweep(lines, *flags).wait().expect_mistake("began with", "at the file's end")
    assert count_starts(tmp_path) == [1, 1]
    shutil.rmtree(tmp_path / "runs/task_1")
    lines = ["# a remark", one, "--dropout 0.3", two]
    sweep(lines, "--jobs", 3, "--num_workers", 0).wait().expect()
    assert count_starts(tmp_path) == [2, 1, 1]


def test_each_trial_gets_one_visible_gpu_once_that_is_free(sweep, tmp_path):
    (stubs := tmp_path / "stubs").mkdir()
    (stubs / "torch.py").write_text(TORCH)
    (stubs / "nvidia-smi").write_text(NVIDIA_SMI)
    (stubs / "nvidia-smi").chmod(0o755)
    machine = {"PYTHONPATH": str(stubs), "PATH": f"{stubs}:{os.environ['PATH']}", "device": "auto"}
    for name in ("hold", "busy2"):
        (tmp_path / name).touch()
    lines = ["--seed {index}"] * 3
    started = sweep(lines, CUDA_VISIBLE_DEVICES="5,2,0", **machine)
    assert [facts(tmp_path, index)["gpu"] for index in (0, 1)] == ["5", "0"]
    assert "--share_gpus" in started.log.read_text() and "task_2" not in started.log.read_text()
    (tmp_path / "busy2").unlink()
    assert facts(tmp_path, 2)["gpu"] == "2"
    (tmp_path / "hold").rename(tmp_path / "busy2")
    started.wait().expect()
    sweep(lines[:1], "--share_gpus", CUDA_VISIBLE_DEVICES="2", **machine).wait().expect()
    assert facts(tmp_path, 0)["gpu"] == "2"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    read_sweep = runpy.run_path(str(SOURCES / "scripts/sweep.py"))["read_sweep"]

    def read(text, encoding="utf-8"):
        (tmp_path / "sweep.txt").write_bytes(text.encode(encoding))
        return read_sweep(tmp_path / "sweep.txt")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_are_read_as_a_shell_would(read, encoding):
    text = "# Ann's\r\n\r\n--a é#2\t--b '$(x) #y'  # it's\r\n  #--c\r\n--d \"\\\" #\" \\#\r\n"
    lines = [["--a", "é#2", "--b", "$(x) #y"], ["--d", '" #', "#"], ["--e"], ["--e"]]
    assert read(text + "--e\r--e", encoding) == lines


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "no line of flags"),
        ("\n--a 'b", "line 2: No closing quotation"),
        ("--a 1 \\\n--b 2", "line 1"),
        ("python train.py --a", "line 1: 'python' is not a flag"),
        ("--output-dir=x", "for the whole sweep"),
    ],
)
def test_a_mistake_in_the_file_is_named(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
