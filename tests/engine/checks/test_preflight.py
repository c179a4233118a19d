"""train.py --check."""

import os
import shutil
from functools import partial

import pytest

from support.faults import before_call
from support.processes import start_training
from support.projects import TINY, files, generate
from support.texts import TINY_GPT, prose, write_lines


def test_a_sound_run_passes_and_leaves_nothing(train, run, tmp_path):
    flags = [*TINY, "--check", "--device", "cuda", "--batch_norm", "sync", "--compile"]
    output = " ".join(train(run, *flags).expect_clean().output.split())
    assert "class train val blue 13 3 green 13 4 red 13 4" in output
    assert "accumulation 3 x processes 1 = 12" in output and output.endswith("No problems found.")
    assert not list(tmp_path.iterdir())


def _nearly_full_disk():
    usage = shutil.disk_usage("/")._replace(free=50_000)
    shutil.disk_usage = lambda _: usage


def test_all_problems_are_listed_at_once(images, run, tmp_path):
    project = generate(tmp_path, nodes=2, gpus_per_node=4)
    data = shutil.copytree(images, tmp_path / "data")
    shutil.copy(data / "train/red/5.png", data / "val/red/twin.png")
    (data / "train/red/1.png").write_bytes(b"")
    (data / "val/red/2.png").write_bytes((data / "val/red/2.png").read_bytes()[:99])
    (data / "val/red/gone.png").symlink_to("nowhere.png")
    start = partial(start_training, project, before=[_nearly_full_disk])
    flags = [*TINY, "--check", "--output_dir", run, "--task.data", data]

    result = start([*flags, "--unreadable", "stop", "--task.model", "resnet81"]).wait()
    listed = result.expect_mistake("5 problem(s)").output.partition("error:")[2]
    for words in ["too few for 8 devices", "red/1.png", "red/2.png", "gone.png", "'resnet81'"]:
        assert words in listed
    assert f"{data}/val/red/twin.png in {data}/train/red/5.png" in result.output

    (data / "val/red/gone.png").unlink()
    (data / "val/red/twin.png").unlink()
    result = start([*flags, "--batch_size", 32]).wait()
    result.expect_mistake("1 problem(s)", "Lower --keep_checkpoints", "skip those 2 unreadable")
    assert not run.exists() and not list(tmp_path.glob(".check*"))


@pytest.mark.slow
def test_a_run_that_is_there_is_compared_and_left_alone(train, images, run, tmp_path):
    train(run, *TINY, "--stop_at", 1).expect()
    before = files(run)
    train(run, "--check").expect_clean()
    other = shutil.copytree(images, tmp_path / "other")
    (other / "train/red/0.png").unlink()
    train(run, "--check", "--task.data", other).expect_mistake("train data has changed")
    assert files(run) == before


def test_it_tries_the_users_own_data_and_model(tmp_path):
    project = generate(tmp_path, task="custom", launcher="torchrun")
    start_training(project, ["--check"]).wait().expect_clean()
    with (project / "tasks/custom/task.py").open("a") as file:
        file.write("""
    def build_model(self):
        model = nn.Linear(8, 1)
        model.forgotten = nn.Linear(1, 1)
        return model

read = TensorDataset.__getitem__
TensorDataset.__getitem__ = lambda self, index: read(self, index + 0 // (index - 4000))
""")
    result = start_training(project, ["--check"]).wait()
    result.expect_mistake(
        "2 problem(s)", "sample 4000 raises ZeroDivisionError", "forgotten.weight"
    )
    assert not (project / "runs").exists()


def test_every_broken_line_and_leak_of_a_corpus_is_listed(train_text, run, tmp_path):
    records = [{"text": prose(30, seed)} for seed in range(9)]
    data = write_lines(tmp_path / "a.jsonl", records)
    flags = [*TINY_GPT, "--check", "--task.data", data]
    train_text(run, *flags).expect_clean()
    held = write_lines(tmp_path / "b.jsonl", records[4:5])
    train_text(run, *flags, "--task.val_data", held).expect_mistake("1 of the 1 val records")
    write_lines(data, [*records, {"text": 1}, []])
    train_text(run, *flags).expect_mistake("2 problem(s)", "line 10", "line 11")


def _print_setting_of_cublas():
    print("cuBLAS has", os.environ.get("CUBLAS_WORKSPACE_CONFIG"))


def test_cublas_is_made_deterministic_before_the_first_product(own_task, run):
    look = before_call("torch.nn.functional.linear", 1, _print_setting_of_cublas)
    output = own_task().train(run, "--check", "--deterministic", before=[look]).expect().output
    assert "cuBLAS has :4096:8" in output
