"""Streams: one run on any processes and workers, an exact resume, and no sample twice or lost."""

import json
import signal
from functools import partial

import numpy as np
import pytest

from engine.loop.data import open_dataset
from support.faults import before_call, send, set_constant
from support.projects import assert_same_run, logged, meta, parameter_distance, rows, script
from utils.errors import UsageError

STREAMS = """
import itertools, os

def sample(number):
    x = torch.randn(8, generator=torch.Generator().manual_seed(number))
    return x, x[:3].argmax(), number

class Finite(IterableDataset):
    def __init__(self, size): self.size, self.epoch = size, 0
    def set_epoch(self, epoch): self.epoch = epoch
    def __iter__(self): return (sample(n + 1000 * self.epoch) for n in range(self.size))

class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield sample(random.randrange(10**6))

class Stateful(IterableDataset):
    "It goes on where it was, and stays at its end."
    done = 0
    def state_dict(self): return {"done": self.done}
    def load_state_dict(self, state): self.done = state["done"]
    def __iter__(self):
        while self.done < 130:
            self.done += 1
            yield sample(self.done + random.randrange(9))

class CountsEpochs(IterableDataset):
    epoch = 0
    def __iter__(self):
        yield from (sample(n + 1000 * self.epoch) for n in range(50))
        self.epoch += 1

class ByWorker(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(sample, range(start, 50, step))

class ByRank(IterableDataset):
    def __iter__(self):
        return map(sample, range(int(os.environ["RANK"]), 50, int(os.environ["WORLD_SIZE"])))

def hugging_face(shuffle):
    import datasets
    stream = datasets.Dataset.from_dict({"n": range(130)}).to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=0, buffer_size=20) if shuffle else stream
    return stream.map(lambda row: {"all": sample(row["n"])})
"""
# A mark after every 48 samples, so that these short runs have some.
MARKS = [partial(set_constant, "engine.options.streams.SAMPLES_BETWEEN_MARKS", 48)]
MARKS += [partial(set_constant, "engine.options.streams.STEPS_BETWEEN_MARKS", 1)]
LONG = ["--steps", 24, "--optimizer.name", "sgd"]


@pytest.fixture
def streaming(own_task):
    def make(train, val="Finite(37)", more=""):
        methods = f"""
def build_dataset(self, split):
    return {train} if split == "train" else {val}

def collate(self, samples):
    return torch.utils.data.default_collate([s["all"] if type(s) is dict else s for s in samples])

def loss(self, model, batch, step):
    return super().loss(model, batch, step)[0], dict(number=batch[2].sum())

def evaluate(self, model, batch):
    return dict(super().evaluate(model, batch), number=batch[2].sum())
{more}"""
        return own_task(methods, STREAMS)

    return make


def column(run, key):
    return [row[key] for row in rows(run) if key in row]


