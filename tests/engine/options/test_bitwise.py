"""BatchNorm's statistics on any number of processes, and `--bitwise`."""

import json
from signal import SIGKILL

import pytest
import torch

from config import Config
from engine.loop.totals import Totals
from engine.options.bitwise import fix_settings
from support.faults import in_update, send
from support.projects import EVERYTHING, assert_same_run, meta, rows, script, weights
from support.texts import TINY_GPT
from utils.errors import UsageError

NORMS = """
def build_model(self):
    twice = nn.BatchNorm1d(16, momentum=0.3)
    return nn.Sequential(
        *(nn.Linear(8, 16), twice, nn.Tanh(), twice, nn.BatchNorm1d(16, momentum=None)),
        *(nn.Dropout(0.2), nn.Linear(16, 3)),
    )
"""
# As SAM does: the second pass leaves the statistics alone, and the momentum at 0.
TWO_PASSES = """
def loss(self, model, batch, step):
    layer = getattr(model, "module", model)[1]
    layer.momentum = 0.3
    with torch.no_grad():
        getattr(model, "module", model)(batch[0] * 2)
    layer.momentum = 0
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), {}
"""
INSTANCE_NORM = """
def build_model(self):
    norm = nn.InstanceNorm1d(2, momentum=0.9, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), *[norm] * 6, nn.Flatten(), nn.Linear(8, 3))
"""
JOINT = """
def encode(self, model, batch):
    return {"logits": model(batch[0]), "labels": batch[1]}

def joint_loss(self, encoded, step):
    logits = encoded["logits"] - encoded["logits"].mean(0)
    return F.cross_entropy(logits, encoded["labels"], reduction="sum"), {}
"""
# Some micro-batches, and some whole steps, give `rare` no gradient.
RARE = """
def build_model(self):
    model = nn.Sequential(nn.Linear(8, 3))
    model.rare = nn.Parameter(torch.ones(3))
    return model

def loss(self, model, batch, step):
    logits = model(batch[0])
    if batch[0][0, 0] > 1:
        logits = logits * model.rare
    return F.cross_entropy(logits, batch[1], reduction="sum"), {}
"""
FOUR = ["--batch_size", 16, "--micro_batch_size", 4]
FIVE = ["--batch_size", 20, "--micro_batch_size", 4]


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("methods", "ranks", "flags"),
    [
        (NORMS, 3, []),
        (NORMS, 2, ["--parallel", "fsdp"]),
        (NORMS + JOINT, 5, []),
        (NORMS + TWO_PASSES, 2, []),
    ],
    ids=["uneven", "fsdp with a filler", "joint in one pass", "a momentum that changes"],
)
def test_batch_norms_statistics_are_those_of_one_process(own_task, tmp_path, methods, ranks, flags):
    task, common = own_task(methods), [*FIVE, "--optimizer.name", "sgd"]
    task.train(tmp_path / "alone", *common).expect()
    task.train(tmp_path / "many", *common, *flags, ranks=ranks).expect()
    alone, many = weights(tmp_path / "alone"), weights(tmp_path / "many")
    torch.testing.assert_close(many, alone, rtol=0, atol=1e-5)
    assert many["1.num_batches_tracked"] >= 2 * 5 * 12


def test_the_statistics_of_other_layers_stay_sound(own_task, run):
    """The last of six calls sees what is normalised already."""
    own_task(INSTANCE_NORM).train(run, *FIVE, ranks=2).expect_clean()
    assert weights(run)["1.running_mean"].tolist() == pytest.approx([0, 0], abs=1e-3)
    assert weights(run)["1.running_var"].tolist() == pytest.approx([4 / 3, 4 / 3], abs=1e-2)


def assert_same_bits(train, tmp_path, flags, counts):
    """One process against one run that changes their number at each stop."""
    train(tmp_path / "alone", *flags, "--bitwise").expect()
    steps = meta(tmp_path / "alone")["step"]
    for number, ranks in enumerate(counts, 1):
        stop_at = number * steps // len(counts)
        train(tmp_path / "mixed", *flags, "--bitwise", "--stop_at", stop_at, ranks=ranks).expect()
    assert_same_run(tmp_path / "mixed", tmp_path / "alone")


@pytest.mark.slow
def test_images(train, resume, project, tmp_path):
    flags = [*EVERYTHING, *FIVE, "--num_workers", 0]
    assert_same_bits(train, tmp_path, flags, [2, 3, 4])
    run = tmp_path / "killed"
    kill = in_update(7, send(SIGKILL))
    train(run, *flags, "--bitwise", ranks=3, before=[kill]).expect(-SIGKILL)
    resume(run, "--num_threads", 2).expect_mistake("--num_threads 1")
    resume(run, ranks=2).expect_clean()
    assert_same_run(run, tmp_path / "alone")

    output = script(project, "evaluate.py", run / "checkpoints/latest", ranks=3).expect().output
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    assert json.loads(line)["loss"] == rows(run)[-1]["val/loss"]


