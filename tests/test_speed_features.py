"""What makes a run quick, tested by what it does and never by the clock."""

import json
import os
import threading
from functools import partial
from signal import SIGKILL, SIGUSR1

import torch
import torch.distributed as dist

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


def test_training_goes_on_while_the_state_of_the_save_is_written(train, run, tmp_path):
    flags = [*EVERYTHING, "--num_workers", 0, "--eval_every", 20, "--keep_checkpoints", 9]
    train(tmp_path / "waited", *flags, "--background_save", "false").expect()
    train(run, *flags, before=[partial(_hold_first_write, 7)]).expect()
    assert_same_run(run, tmp_path / "waited")
    for step in ("step_00000004", "step_00000008"):
        ours, theirs = ((weights(r, step), trainer(r, step)) for r in (run, tmp_path / "waited"))
        torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
        states = (each[1]["optimizer"]["state"] for each in (ours, theirs))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert meta(run, step)["progress"] == meta(tmp_path / "waited", step)["progress"]


def test_a_kill_before_the_write_is_done_costs_only_those_steps(train, resume, run, tmp_path):
    flags = [*EVERYTHING, "--num_workers", 0, "--eval_every", 20]
    train(tmp_path / "unbroken", *flags).expect()
    train(run, *flags, "--stop_at", 2).expect()
    resume(run, before=[partial(_hold_first_write, 5, send(SIGKILL))]).expect(-SIGKILL)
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


def _count_collectives(file):
    def note():
        with file.open("a") as counts:
            print(dist.group.WORLD._get_sequence_number_for_group(), file=counts)

    if os.environ["RANK"] == "0":
        in_update(3, note)()  # the first two are watched for a task's faults
        in_update(4, note)()


def test_an_update_has_as_many_collectives_at_any_accumulation(train, tmp_path):
    counts = []
    for batch in (8, 12, 32):
        flags = [*TINY, "--batch_size", batch, "--steps", 5, "--eval_every", 9]
        file = tmp_path / f"{batch}.txt"
        train(
            tmp_path / str(batch), *flags, ranks=2, before=[partial(_count_collectives, file)]
        ).expect()
        before, after = map(int, file.read_text().split())
        counts.append(after - before)
    assert counts == [3] * 3  # the count with the stop flag, the gradients, BatchNorm's statistics


def _compile_without_a_c_compiler():
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs):
        print("compiled a graph", flush=True)
        return aot_eager(graph, inputs)

    torch.nn.Module.compile = lambda self: setattr(
        self, "_compiled_call_impl", torch.compile(self._call_impl, backend=backend)
    )


def test_a_compiled_run_resumes_exactly(train, resume, run, tmp_path):
    flags, quick = [*EVERYTHING, "--compile", "--steps", 8], [_compile_without_a_c_compiler]
    output = train(tmp_path / "unbroken", *flags, ranks=2, before=quick).expect().output
    assert "compiled a graph" in output
    train(run, *flags, ranks=2, before=[*quick, in_update(3, send(SIGUSR1))]).expect(75)
    resume(run, ranks=2, before=quick).expect()
    assert_same_run(run, tmp_path / "unbroken")
    assert "stem.0.weight" in weights(run)


def _hint_at_any_wait():
    import utils.reporting

    utils.reporting.LARGE_WAIT = utils.reporting.SECONDS_BEFORE_HINT = 0


def test_a_run_tells_where_its_time_goes(train, run):
    flags = [*TINY, "--steps", 7, "--log_every", 2, "--profile"]
    output = train(run, *flags, before=[_hint_at_any_wait]).expect_clean().output
    assert output.count("waiting for data") == 1 and "convolution" in output
    assert "ERROR" not in output
    events = json.loads((run / "profile/rank_0.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("ProfilerStep#") for event in events) == 5
    assert 0 < rows(run)[-1]["train/data_wait"] < 1 and 0.1 < rows(run)[-1]["train/memory_gb"] < 9
