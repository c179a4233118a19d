"""Kills, full disks, damage and failing ranks lose no work and leave nothing hanging."""

import itertools
import os
import resource
import shutil
import signal
import threading
from functools import partial

import pytest

from engine.folder.resuming import find_checkpoint
from support import faults
from support.processes import start_training, wait_for
from support.projects import EVERYTHING, TINY, assert_same_run, meta, saved_steps, weights

SHORT = [*EVERYTHING, "--steps", 6, "--eval_every", 2, "--save_every", 2, "--num_workers", 0]


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(run, *SHORT).expect()
    return run


@pytest.mark.slow
@pytest.mark.parametrize("same_step", [False, True], ids=["a new step", "the same step again"])
def test_a_kill_at_every_point_of_a_save(train, resume, unbroken, tmp_path, same_step):
    start, flags = tmp_path / "start", [*SHORT, "--keep_checkpoints", 1]
    if same_step:  # a finished evaluation is saved over the checkpoint that was waiting for it
        train(start, *flags, before=[faults.in_update(4, faults.send(signal.SIGTERM))]).expect(143)
    else:
        train(start, *flags, "--stop_at", 3).expect()
    seen = set()
    for operation in itertools.count(1):
        run = shutil.copytree(start, tmp_path / str(operation), symlinks=True)
        if resume(run, before=[faults.kill_in_save(operation)]).status == 0:
            break
        state = frozenset(path.name for path in (run / "checkpoints").iterdir())
        if state not in seen:  # a whole resume for each kind of wreck, and a look at the others
            seen.add(state)
            assert "Resuming from" in resume(run).expect().output
            assert_same_run(run, unbroken)
        else:
            assert find_checkpoint(run)[1].step >= 3 and weights(run)
    assert operation > 10 and len(seen) > 3


def _limit_file_size(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_keeps_the_last_checkpoint(train, resume, unbroken, run):
    train(run, *SHORT, "--stop_at", 2, "--keep_checkpoints", 1).expect()
    size = (run / "checkpoints/latest/trainer.pt").stat().st_size
    result = resume(run, before=[partial(_limit_file_size, size // 2)]).expect(1)
    assert "could not save" in result.output and "File too large" in result.output
    assert sorted(os.listdir(run / "checkpoints")) == ["best", "latest", "step_00000002"]
    resume(run).expect()
    assert_same_run(run, unbroken)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[content.index(weights(file.parents[2])["head.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.pt", flip_a_bit),
        ("trainer.pt", lambda file: os.truncate(file, 999)),
        ("meta.json", lambda file: file.unlink()),
    ],
    ids=["flipped", "cut", "missing"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(resume, unbroken, run, name, damage):
    shutil.copytree(unbroken, run, symlinks=True)
    damage(run / "checkpoints/latest" / name)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "tra')
    output = resume(run).expect().output
    assert f"step_00000006 is damaged ({name}" in output and "step_00000004" in output
    assert_same_run(run, unbroken)


def test_a_run_is_not_silently_started_over(resume, unbroken, run):
    shutil.copytree(unbroken, run, symlinks=True)
    for file in run.glob("checkpoints/step_*/model.pt"):
        file.write_bytes(b"")
    resume(run).expect_mistake("every checkpoint")
    assert saved_steps(run) == [2, 4, 6]


def test_divergence_stops_the_run_and_is_not_saved(train, resume, run):
    train(run, *TINY, "--optimizer.name", "sgd", "--steps", 50, "--stop_at", 2).expect()
    flags = ["--optimizer.lr", 1e38, "--clip.mode", "none", "--optimizer.weight_decay", 1e38]
    output = resume(run, *flags, "--save_every", 1, ranks=2).expect(1).output
    assert output.count("diverged: at step 3") == 1 and "Traceback" not in output
    assert meta(run)["step"] == 2


@pytest.mark.cross_product
@pytest.mark.parametrize("rank", [0, 2])
def test_when_a_rank_raises_all_end_and_its_error_stands_alone(project, images, run, rank):
    flags = [*EVERYTHING, "--output_dir", run, "--task.data", images]
    job = start_training(project, flags, 3, [faults.in_update(2, faults.crash(rank))])
    output = job.wait().expect(1).output
    assert output.count("Traceback") == 1 and f"on rank {rank}: the planted fault" in output
    assert "the planted fault" in (run / f"logs/rank_{rank}.log").read_text()
    wait_for(lambda: not job.has_survivors(), "the loader workers", timeout=60)


def _hang(marker):
    marker.touch()
    threading.Event().wait()


def test_a_live_run_holds_its_folder_until_a_second_ctrl_c(project, images, resume, run, tmp_path):
    flags = [*EVERYTHING, "--output_dir", run, "--task.data", images]
    job = start_training(
        project, flags, None, [faults.in_update(6, partial(_hang, tmp_path / "hung"))]
    )
    try:
        wait_for(lambda: (tmp_path / "hung").exists() or job.is_over(), "the run to hang")
        resume(run).expect_mistake("in use by a live run")
        os.killpg(job.processes[0].pid, signal.SIGINT)
        wait_for(lambda: "Ctrl-C again" in job.output(), "the notice")
        os.killpg(job.processes[0].pid, signal.SIGINT)
        job.wait().expect(-signal.SIGINT)
        resume(run, "--stop_at", 7).expect()  # its workers may still be alive, but hold no lock
        wait_for(lambda: not job.has_survivors(), "the loader workers", timeout=60)
    finally:
        job.kill()
