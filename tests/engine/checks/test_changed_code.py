"""A model or data that is no longer what a checkpoint knew is noticed."""

import json
import shutil
from functools import partial

import pytest

from support.projects import TINY, files, meta, saved_steps, script, write_images

EDITS = {
    "activation": ("nn.Tanh()", "nn.GELU()"),
    "targets": ("inputs[:, :3].argmax(1)", "inputs[:, :3].argmax(1).roll(1)"),
}


def edited_task(own_task, run, edit, methods=""):
    """Stopped at step 8, and then edited. Each has a folder of its own."""
    task = own_task(f"{methods}\nedit = {edit!r}, {str(run)!r}")
    task.train(run, "--stop_at", 8, "--ema_decay", 0.9).expect_clean()
    script(task.project, "evaluate.py", run).expect_clean()
    task.file.write_text(task.file.read_text().replace(*EDITS[edit]))
    shutil.rmtree(task.file.with_name("__pycache__"), ignore_errors=True)
    return task


def test_a_changed_model_is_refused_until_it_is_accepted(own_task, run):
    example = "def example_input(self): return torch.zeros(1, 8)"
    task = edited_task(own_task, run, "activation", example)
    before = files(run)
    words = "the model gives other outputs", "--accept_changes"
    script(task.project, "evaluate.py", run).expect_mistake(*words)
    script(task.project, "predict.py", run, "input").expect_mistake(*words)
    task.train(run, ranks=2).expect_mistake(*words)
    task.train(run, "--check").expect_mistake(*words)
    assert files(run) == before

    output = script(task.project, "evaluate.py", run, "--accept_changes").expect().output
    assert "not those of the model that was trained" in output
    output = task.train(run, "--accept_changes", "--keep_checkpoints", 1).expect().output
    assert "The best is chosen afresh" in output and "at step 12" in output
    assert saved_steps(run) == [8, 12]
    script(task.project, "evaluate.py", run).expect_clean()
    of_old_code = files(run / "checkpoints/step_00000008")
    assert of_old_code.items() <= before.items()


@pytest.mark.parametrize("edit", EDITS)
def test_without_an_example_input_the_samples_show_it(own_task, run, edit):
    task = edited_task(own_task, run, edit)
    words = "a few validation samples give another result"
    scored = script(task.project, "evaluate.py", run, "--split", "val")
    if edit == "targets":
        scored.expect_mistake("no longer what the run had")
        task.train(run).expect_mistake("it has other samples")
        task.train(run, "--check").expect_mistake("it has other samples")
    else:
        assert words in scored.expect().output
        task.train(run).expect_mistake(words)


@pytest.mark.slow
def test_renamed_classes_and_changed_validation_data(project, train, run, tmp_path):
    write_images(tmp_path / "images", {"ant": 10, "bee": 10})
    paths = sorted(tmp_path.glob("images/*/*.png"))
    table = tmp_path / "table.csv"
    text = "path,label\n" + "".join(f"{p.relative_to(tmp_path)},{p.parent.name}\n" for p in paths)
    table.write_text(text)
    flags = [*TINY, "--task.data", table, "--steps", 4]
    train(run, *flags, "--stop_at", 2).expect()

    table.write_text(text.replace(",ant", ",aphid"))
    train(run, *flags).expect_mistake("the class 'ant' of this run is 'aphid'")
    train(run, *flags, "--check").expect_mistake("the class 'ant' of this run is 'aphid'")
    assert meta(run)["step"] == 2

    table.write_text(text)
    for file in paths:
        file.write_bytes(file.read_bytes() + b"!")
    evaluate = partial(script, project, "evaluate.py", run, "--split", "val")
    evaluate().expect_mistake("no longer what the run had", "--accept_changes")
    assert json.loads(evaluate("--accept_changes").expect().output.splitlines()[-1])


COUNTS_PASSES = """
def example_input(self):
    return torch.zeros(1, 8)

def after_update(self, model, step):
    if step == 1:
        model.register_forward_pre_hook(lambda *_: None if model.training else print("a pass"))
    print(f"after step {step}")
"""
CALLS_TWICE = """
def evaluate(self, model, batch):
    return {"loss": (model(batch[0]) + model(-batch[0])).square().sum()}
"""


@pytest.mark.cross_product
@pytest.mark.parametrize(("methods", "passes"), [("", 1), (CALLS_TWICE, 3)], ids=["once", "twice"])
def test_under_fsdp_a_save_gathers_the_model_once_and_sees_as_much(own_task, run, methods, passes):
    task = own_task(COUNTS_PASSES + methods)
    flags = ["--parallel", "fsdp", "--checkpoint_format", "sharded", "--save_every", 1]
    output = task.train(run, *flags, "--stop_at", 3, ranks=2).expect().output
    assert output.count("a pass") == 2 * (4 * passes + (passes == 1))
    task.train(run, "--stop_at", 4).expect_clean()
    shutil.rmtree(run / "checkpoints/step_00000004")

    code = task.file.read_text()
    edits = {
        ("nn.Tanh()", "nn.GELU()"): "the model gives other outputs",
        ('{"loss": ', '{"loss": 2 * '): "a few validation samples give another result",
        ("return inputs,", "return inputs + (split == 'train'),"): "train data has changed",
    }
    for edit, words in edits.items():
        task.file.write_text(code.replace(*edit))
        shutil.rmtree(task.file.with_name("__pycache__"), ignore_errors=True)
        assert words in task.train(run, "--stop_at", 4).output
