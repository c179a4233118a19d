"""Between evaluations the host reads nothing from the device, and ranks exchange little."""

import os
from functools import partial
from signal import SIGUSR1

import pytest
import torch.distributed as dist

from support.device_reads import watch_reads
from support.faults import in_update, send
from support.projects import EVERYTHING, TINY, rows
from support.texts import TINY_GPT, unequal_pairs, write_lines

STEADY = ["--steps", 12, "--eval_every", 12, "--save_every", 12, "--log_every", 2]


def reads(output):
    """Those from within step 3, after the checks of the first two, to within step 11."""
    assert "watched" in output, output
    return [line for line in output.splitlines() if line.startswith("read:")]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (None, [*EVERYTHING, "--num_workers", 0]),
        (2, [*TINY, "--precision", "fp16", "--clip.mode", "agc", "--nonfinite", "skip"]),
    ],
    ids=["everything", "ddp fp16"],
)
def test_steps_on_images_read_nothing(train, run, ranks, flags):
    output = train(run, *flags, *STEADY, ranks=ranks, before=[watch_reads]).expect().output
    assert reads(output) == [] and [row["step"] for row in rows(run)] == [2, 4, 6, 8, 10, 12]


def test_steps_on_packed_pairs_read_nothing(train_text, run, tmp_path):
    flags = [*TINY_GPT, *STEADY, "--optimizer.name", "muon", "--task.data"]
    pairs = write_lines(tmp_path / "pairs.jsonl", unequal_pairs(99))
    assert reads(train_text(run, *flags, pairs, before=[watch_reads]).expect().output) == []


def test_a_read_in_the_loss_is_counted(own_task, run):
    task = own_task(
        """
        def loss(self, model, batch, step):
            loss, _ = super().loss(model, batch, step)
            return loss, {"copy": loss.item()}
        """
    )
    flags = [*STEADY, "--batch_size", 8, "--micro_batch_size", 8]
    assert (
        reads(task.train(run, *flags, before=[watch_reads]).expect().output) == ["read: item"] * 8
    )


def _print_rows(run):
    print("rows:", [row["step"] for row in rows(run)])


def test_a_row_is_written_a_step_late_and_a_stop_loses_none(train, run):
    look = [in_update(number, partial(_print_rows, run)) for number in (3, 4)]
    stop = in_update(4, send(SIGUSR1))
    output = train(run, *TINY, *STEADY, before=[*look, stop]).expect(75).output
    assert "rows: []\n" in output and "rows: [2]\n" in output
    assert [row["step"] for row in rows(run)] == [2, 4]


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
