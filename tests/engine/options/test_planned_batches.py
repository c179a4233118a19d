"""`epoch_batches`: steps of any size, with the guarantees of the usual ones."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support.projects import TEMPLATE, assert_same_run, logged, parameter_distance, rows, weights
from support.twin import points
from utils.errors import UsageError
from utils.reading.buckets import token_buckets
from utils.seeding import derive_seed, set_random_seed


def plan(generator):
    """Epochs of 3 to 5 steps, of 1 to 5 micro-batches, of 2 to 6 samples."""

    def draw(low, high):
        return int(torch.randint(low, high + 1, (), generator=generator))

    return [
        [[draw(0, 99) for _ in range(draw(2, 6))] for _ in range(draw(1, 5))]
        for _ in range(draw(3, 5))
    ]


PLAN = inspect.getsource(plan)
PLANNED = "def epoch_batches(self, dataset, generator): return plan(generator)\n"
BATCH_NORM = """
def build_model(self):
    return nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 3))
"""
JOINT = """
def encode(self, model, batch): return {"z": model(batch[0])}
def joint_loss(self, encoded, step):
    z = encoded["z"]
    return Mean(F.cross_entropy(z @ z.T, torch.arange(len(z)))), {}
"""
SGD = [
    *("--epochs", 3, "--optimizer.name", "sgd", "--optimizer.weight_decay", 0),
    *("--clip.mode", "none", "--scheduler.name", "constant", "--scheduler.warmup_steps", 0),
]


def test_it_makes_the_updates_of_a_plain_loop(own_task, run):
    task = own_task(PLANNED, PLAN)
    task.train(run, "--check").expect_clean()
    task.train(run, *SGD, "--micro_batch_size", 12, "--stop_at", 2).expect_clean()
    task.train(run, *SGD, "--micro_batch_size", 12, ranks=2).expect_clean()
    set_random_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 3))
    optimizer, epochs = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    inputs, labels = points("train", 100)
    for epoch in range(3):
        steps = plan(torch.Generator().manual_seed(derive_seed(0, "epoch", epoch)))
        for number, step in enumerate(steps, 1):
            batch = [index for indices in step for index in indices]
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            epochs.append(epoch + number / len(steps))
    torch.testing.assert_close(weights(run), model.state_dict())
    assert [row["epoch"] for row in rows(run)] == pytest.approx(epochs)


@pytest.mark.cross_product
@pytest.mark.parametrize("more", [BATCH_NORM, JOINT], ids=["batch norm", "joint"])
def test_it_is_one_run_though_some_ranks_get_nothing(own_task, tmp_path, more):
    task, alone = own_task(PLANNED + more, PLAN), tmp_path / "alone"
    task.train(alone, *SGD).expect_clean()
    for name, flags in {"ddp": ["--num_workers", 1], "fsdp": ["--parallel", "fsdp"]}.items():
        task.train(tmp_path / name, *SGD, *flags, ranks=3).expect_clean()
        torch.testing.assert_close(weights(tmp_path / name), weights(alone), rtol=0, atol=1e-4)
        assert logged(tmp_path / name) == [pytest.approx(row, rel=1e-3) for row in logged(alone)]
    task.train(tmp_path / "one", *SGD, "--bitwise").expect_clean()
    task.train(tmp_path / "three", *SGD, "--bitwise", ranks=3).expect_clean()
    assert_same_run(tmp_path / "three", tmp_path / "one")


def test_the_manuals_data_set_for_each_step_leaves_the_other_head_alone(own_task, tmp_path, run):
    manual = (TEMPLATE / "docs/data.md").read_text()
    (code,) = re.findall(r"```python\n(def epoch_batches[^`]*ratios[^`]*)```", manual)
    heads = """
def build_dataset(self, split):
    x, y = points(split)
    return ConcatDataset([TensorDataset(x, y, torch.full_like(y, head)) for head in (0, 1)])

def build_model(self): return Heads()
def loss(self, model, batch, step):
    x, y, heads = batch
    return Mean(F.cross_entropy(model(x, heads), y)), dict(head=heads.sum())
def evaluate(self, model, batch): return dict(loss=self.loss(model, batch, 0)[0])
"""
    above = """
from torch.utils.data import ConcatDataset
class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.heads = nn.ModuleDict(dict(a=nn.Linear(8, 3), b=nn.Linear(8, 3)))
    def forward(self, x, heads):
        return torch.stack([self.heads["ab"[head]](row) for row, head in zip(self.body(x), heads)])
"""
    task, alone, steps = own_task(code + heads, above), tmp_path / "alone", ["--steps", 40]
    task.train(alone, *steps, "--save_every", 1, "--keep_checkpoints", 40).expect_clean()
    heads = [row["train/head"] for row in rows(alone)]
    assert set(heads) == {0, 1} and 0.1 < sum(heads) / 40 < 0.4
    saved = [weights(alone, f"step_{step:08d}")["heads.b.weight"] for step in range(1, 41)]
    assert [not torch.equal(*saved[n - 1 : n + 1]) for n in range(1, 39)] == heads[1:39]

    task.train(tmp_path / "refused", *steps, ranks=2).expect_mistake(
        "--find_unused_parameters true"
    )
    unused = [*steps, "--find_unused_parameters", "true"]
    task.train(tmp_path / "ddp", *unused, ranks=2).expect_clean()
    task.stop_and_resume(run, *unused, at=(1,), ranks=2)
    assert_same_run(run, tmp_path / "ddp")
    task.stop_and_resume(tmp_path / "fsdp", *steps, "--parallel", "fsdp", at=(1,), ranks=2)
    assert max(parameter_distance(tmp_path / name, alone) for name in ("ddp", "fsdp")) < 1e-5


def test_a_wrong_or_a_changed_plan_is_refused(own_task, run):
    flat = own_task("def epoch_batches(self, dataset, generator): return [[0, 1], [2, 3]]")
    flat.train(run).expect_mistake("list of micro-batches")
    task = own_task("def epoch_batches(self, dataset, generator): return [[[0, 1, 2]]] * 9")
    task.train(run, "--stop_at", 3).expect()
    task.file.write_text(task.file.read_text().replace("[0, 1, 2]", "[0, 1]"))
    task.train(run).expect_mistake("no longer plans the steps")


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=200), st.integers(50, 300), st.integers(1, 4)
)
def test_buckets_hold_each_sample_once_and_keep_the_budget(lengths, budget, micro_batches):
    steps = token_buckets(lengths, budget, torch.Generator().manual_seed(0), micro_batches)
    batches = [batch for step in steps for batch in step]
    assert sorted(index for batch in batches for index in batch) == [*range(len(lengths))]
    assert all(0 < len(batch) * max(lengths[i] for i in batch) <= budget for batch in batches)
    assert all(len(step) == micro_batches for step in steps[:-1])


def test_buckets_waste_little_and_change_with_the_epoch():
    lengths = torch.randint(5, 200, [5000]).tolist()
    one, other = (token_buckets(lengths, 2000, torch.Generator().manual_seed(n)) for n in (0, 1))
    assert sum(lengths) / (len(one) * 2000) > 0.85
    assert not {frozenset(step[0]) for step in one} & {frozenset(step[0]) for step in other}
    with pytest.raises(UsageError, match="has 199 tokens"):
        token_buckets(lengths, 198, torch.Generator())
