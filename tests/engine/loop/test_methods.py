"""What a researcher's method uses: Mean, set_step, after_init, lists of Rows, previews, exports."""

import json
import math

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.projects import (
    assert_same_run,
    logged,
    parameter_distance,
    rows,
    saved_steps,
    script,
    weights,
)

# Tokens are the positive inputs of a sample's first two. Some micro-batches have none.
TOKENS = """
def count(self, batch): return (batch[0][:, :2] > 1).sum()

def loss(self, model, batch, step):
    labels = torch.where(batch[0][:, :2] > 1, batch[1][:, None], -100)
    logits = model(batch[0])[:, :, None].expand(-1, -1, 2)
    return {}, dict(plain={})

def evaluate(self, model, batch):
    return dict(loss=self.loss(model, batch, 0)[0])
"""
SMOOTHED = "F.cross_entropy(logits, labels, label_smoothing=0.1{})"


def test_a_mean_trains_and_logs_as_its_sum_does(own_task, tmp_path):
    for name, form in {"sum": "{}", "mean": "Mean({})"}.items():
        reduction = ", reduction='sum'" if name == "sum" else ""
        values = SMOOTHED.format(reduction), f"F.cross_entropy(logits, labels{reduction})"
        task = own_task(TOKENS.format(*map(form.format, values)))
        flags = ["--optimizer.name", "sgd", "--batch_size", 24]
        task.train(tmp_path / name, *flags, ranks=2 if name == "mean" else None).expect_clean()
    assert parameter_distance(tmp_path / "mean", tmp_path / "sum") < 1e-6
    assert logged(tmp_path / "mean") == [
        pytest.approx(r, rel=1e-5) for r in logged(tmp_path / "sum")
    ]


def test_a_micro_batch_that_counts_nothing_still_adds_its_loss(own_task, tmp_path):
    task = own_task("def count(self, batch): return (batch[1] == 0).sum()")
    task.train(tmp_path / "whole", "--optimizer.name", "sgd", "--micro_batch_size", 12).expect()
    task.train(tmp_path / "ones", "--optimizer.name", "sgd", "--micro_batch_size", 1).expect()
    assert parameter_distance(tmp_path / "ones", tmp_path / "whole") < 1e-6
    assert logged(tmp_path / "ones") == [
        pytest.approx(r, rel=1e-5) for r in logged(tmp_path / "whole")
    ]


LEVELS = """
class Levels(Dataset):
    level = 0
    def __len__(self): return 50
    def __getitem__(self, index):
        x, y = points("train")
        return x[index], y[index], self.level

class Following(Levels):
    def set_step(self, step): self.level = step

class Streamed(IterableDataset):
    def set_step(self, step): self.level = step
    def __iter__(self):
        for x, y in zip(*points("train")):
            yield x, y, self.level
"""
CURRICULUM = """
def build_dataset(self, split):
    if split != "train":
        return Levels()
    self._train = {}
    return self._train

def loss(self, model, batch, step):
    return super().loss(model, batch, step)[0], dict(lead=(batch[2] - step).abs().sum())
"""


@pytest.mark.cross_product
@pytest.mark.parametrize(
    "data", ["torch.utils.data.Subset(Following() + Following(), range(90))", "Streamed()"]
)
def test_a_batch_is_loaded_for_the_step_that_its_loss_gets(own_task, tmp_path, run, data):
    task = own_task(CURRICULUM.format(data), LEVELS)
    task.train(run, "--check").expect_clean()
    task.train(tmp_path / "unbroken", "--num_workers", 2, ranks=2).expect_clean()
    task.stop_and_resume(run, ranks=2).expect_clean()
    assert_same_run(run, tmp_path / "unbroken")
    assert {row["train/lead"] for row in rows(run)} == {0}


CHANGES = {
    "the data set": ("if step == 6: self._train.level = 1", "", "Levels.level was changed"),
    "its class": ("Levels.level = step // 6", "", "what the train set and collate() make"),
    "collate": (
        "self._scale = 1 + step // 6",
        "def collate(self, samples):\n    x, y, z = torch.utils.data.default_collate(samples)\n"
        "    return x * getattr(self, '_scale', 1), y, z",
        "collate()",
    ),
    "the order": (
        "self._top = 50 - step // 6",
        "def epoch_indices(self, dataset, generator):\n"
        "    return torch.randint(getattr(self, '_top', 50), [50], generator=generator)",
        "the order of an epoch",
    ),
}


@pytest.mark.cross_product
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("what", CHANGES)
def test_a_change_that_workers_would_miss_stops_the_run(own_task, run, what, workers):
    change, more, words = CHANGES[what]
    methods = (
        f"{CURRICULUM.format('Levels()')}\ndef after_update(self, model, step):\n    {change}\n"
    )
    result = own_task(methods + more, LEVELS).train(run, "--num_workers", workers)
    result.expect_mistake(words, "set_step(step)")
    assert saved_steps(run) == [4]


