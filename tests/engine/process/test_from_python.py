"""train.run and trained.load, as a notebook or a search calls them."""

import json
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from support.faults import in_update, send
from support.processes import start_training
from support.projects import assert_same_run, generate, rows, weights
from support.texts import TINY_GPT


def run_python(project, folder, code, before=()):
    file = folder / "notebook.py"
    file.write_text(f"import os\nos.chdir({str(folder)!r})\n{textwrap.dedent(code)}")
    return start_training(project, ["--not-for-train"], before=before, script=str(file)).wait()


def test_a_run_is_the_scripts_and_leaves_the_process_as_it_was(custom_project, tmp_path):
    code = """
    import json, logging, multiprocessing, random, signal, subprocess, sys, threading, torch
    import train, trained
    from utils.errors import UsageError

    def of_the_process():
        return [
            {number: signal.getsignal(number) for number in signal.valid_signals()},
            torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark,
            torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(),
            list(logging.root.handlers), logging.root.level, sys.excepthook, dict(os.environ),
            multiprocessing.active_children(),
        ]

    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    before = of_the_process()
    flags = ["--steps", 8, "--device", "cpu", "--deterministic", "--output_dir", "run"]
    assert train.run([*flags, "--stop_at", 3, "--num_workers", 1, "--num_threads", 2]) == {}
    assert of_the_process() == before
    # Another process can take the run over, so its lock is free.
    subprocess.check_call([sys.executable, train.__file__, "--output_dir=run", "--stop_at=5"])
    row = train.run(flags)
    assert train.run(flags) == row
    train.run(["--check"])
    for mistake in (["--stepz", 1], ["--freeze", "nothing"], ["--help"], "--steps 1"):
        try:
            train.run(mistake)
        except UsageError:
            continue
        raise AssertionError(mistake)

    loaded = trained.load("run", ["--device", "cpu"])
    assert of_the_process() == before
    assert loaded.config.steps == 8 and not loaded.model.training
    totals = loaded.task.evaluate(loaded.model, loaded.task.build_dataset("val").tensors)
    assert abs(totals["loss"] / 512 - row["val/loss"]) < 1e-5
    print(json.dumps(row))
    """
    output = run_python(custom_project, tmp_path, code).expect().output
    assert json.loads(output.splitlines()[-1]) == rows(tmp_path / "run")[-1]
    flags = ["--steps", 8, "--device", "cpu", "--output_dir", tmp_path / "script"]
    start_training(custom_project, flags).wait().expect()
    assert_same_run(tmp_path / "run", tmp_path / "script")


def test_ctrl_c_saves_and_then_interrupts_the_caller(custom_project, tmp_path):
    code = """
    import train
    try:
        train.run(["--output_dir", "run"])
    except KeyboardInterrupt:
        print("the notebook lives")
    """
    interrupt = in_update(3, send(signal.SIGINT))
    output = run_python(custom_project, tmp_path, code, [interrupt]).expect().output
    assert "the notebook lives" in output and weights(tmp_path / "run", "step_00000003")


def test_the_manuals_search(custom_project, tmp_path):
    manual = (custom_project / "docs/running.md").read_text()
    (code,) = re.findall(r"```python\n(import optuna.*?)```", manual, re.DOTALL)
    assert len([line for line in code.splitlines() if line]) <= 10
    report = "print([trial.value for trial in study.trials])"
    output = run_python(custom_project, tmp_path, code + report).expect().output
    values = json.loads(output.splitlines()[-1])
    runs = [tmp_path / f"runs/run_{number + 1}" for number in range(len(values))]
    assert values == [rows(run)[-1]["val/loss"] for run in runs] and len(set(values)) > 3


@pytest.mark.cross_product
@pytest.mark.parametrize("task", ["custom", "language_model"])
def test_parts_that_are_off_are_not_imported(task, corpus, tmp_path):
    project = generate(tmp_path, task=task)
    flags = [*TINY_GPT, "--task.data", corpus] if task == "language_model" else []
    command = [sys.executable, "-X", "importtime", "train.py", *map(str, flags), "--steps", "2"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    optional = ["utils/fsdp/*.py", "utils/optimizers/[lmt]*.py"]
    optional += [
        "engine/options/[abcgosu]*.py",
        "engine/options/pl*.py",
        "engine/*/in_process.py",
        "engine/*/preflight.py",
    ]
    for pattern in optional:
        files = [file.relative_to(project).with_suffix("") for file in project.glob(pattern)]
        assert files and not imported & {".".join(file.parts) for file in files}
    assert "engine.folder.saving" in imported
    assert not imported & {"timm", "torch.distributed.checkpoint"}