def test_text_in_bf16(train_text, tmp_path):
    flags = [*TINY_GPT, *FOUR, "--steps", 6, "--precision", "bf16", "--dropout", 0.1]
    assert_same_bits(train_text, tmp_path, [*flags, "--optimizer.name", "muon"], [4, 3])


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("methods", "flags"),
    [
        (NORMS + JOINT, ["--ema_decay", 0.9]),
        (NORMS, ["--precision", "fp16", "--freeze", "0", "--unfreeze_at", 5]),
        (RARE, ["--clip.mode", "agc"]),
        pytest.param(NORMS, ["--device", "cuda:0"], marks=pytest.mark.gpu),
    ],
    ids=["joint", "fp16, unfreezing", "unused parameter", "gpu"],
)
def test_tasks_of_ones_own(own_task, tmp_path, methods, flags):
    assert_same_bits(own_task(methods).train, tmp_path, [*FOUR, *flags], [4, 3])


def test_it_makes_the_updates_of_a_plain_run_on_one_process(own_task, tmp_path):
    task = own_task(RARE)
    task.train(tmp_path / "plain", *FOUR, "--num_threads", 1).expect()
    task.train(tmp_path / "bitwise", *FOUR, "--bitwise", ranks=2).expect_clean()
    torch.testing.assert_close(
        weights(tmp_path / "bitwise"), weights(tmp_path / "plain"), rtol=0, atol=0
    )
    settings = meta(tmp_path / "bitwise")["settings"]
    assert [settings[key] for key in ("deterministic", "num_threads", "eval_batch_size")] == [
        True,
        1,
        4,
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [("parallel", "fsdp"), ("batch_norm", "sync"), ("compile", True), ("accumulation_steps", 1)],
)
def test_a_setting_that_cannot_keep_the_bits_is_refused(name, value):
    with pytest.raises(UsageError, match=f"--bitwise does not work with --{name}"):
        fix_settings(Config(bitwise=True, **{name: value}))


def test_more_processes_do_not_shrink_the_micro_batch(custom_project, run):
    result = script(custom_project, "train.py", "--output_dir", run, "--bitwise", ranks=2)
    result.expect_mistake("too few for 2 devices")


def with_a_counter(after, persistent):
    return f"""
def build_model(self):
    self.model = nn.Linear(8, 3)
    self.model.register_buffer("passes", torch.zeros(()), persistent={persistent})
    return self.model

def loss(self, model, batch, step):
    self.model.passes += step >= {after}
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), {{}}
"""


CLIPPED_EMBEDDING = """
def build_model(self):
    self.model = nn.Linear(8, 3)
    self.model.table = nn.Embedding(3, 8, max_norm=0.1)
    return self.model

def loss(self, model, batch, step):
    logits = model(batch[0] + self.model.table(batch[1]))
    return F.cross_entropy(logits, batch[1], reduction="sum"), {}
"""
TEACHER = """
def setup(self, device):
    self.teacher = nn.BatchNorm1d(8)

def extra_state(self):
    return {"teacher": self.teacher}

def loss(self, model, batch, step):
    return F.cross_entropy(model(self.teacher(batch[0])), batch[1], reduction="sum"), {}
"""


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("methods", "name", "ranks"),
    [
        ("def build_model(self): return nn.utils.spectral_norm(nn.Linear(8, 3))", "weight_u", 2),
        (INSTANCE_NORM, "model.1.running_mean", None),
        (CLIPPED_EMBEDDING, "model.table.weight", None),
        (TEACHER, "teacher.running_mean", None),
        (with_a_counter(after=5, persistent=True), "model.passes", None),
    ],
    ids=["buffer", "other statistics", "parameter", "teacher", "late"],
)
def test_what_a_forward_pass_changes_is_refused(own_task, run, methods, name, ranks):
    result = own_task(methods).train(run, "--bitwise", *FOUR, "--steps", 20, ranks=ranks)
    result.expect_mistake("--bitwise", name)


def test_a_buffer_that_may_be_a_cache_gets_one_warning(own_task, run):
    task = own_task(with_a_counter(after=0, persistent=False))
    output = task.train(run, "--bitwise", "--steps", 20).expect().output
    assert output.count("changes model.passes") == 1


def test_totals_have_their_keys_in_the_datas_order():
    first, second, merged = Totals(in_order=True), Totals(in_order=True), Totals()
    first.add_batch({"a": torch.tensor(1.0)}, position=0, samples=1, count=1)
    second.add_batch({"b": torch.tensor(1.0)}, position=1, samples=1, count=1)
    first.add_batch({"c": torch.tensor(1)}, position=2, samples=1, count=1)
    merged.merge(first)
    merged.merge(second)
    assert list(merged.tensors()) == ["a", "count", "samples", "b", "c"]
