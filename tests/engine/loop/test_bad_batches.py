"""A gradient that is not finite is never applied."""

import json
import re
from functools import partial

import pytest
import torch

from engine.loop.found_inf import takes_found_inf
from support.processes import start_training
from support.projects import TINY, assert_same_run, logged, meta, rows, trainer, weights
from support.texts import TINY_GPT
from utils.data import SampleStream
from utils.optim import create_optimizer

ORDER = SampleStream(lambda draws: torch.randperm(100, generator=draws), 0).take(0, 12 * 12)
BAD = ORDER[12 * 4 + 5]
BAD_STEPS = [place // 12 + 1 for place, index in enumerate(ORDER) if index == BAD]
POISONED = f"""
def build_model(self):
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))

def build_dataset(self, split):
    inputs, labels = points(split)
    if split == "train":
        inputs[{BAD}] = torch.nan
    return TensorDataset(inputs, labels)
"""
# The loss stays finite, and only its gradient is not.
HIDDEN = f"""
def loss(self, model, batch, step):
    logits = model(batch[0])
    is_bad = (batch[0] == points("train")[0][{BAD}].to(logits.device)).all(1, keepdim=True)
    trap = (logits * 0 + ~is_bad).sqrt().sum() * 1e-3
    return F.cross_entropy(logits, batch[1], reduction="sum") + trap, {{}}
"""
TEACHER = """
def setup(self, device):
    self.teacher = self.build_model().to(device)

def extra_state(self):
    return {"teacher": self.teacher}

def after_update(self, model, step):
    self.teacher[0].weight.data.lerp_(model[0].weight.data, 0.5)
"""
QUEUE = """
queue = torch.zeros(16, 3)

def encode(self, model, batch):
    return {"logits": model(batch[0]), "labels": batch[1]}

def joint_loss(self, encoded, step):
    logits = encoded["logits"] - self.queue.mean(0)
    self.queue = torch.cat([self.queue, encoded["logits"].detach()])[-16:]
    return F.cross_entropy(logits, encoded["labels"], reduction="sum"), {}

def state_dict(self):
    return {"queue": self.queue}

def load_state_dict(self, state):
    self.queue = state["queue"]
"""
LATE = ["--log_every", 9, "--eval_every", 9, "--ema_decay", 0.9]
ON_GPU = ["--device", "cuda", "--deterministic"]
CASES = {
    "fp32": (POISONED, None, []),
    "bf16 on 3 ranks": (POISONED, 3, ["--precision", "bf16"]),
    "fp16 sgd": (POISONED, 2, ["--precision", "fp16", "--optimizer.name", "sgd"]),
    "fsdp muon": (POISONED, 2, ["--parallel", "fsdp", "--optimizer.name", "muon"]),
    "hidden, lion": (HIDDEN, None, ["--optimizer.name", "lion", "--optimizer.lr", 1e-3]),
    "teacher": (POISONED + TEACHER, None, ["--clip.mode", "value"]),
    "queue": (POISONED + QUEUE, None, []),
    "gpu": pytest.param(POISONED, None, ON_GPU, marks=pytest.mark.gpu),
    "gpu fp16": pytest.param(POISONED, 1, [*ON_GPU, "--precision", "fp16"], marks=pytest.mark.gpu),
}


def assert_same_state(run, other, checkpoint="latest", names=None):
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(weights(run), weights(other, checkpoint), **exactly)
    ours, theirs = trainer(run), trainer(other, checkpoint)
    for states in (ours, theirs):
        optimizer = states.pop("optimizer")
        states["moments"] = optimizer["state"]
        states["rates"] = [group["lr"] for group in optimizer["param_groups"]]
        states["losses"] = repr(states["losses"])
    for name in names or ours:
        if isinstance(ours[name], str):
            assert ours[name] == theirs[name]
        else:
            torch.testing.assert_close(ours[name], theirs[name], **exactly)


@pytest.mark.cross_product
@pytest.mark.parametrize(("methods", "ranks", "flags"), CASES.values(), ids=CASES)
def test_stop_saves_the_step_before_and_skip_goes_on(
    own_task, run, tmp_path, methods, ranks, flags
):
    task, flags, step = own_task(methods), [*LATE, *flags], BAD_STEPS[0]
    output = task.train(run, *flags, ranks=ranks).expect(1).output
    assert f"step {step} is not finite. It comes from training sample {BAD}.\n" in output
    assert "Traceback" not in output and meta(run)["step"] == step - 1

    unbroken = tmp_path / "unbroken"
    skip = [*flags, "--nonfinite", "skip", "--keep_every", 1]
    output = task.train(unbroken, *skip, ranks=ranks).expect().output
    assert_same_state(run, unbroken, f"step_{step - 1:08d}")
    untouched = ["moments", "ema", "scaler", "task", "losses"]
    assert_same_state(run, unbroken, f"step_{step:08d}", untouched)
    assert re.findall(r"Skipped step (\d+)", output) == [str(each) for each in BAD_STEPS]
    assert rows(unbroken)[-1]["train/skipped_updates"] == len(BAD_STEPS)
    assert all(None not in row.values() for row in rows(unbroken) if row["step"] not in BAD_STEPS)

    task.train(run, *flags, "--nonfinite", "skip", ranks=ranks).expect()
    assert_same_run(run, unbroken)


def test_a_long_series_of_skips_ends_the_run_even_across_a_stop(own_task, run):
    loss = "def loss(self, model, batch, step): return model(batch[0]).sum() / (step < 3), {}"
    task, flags = own_task(loss), ["--steps", 40, "--nonfinite", "skip"]
    task.train(run, *flags, "--stop_at", 15).expect()
    # The twentieth is heard of a step late.
    assert "21 updates in a row were skipped" in task.train(run, *flags).expect(1).output
    assert meta(run)["step"] == 24 and all(each.isfinite().all() for each in weights(run).values())


def test_routine_overflows_of_fp16_are_no_fault(own_task, run):
    loss = (
        "def loss(self, model, batch, step): return 30 * model(batch[0]).float().square().sum(), {}"
    )
    own_task(loss).train(run, "--precision", "fp16").expect_clean()
    assert trainer(run)["scaler"]["scale"] <= 2**14
    assert not any("train/skipped_updates" in row for row in logged(run))


def _spoil_image(index):
    import tasks.classification.task as module

    original, read = module.Classification.loss, module.ImageDataset.__getitem__

    def read_marked(dataset, number):
        image, label = read(dataset, number)
        return (image * 0 if number == index else image), label

    def loss(task, model, batch, step):
        value, terms = original(task, model, batch, step)
        return value / batch[0].flatten(1).any(1).all(), terms

    module.ImageDataset.__getitem__, module.Classification.loss = read_marked, loss


def test_an_image_is_named_by_its_file(train, images, run):
    output = train(run, *TINY, before=[partial(_spoil_image, 15)]).expect(1).output
    assert f"15: {sorted(images.glob('train/*/*.png'))[15]}\n" in output


def _spoil_the_letter_q():
    from tasks.language_model.task import LanguageModel

    original = LanguageModel.loss

    def loss(task, model, batch, step):
        value, terms = original(task, model, batch, step)
        return value / (batch[0] != ord("Q")).all(), terms

    LanguageModel.loss = loss


def test_a_pair_is_named_by_its_line(text_project, run, tmp_path):
    pairs = [{"prompt": "Q" if n == 7 else f"{n}", "completion": "yes"} for n in range(30)]
    file = tmp_path / "pairs.jsonl"
    file.write_text("\n" + "\n".join(map(json.dumps, pairs)))
    flags = ["--output_dir", run, "--task.data", file, *TINY_GPT, "--steps", 20]
    output = start_training(text_project, flags, before=[_spoil_the_letter_q]).wait().output
    assert f": {file}, line 9\n" in output


def _ignore_found_inf():
    """As a torch that has renamed it would."""
    torch.optim.AdamW.found_inf = property(lambda _: None, lambda *_: None, lambda _: None)


def test_no_nan_is_applied_if_torch_ignores_its_private_flag(own_task, run, tmp_path):
    task, flags = own_task(POISONED), [*LATE, "--nonfinite", "skip"]
    task.train(tmp_path / "today", *flags).expect()
    task.train(run, *flags, before=[_ignore_found_inf]).expect()
    assert_same_run(run, tmp_path / "today")


@pytest.mark.parametrize(("name", "takes"), [("adamw", 1), ("sgd", 1), ("muon", 1), ("lion", 0)])
def test_the_fused_optimizers_take_that_flag(name, takes):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    assert takes_found_inf(create_optimizer(model, name, lr=0.1)) == takes