REFERENCE = """
def setup(self, device):
    self.filled = self.build_model().requires_grad_(False)

def after_init(self, model):
    self.reference = copy.deepcopy(model).eval().requires_grad_(False)
    self.filled.load_state_dict(model.state_dict())
    self.anchors = {name: p.detach().clone() for name, p in model.named_parameters()}
    self.sizes = [model[0].weight.norm().item()]

def loss(self, model, batch, step):
    x, y = batch
    gap = (model(x) - self.reference(x)).square().sum()
    return super().loss(model, batch, step)[0] + gap, dict(gap=gap)

def evaluate(self, model, batch):
    x, y = batch
    return dict(
        super().evaluate(model, batch),
        reference=F.cross_entropy(self.reference(x), y, reduction="sum"),
        filled=F.cross_entropy(self.filled(x), y, reduction="sum"),
        anchor=Mean(self.anchors["0.weight"].norm()),
        size=Mean(self.sizes[0]),
    )
"""


@pytest.mark.cross_product
@pytest.mark.parametrize("format", [None, "whole", "sharded"])
def test_what_after_init_makes_stays_as_it_was_made(own_task, tmp_path, run, format):
    first, task = tmp_path / "first", own_task(REFERENCE)
    own_task().train(first, "--seed", 1).expect()
    size = weights(first, "best")["0.weight"].norm().item()
    loss = min(row["val/loss"] for row in rows(first) if "val/loss" in row)
    expected = pytest.approx({"reference": loss, "filled": loss, "anchor": size, "size": size})
    flags = ["--parallel", "fsdp", "--checkpoint_format", format] if format else []
    start, ranks = [*flags, "--init_from", first, "--ema_decay", 0.9], 2 if format else None
    task.train(run, *start, "--check").expect_clean()
    task.train(tmp_path / "unbroken", *start, ranks=ranks).expect_clean()
    task.train(run, *start, "--stop_at", 5, ranks=ranks).expect_clean()
    first.rename(tmp_path / "gone")
    task.train(run, ranks=ranks).expect_clean()
    assert_same_run(run, tmp_path / "unbroken")
    assert rows(run)[0]["train/gap"] == 0 < rows(run)[-1]["train/gap"]
    assert {key: rows(run)[-1][f"val/{key}"] for key in expected.expected} == expected
    for more, count in [([], None), (["--parallel", "fsdp"], 2)][: 2 if format else 1]:
        output = script(task.project, "evaluate.py", run, *more, ranks=count).expect_clean().output
        result = json.loads(output.splitlines()[-1])
        assert {key: result[key] for key in expected.expected} == expected


def test_a_run_cannot_gain_an_after_init_on_its_way(own_task, run):
    task = own_task("def _later(self, model): self.twin = copy.deepcopy(model)")
    task.train(run, "--stop_at", 2).expect()
    task.file.write_text(task.file.read_text().replace("_later", "after_init"))
    task.train(run).expect_mistake("saved without what after_init() makes")


def test_lists_of_rows_come_in_the_data_sets_order(own_task, run):
    ragged = """
def evaluate(self, model, batch):
    x, y = batch
    boxes = [dict(corners=row[: label + 1]) for row, label in zip(x, y)]
    return dict(texts=Rows(["abc"[label] for label in y]), boxes=Rows(boxes))

def summarize(self, totals):
    x, y = points("val")
    assert totals["texts"] == ["abc"[label] for label in y]
    found = torch.cat([box["corners"] for box in totals["boxes"]])
    assert found.equal(torch.cat([row[: label + 1] for row, label in zip(x, y)]))
    return dict(loss=len(found))
"""
    own_task(ragged).train(run, ranks=3).expect_clean()
    assert rows(run)[-1]["val/loss"] > 37


def test_a_preview_is_shown_or_refused(own_task, tmp_path, run):
    preview = "def preview(self, model): return dict({})"
    values = (
        "number=torch.tensor(3), plain=math.inf, pictures=torch.randn(4, 3, 5, 5), "
        "spread=np.arange(9), texts=['one', 'two']"
    )
    output = own_task(preview.format(values), "import math").train(run).expect_clean().output
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert rows(run)[-1]["preview/number"] == 3 and "one\n    two" in output
    assert events.Scalars("preview/plain")[0].value == math.inf
    assert events.Images("pictures")[0].width == 20
    assert events.Histograms("spread")[0].histogram_value.sum == 36
    result = own_task(preview.format("odd=object()")).train(tmp_path / "odd", "--check")
    result.expect_mistake("'odd' is a object")


def test_safetensors_need_no_example_input(own_task, tmp_path, run):
    task, file = own_task(), tmp_path / "model.safetensors"
    task.train(run, "--steps", 2).expect()
    export = ["export.py", run, "--output", file, "--format"]
    script(task.project, *export, "pt2").expect_mistake("example_input", "safetensors")
    script(task.project, *export, "safetensors").expect_clean()
    torch.testing.assert_close(safetensors.torch.load_file(file), weights(run), rtol=0, atol=0)
