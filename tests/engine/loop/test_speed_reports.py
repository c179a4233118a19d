"""A run says how fast it is, and where its time goes."""

import json
from functools import partial

import pytest
import torch

from support.faults import set_constant
from support.projects import TINY, rows, script, weights
from support.texts import TINY_GPT


def _hint_at_any_wait():
    import engine.folder.reporting

    engine.folder.reporting.LARGE_WAIT = engine.folder.reporting.SECONDS_BEFORE_HINT = 0


def test_a_run_tells_where_its_time_goes(train, run):
    flags = [*TINY, "--steps", 7, "--log_every", 2, "--profile"]
    output = train(run, *flags, before=[_hint_at_any_wait]).expect_clean().output
    assert output.count("waiting for data") == 1 and "convolution" in output
    assert "ERROR" not in output
    events = json.loads((run / "profile/rank_0.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("ProfilerStep#") for event in events) == 5
    assert 0 < rows(run)[-1]["train/data_wait"] < 1 and 0.1 < rows(run)[-1]["train/memory_gb"] < 9
    assert "--num_workers 2" in output and "--task.cache_side 16" in output
    assert "train/mfu" not in rows(run)[-1]


def test_the_share_of_the_peak_is_counted_as_nanogpt_does(train_text, run):
    train_text(run, *TINY_GPT, "--steps", 3, "--peak_tflops", 0.001, ranks=2).expect()
    row, parameters = rows(run)[-1], sum(value.numel() for value in weights(run).values())
    flops_a_token = 6 * parameters + 12 * 2 * 16 * 16  # layers, width and context
    assert row["train/mfu"] == pytest.approx(row["train/tokens_per_s"] * flops_a_token / 2e9)
    train_text(run, "--steps", 4, "--freeze", "blocks.0").expect()
    assert "train/mfu" not in rows(run)[-1]


def test_the_share_of_the_peak_follows_from_the_macs_also_after_a_resume(own_task, run):
    task = own_task("def example_input(self): return torch.zeros(1, 8)")
    task.train(run, "--peak_tflops", 0.001, "--stop_at", 2).expect()
    task.train(run).expect()
    row, macs = rows(run)[-1], sum(w.numel() for w in weights(run).values() if w.ndim == 2)
    assert row["train/mfu"] == pytest.approx(row["train/samples_per_s"] * 6 * macs / 1e9)


def _with_a_bigram_model():
    from tasks.language_model.task import LanguageModel

    def build_model(task):
        return torch.nn.Embedding(task.tokenizer.size, task.tokenizer.size)

    LanguageModel.build_model = build_model


def test_arithmetic_that_cannot_be_counted_stops_no_run(train_text, own_task, run, tmp_path):
    flags = [*TINY_GPT, "--steps", 2, "--peak_tflops", 1]
    train_text(run, *flags, before=[_with_a_bigram_model]).expect_clean()
    assert "train/mfu" not in rows(run)[-1]
    task = own_task("def flops_per_sample(self, model): return model.config")
    assert "No mfu" in task.train(tmp_path / "own", "--peak_tflops", 1).expect().output


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_gpus_peak_is_found_by_its_name(monkeypatch, name, peak):
    from engine.loop.speed import find_peak_tflops

    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: name)
    assert find_peak_tflops(torch.device("cuda"), "bf16") == peak
    assert find_peak_tflops(torch.device("cuda"), "fp32") is None


def _as_a_gpu_with_room_for(samples):
    from tasks.custom.task import Regression

    def loss(task, model, batch, step, loss=Regression.loss):
        if len(batch[0]) > samples:
            raise torch.OutOfMemoryError
        return loss(task, model, batch, step)

    Regression.loss = loss
    set_constant("engine.checks.trial_run.tries_on_cpu", lambda cfg: False)


@pytest.mark.parametrize(("room", "largest"), [(200, 128), (20, 16)])
def test_the_check_suggests_the_largest_micro_batch(custom_project, run, room, largest):
    flags = ["--check", "--device", "cpu", "--output_dir", run]
    before = [partial(_as_a_gpu_with_room_for, room)]
    output = script(custom_project, "train.py", *flags, before=before).expect().output
    assert f"--micro_batch_size {largest}." in output and not run.exists()
    assert ("of 32 is too much" in output) == (largest < 32)