def test_each_sample_comes_once_and_in_order_on_any_processes_and_workers(streaming, tmp_path):
    task = streaming("Finite(50)")
    task.train(tmp_path / "check", "--check").expect_clean()
    alone = tmp_path / "alone"
    task.train(alone, *LONG).expect_clean()
    numbers = [n % 50 + 1000 * (n // 50) for n in range(24 * 12)]
    steps = [sum(numbers[start : start + 12]) / 12 for start in range(0, len(numbers), 12)]
    assert column(alone, "train/number") == pytest.approx(steps)
    assert {*column(alone, "val/number"), *column(alone, "val/samples")} == {18, 37}
    for name, flags, ranks in [
        ("ddp", ["--num_workers", 2], 3),
        ("fsdp", ["--parallel", "fsdp"], 2),
    ]:
        task.train(tmp_path / name, *LONG, *flags, ranks=ranks).expect_clean()
        assert parameter_distance(tmp_path / name, alone) < 1e-6
        assert logged(tmp_path / name) == [pytest.approx(row, rel=1e-4) for row in logged(alone)]
    output = script(task.project, "evaluate.py", alone, ranks=2).expect_clean().output
    assert json.loads(output.splitlines()[-1])["number"] == 18


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("stream", "replays"),
    [
        ("Stateful()", False),
        ("Endless()", True),
        ("CountsEpochs()", True),
        ("hugging_face(shuffle=False)", False),
        ("hugging_face(shuffle=True)", True),  # whose buffer is in no state
    ],
)
def test_a_resume_is_exact_and_replays_only_if_it_must(streaming, tmp_path, run, stream, replays):
    task = streaming(stream)
    task.train(tmp_path / "unbroken", *LONG, "--bitwise", before=MARKS).expect_clean()
    task.train(run, *LONG, "--bitwise", "--stop_at", 2, before=MARKS).expect_clean()
    task.train(run, *LONG, "--stop_at", 19, "--num_workers", 1, ranks=2, before=MARKS).expect()
    output = task.train(run, *LONG, before=MARKS).expect().output
    assert_same_run(run, tmp_path / "unbroken")
    assert ("Replaying the stream" in output) == replays, output


def test_a_signal_ends_a_replay_and_loses_nothing(streaming, tmp_path, run):
    task = streaming("Endless()")
    task.train(tmp_path / "unbroken", *LONG).expect()
    task.train(run, *LONG, "--stop_at", 19).expect()
    stop = before_call("engine.options.streams.StreamOrder._read", 50, send(signal.SIGUSR1))
    task.train(run, *LONG, before=[stop]).expect(75)
    assert meta(run)["step"] == 19
    task.train(run, *LONG).expect()
    assert_same_run(run, tmp_path / "unbroken")


def test_a_resume_refuses_another_stream(streaming, run):
    task = streaming("Finite(51)")
    task.train(run, "--stop_at", 5).expect()
    task.file.write_text(task.file.read_text().replace("n + 1000", "n + 1 + 1000"))
    task.train(run, "--accept_changes").expect_mistake("no longer gives the samples")


def test_a_stream_that_splits_itself_is_whole_or_refused(streaming, tmp_path):
    task = streaming("ByWorker()", "ByWorker()")
    task.train(tmp_path / "workers", "--num_workers", 2).expect_clean()
    assert column(tmp_path / "workers", "train/number")[:4] == [5.5, 17.5, 29.5, 41.5]
    assert set(column(tmp_path / "workers", "val/samples")) == {50}
    result = streaming("ByRank()").train(tmp_path / "ranks", ranks=2)
    result.expect_mistake("gives each process other samples", "split by rank")


def test_a_validation_that_does_not_end_is_refused(streaming, run):
    limit = partial(set_constant, "engine.options.streams.MOST_VALIDATION_SAMPLES", 100)
    result = streaming("Finite(50)", "Endless()").train(run, before=[limit])
    result.expect_mistake("has not ended after 100 samples")
    assert not run.exists()


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(50).tolist())


def test_a_stream_that_cannot_be_read_again_is_refused():
    for stream, words in [
        (Unseeded(), "other samples each time"),
        (iter(range(99)), "other samples each time"),
        (iter([]), "has no samples"),
    ]:
        with pytest.raises(UsageError, match=words):
            open_dataset(stream, "train")


def test_a_length_gives_epochs_and_limits_a_validation(streaming, tmp_path):
    streaming("Finite(5) + Endless()").train(tmp_path / "none", "--epochs", 2).expect_mistake(
        "--steps"
    )
    sized = "type('Sized', (Endless,), dict(__len__=lambda self: 30))()"
    streaming(sized, sized).train(tmp_path / "run", "--epochs", 2).expect_clean()
    last = rows(tmp_path / "run")[-1]
    assert (last["step"], last["epoch"], last["val/samples"]) == (5, 2, 30)


def test_collate_runs_once_for_a_batch_in_a_worker_of_its_rank(streaming, tmp_path, run):
    notes = tmp_path / "notes"
    collate = f"""
def collate(self, samples):
    if torch.utils.data.get_worker_info():
        with open({str(notes)!r}, "a") as file:
            file.write(f"{{os.environ['RANK']}} {{samples[0][2]}}\\n")
    return torch.utils.data.default_collate(samples)
"""
    task = streaming("Finite(999)", "[sample(5000)]", collate)
    task.train(run, "--num_workers", 1, "--steps", 4, ranks=3).expect_clean()
    made = sorted((int(n), int(rank)) for rank, n in map(str.split, notes.read_text().splitlines()))
    assert made[:12] == [(4 * batch, batch % 3) for batch in range(12)]


def test_a_bad_gradient_is_placed_in_the_stream_and_the_run_goes_on(streaming, tmp_path, run):
    bad = """
def loss(self, model, batch, step):
    return super().loss(model, batch, step)[0] * (torch.nan if 101 in batch[2] else 1), {}
"""
    task = streaming("Finite(999)", more=bad)
    output = task.train(run, "--log_every", 7, before=MARKS).expect(1).output
    assert "samples 100, 101, 102, 103" in output and meta(run)["step"] == 8
    task.train(run, "--log_every", 7, "--nonfinite", "skip", before=MARKS).expect()
    task.train(tmp_path / "unbroken", "--nonfinite", "skip").expect()
    assert parameter_distance(run, tmp_path / "unbroken") == 0
