"""What passes from one run to the next stays true: settings, weights and results."""

import itertools
import json
import shlex
import zipfile

import pytest
import torch
import yaml
from torch import nn

from engine.options.init_from import load_weights
from support.processes import start_training
from support.projects import meta, read_tables, rows, script, weights, write_images
from support.texts import TINY_GPT
from utils.errors import UsageError


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_changed_cause_derives_its_values_again(project, tmp_path):
    def train(name, *flags):
        result = start_training(project, [*flags, "--output_dir", tmp_path / name]).wait().expect()
        return saved(tmp_path / name), result.output

    grey = write_images(tmp_path / "grey", {"a": 9, "b": 9}, size=(8, 8), mode="L")
    colour = write_images(tmp_path / "colour", {"a": 9, "b": 9})
    first, banner = train("first", "--task.data", grey, "--steps", 1, "--device", "cpu")
    assert (first["clip"]["threshold"], first["optimizer"]["weight_decay"]) == (1, 0.05)
    assert "norm 1.0" in banner and "weight_decay 0.05" in banner

    again = ["--config", tmp_path / "first/config.yaml"]
    assert train("same", *again)[0] == first
    torch.testing.assert_close(weights(tmp_path / "same"), weights(tmp_path / "first"))
    changed = [*again, "--task.data", colour, "--optimizer.name", "sgd", "--steps", 2]
    train("other", *changed, "--stop_at", 1)
    assert "Changed setting" not in train("other", *changed)[1]  # as a requeue repeats it
    other, _ = train("other", *changed)
    assert (other["task"]["channels"], other["task"]["image_size"]) == (3, 16)
    assert (other["optimizer"]["lr"], other["optimizer"]["weight_decay"]) == (0.05, 5e-4)

    first["optimizer"] |= {"name": "sgd", "weight_decay": 0.3}  # by hand, in a copy
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(first))
    edited, _ = train("edited", "--config", tmp_path / "edited.yaml", "--task.image_size", 8)
    assert (edited["optimizer"]["lr"], edited["optimizer"]["weight_decay"]) == (0.05, 0.3)
    assert "task.image_size" not in edited["derived"]
    resumed, _ = train("first", "--steps", 2, "--clip.mode", "agc")
    assert resumed["clip"]["threshold"] == 0.02


def test_a_finished_run_refuses_another_recipe_and_keeps_its_result(own_task, tmp_path):
    task, run = own_task(), tmp_path / "my run"
    flags = ["--keep_checkpoints", 1, "--optimizer.lr", "null"]
    stopped = task.train(run, *flags, "--stop_at", 3).expect().output
    assert shlex.split(stopped.rpartition("To go on:")[2]) == ["--output_dir", str(run)]
    task.train(run, *flags).expect()
    task.train(run, *flags, "--num_threads", 1, "--best_metric", "loss").expect()
    for more in ([], ["--steps", 8]):
        task.train(run, "--optimizer.lr", 0.5, *more).expect_mistake("--optimizer.lr 0.001")
    task.train(run, "--init_from", run).expect_mistake("has finished with init_from")
    task.train(run, "--steps", 24).expect()
    assert (run / "checkpoints/step_00000012").exists() and meta(run)["step"] == 24


def test_a_branch_is_listed_with_its_own_result(own_task, tmp_path):
    task = own_task()
    task.train(tmp_path / "parent", "--optimizer.lr", 0.05).expect()
    flags = ["--branch_from", tmp_path / "parent", "--steps", 16, "--optimizer.lr", 30]
    task.train(tmp_path / "branch", *flags).expect()
    each, _ = read_tables(task.project, tmp_path)
    own = rows(tmp_path / "branch")[-1]["val/loss"]
    assert float(each["branch"]["best"]) == own > float(each["parent"]["best"])
    scored = script(task.project, "evaluate.py", tmp_path / "branch").expect().output
    assert json.loads(scored.splitlines()[-1])["loss"] == pytest.approx(own)


def edit(task, old, new):
    text = task.file.read_text()
    assert old in text
    task.file.write_text(text.replace(old, new))


def test_an_edited_loss_or_metric_is_recorded_and_sets_runs_apart(own_task, tmp_path):
    method = """
    def loss(self, model, batch, step):  # first
        return smoothed(model(batch[0]), batch[1]), {}
    """
    above = """
    SMOOTHING = 0.0
    def smoothed(logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=SMOOTHING)
    """
    task = own_task(method, above)
    (task.file.parent / ".secret.py").write_text("token = 1")
    (task.file.parent / "table.csv").write_text("a,b")
    task.train(tmp_path / "a", "--seed", 0).expect()
    task.train(tmp_path / "d", "--seed", 3, "--stop_at", 5).expect()
    edit(task, "step):  # first", "step: int) -> tuple:  # second")
    task.train(tmp_path / "b", "--seed", 1).expect()
    edit(task, "SMOOTHING = 0.0", "SMOOTHING = 0.25")
    task.train(tmp_path / "c", "--seed", 2).expect()
    assert "loss has been edited" in task.train(tmp_path / "d", "--seed", 3).expect().output
    edit(task, '{"loss": F.cross', '{"loss": 2 * F.cross')
    task.train(tmp_path / "e", "--seed", 4).expect()
    counts = [row["count"] for row in read_tables(task.project, tmp_path)[1]]
    assert sorted(counts) == ["1", "1", "1", "2"]

    starts = map(json.loads, (tmp_path / "d/starts.jsonl").read_text().splitlines())
    for start, value in zip(starts, ["0.0", "0.25"], strict=True):
        with zipfile.ZipFile(tmp_path / "d" / start["code"]) as code:
            assert f"SMOOTHING = {value}\n" in code.read(f"tasks/{task.name}/task.py").decode()
            assert {"train.py", "pyproject.toml"} <= set(code.namelist())
            assert not [name for name in code.namelist() if "secret" in name or "csv" in name]


