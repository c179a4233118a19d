"""Checkpoints are written while training goes on."""

import os
import threading
from functools import partial
from signal import SIGKILL

import pytest
import torch

from support.faults import await_saves, before_call, in_update, send
from support.processes import wait_for
from support.projects import (
    EVERYTHING,
    TINY,
    assert_same_run,
    meta,
    rows,
    saved_steps,
    trainer,
    weights,
)


def _hold_first_write(until_update, *then):
    """The write stands still until that update, which a write on the main thread never sees."""
    go = threading.Event()
    before_call("torch.save", 1, partial(wait_for, go.is_set, "training to go on", 60))()
    before_call("tasks.base.Task.after_update", until_update, *then, go.set, await_saves)()


@pytest.mark.cross_product
@pytest.mark.parametrize("ranks", [None, 2], ids=["alone", "gathered from shards"])
def test_training_goes_on_while_the_state_of_the_save_is_written(train, run, tmp_path, ranks):
    flags = [*EVERYTHING, "--num_workers", 0, "--eval_every", 20, "--keep_checkpoints", 9]
    flags += ["--steps", 9]
    flags += ["--parallel", "fsdp"] if ranks else []
    train(tmp_path / "waited", *flags, "--background_save", "false", ranks=ranks).expect()
    train(run, *flags, ranks=ranks, before=[partial(_hold_first_write, 7)]).expect()
    assert_same_run(run, tmp_path / "waited")
    for step in ("step_00000004", "step_00000008"):
        ours, theirs = ((weights(r, step), trainer(r, step)) for r in (run, tmp_path / "waited"))
        torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
        states = (each[1]["optimizer"]["state"] for each in (ours, theirs))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert meta(run, step)["progress"] == meta(tmp_path / "waited", step)["progress"]


def test_a_kill_before_the_write_is_done_costs_only_those_steps(train, resume, run, tmp_path):
    flags = [*EVERYTHING, "--num_workers", 0, "--eval_every", 20, "--steps", 10]
    train(tmp_path / "unbroken", *flags).expect()
    train(run, *flags, "--stop_at", 2).expect()
    resume(run, before=[partial(_hold_first_write, 6, send(SIGKILL))]).expect(-SIGKILL)
    assert saved_steps(run) == [2] and rows(run)[-1]["step"] == 6
    resume(run).expect()
    assert_same_run(run, tmp_path / "unbroken")


def _fill_the_disk():
    raise OSError(28, os.strerror(28))


def test_a_failed_write_stops_all_ranks_before_the_next_save(train, run):
    flags = [*TINY, "--steps", 50, "--save_every", 10, "--eval_every", 50, "--log_every", 1]
    faults = [before_call("torch.save", 3, _fill_the_disk), in_update(21)]
    output = train(run, *flags, ranks=2, before=faults).expect(1).output
    assert output.count("error:") == 1 and "No space left" in output and "Done" not in output
    assert saved_steps(run) == [10] and rows(run)[-1]["step"] <= 21