def test_one_changed_digit_in_meta_json_is_damage(own_task, run):
    task = own_task()
    task.train(run).expect()
    file = run / "checkpoints/step_00000012/meta.json"
    file.write_text(file.read_text().replace('"position": 144', '"position": 143'))
    script(task.project, "evaluate.py", file.parent).expect_mistake("wrong checksum")
    assert "Resuming from" in task.train(run).expect().output
    assert meta(run)["progress"]["position"] == 144


def test_other_samples_of_the_same_number_are_other_data(own_task, tmp_path):
    task = own_task("""
    def build_dataset(self, split):
        inputs, labels = points(split)
        return TensorDataset(inputs * 1.0 if split == "train" else inputs, labels)
    """)
    task.train(tmp_path / "a", "--stop_at", 4).expect()
    edit(task, "* 1.0", "* 1.0001")
    task.train(tmp_path / "a").expect()
    edit(task, "* 1.0001", "* (torch.arange(100)[:, None] < 80)")
    task.train(tmp_path / "a", "--steps", 13).expect_mistake("train data has changed")
    task.train(tmp_path / "b", "--seed", 1).expect()
    assert [row["count"] for row in read_tables(task.project, tmp_path)[1]] == ["1", "1"]
    task.train(tmp_path / "a", "--steps", 13, "--accept_changes").expect()
    task.train(tmp_path / "a", "--steps", 14).expect()


@pytest.mark.parametrize("noise", ["torch.randn(8)", "torch.tensor(random.Random().random())"])
def test_random_augmentation_refuses_no_requeue(own_task, run, noise):
    above = f"""
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs + {noise}, label
    """
    method = """
    def build_dataset(self, split):
        return (Noisy if split == "train" else TensorDataset)(*points(split))
    """
    own_task(method, above).stop_and_resume(run)


def test_loaded_weights_bring_their_models_arguments(train_text, run, tmp_path):
    shape = ["--task.model_args", "{layers: 2, width: 16, heads: 4}", "--ema_decay", 0.5]
    train_text(run, *TINY_GPT, *shape, "--steps", 10).expect()
    start = [*TINY_GPT[2:], "--init_from", run, "--eval_at_start", "--steps", 1]
    train_text(tmp_path / "a", *start).expect_clean()
    assert rows(tmp_path / "a")[0]["val/loss"] == pytest.approx(rows(run)[-1]["val/loss"])
    cut = [*start, "--task.model_args", "{layers: 1}"]
    train_text(tmp_path / "b", *cut).expect_mistake("Not in the model: blocks.1", "--init_partly")
    train_text(tmp_path / "b", *cut, "--init_partly").expect()


def test_loaded_weights_are_held_against_their_stored_results(own_task, run, tmp_path):
    task = own_task("""
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 4), getattr(nn, self.settings.kind)(), nn.Linear(4, 3))
    """)
    task.file.with_name("settings.py").write_text(
        "from dataclasses import dataclass\nfrom tasks.settings import TaskSettings\n"
        "@dataclass\nclass Settings(TaskSettings):\n    kind: str = 'ReLU'\n"
    )
    task.train(run, "--task.kind", "Tanh").expect()
    task.train(tmp_path / "a", "--init_from", run).expect_mistake("--task.kind Tanh")
    for kind in ("Tanh", "Sigmoid"):
        task.train(tmp_path / kind, "--init_from", run, "--task.kind", kind).expect_clean()


def network(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))


def test_only_a_new_head_may_be_left_out_unasked(tmp_path):
    torch.save(network(4, 4, 4, 4).state_dict(), file := tmp_path / "a.pt")
    assert load_weights(network(4, 4, 4, 4), file) and not load_weights(network(4, 4, 4, 9), file)
    tied = network(4, 4, 4, 4)
    tied[2].weight = tied[0].weight
    others = {"Of another": network(4, 4, 5, 4), "Not in": network(4, 4, 4), "Tied": tied}
    for words, model in (others | {"Missing": network(4, 4, 4, 4, 4)}).items():
        with pytest.raises(UsageError, match=f"(?s){words}.*--init_partly"):
            load_weights(model, file)
        assert not load_weights(model, file, partly=True)
