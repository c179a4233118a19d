"""What a minimal project promises of a run."""

import os
import shutil
from multiprocessing import active_children
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest
import timm
import torch
import torch.nn.functional as F

from support.faults import crash, send, zero_some_bytes
from support.minimal import SMALL, in_update
from support.processes import wait_for
from support.projects import files, meta, rows, saved_steps, tensorboard_steps, trainer, weights

SGD = ["--optimizer.name", "sgd", "--optimizer.lr", 0.01]  # Adam would magnify rounding


@pytest.fixture(scope="module")
def unbroken(minimal, tmp_path_factory):
    """On two processes."""
    run = tmp_path_factory.mktemp("unbroken")
    minimal.train(run, *SGD, ranks=2).expect_clean()
    return run


def assert_same(run, other):
    def outcome(run):
        return weights(run), weights(run, "best"), trainer(run)["optimizer"]["state"], rows(run)

    torch.testing.assert_close(outcome(run), outcome(other), rtol=0, atol=0)


@pytest.mark.slow
def test_the_default_run_learns(minimal, run):
    output = minimal.resume(run, "--device", "cpu").expect_clean().output
    assert rows(run)[-1]["val/top1"] > 0.9 and "#MACs" in output
    assert tensorboard_steps(run, "val/top1") == [16, 32, 48, 64, 80]


def test_stops_signals_kills_and_damage_change_nothing(minimal, unbroken, run):
    minimal.train(run, *SGD, "--stop_at", 1, ranks=2).expect()
    stop = in_update(1, send(SIGTERM, rank=1))
    minimal.resume(run, "--num_workers", 1, ranks=2, before=[stop]).expect(143)
    assert saved_steps(run) == [1, 2]
    minimal.resume(run, ranks=2, before=[in_update(3, send(SIGKILL))]).expect(-SIGKILL)
    assert saved_steps(run) == [1, 2, 3] and rows(run)[-1]["step"] == 4
    minimal.resume(run, ranks=2, before=[in_update(4, send(SIGINT))]).expect(130)
    zero_some_bytes(run / "checkpoints/step_00000007/model.pt")
    output = minimal.resume(run, ranks=2).expect().output
    assert "step_00000007 is damaged" in output and "is at step 6 of 9" in output
    assert_same(run, unbroken)
    assert tensorboard_steps(run, "train/loss") == [row["step"] for row in rows(unbroken)]


@pytest.mark.parametrize("ranks", [None, 3])
def test_any_number_of_processes_makes_the_same_run(minimal, unbroken, run, ranks):
    minimal.train(run, *SGD, ranks=ranks).expect_clean()
    assert weights(run)["bn1.num_batches_tracked"] == 36
    torch.testing.assert_close(weights(run), weights(unbroken), rtol=1e-4, atol=1e-5)
    assert rows(run) == [pytest.approx(row, rel=1e-4) for row in rows(unbroken)]


def test_each_validation_sample_counts_once(minimal, unbroken):
    source = (minimal.project / "train.py").read_text()
    exec(source, names := {"__name__": __name__, "__file__": "train.py"})
    images, labels = names["collate"](list(names["Stripes"](range(2048, 2304), 32)))
    model = timm.create_model("test_resnet", num_classes=8).eval()
    model.load_state_dict(weights(unbroken))
    logits, row = model(images), rows(unbroken)[-1]
    assert row["val/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert row["val/top1"] * 256 == pytest.approx((logits.argmax(1) == labels).sum().item())


def test_a_resume_keeps_its_recipe_and_may_get_longer(minimal, unbroken, run):
    shutil.copytree(unbroken, run, symlinks=True)
    before = {path: content for path, content in files(run).items() if path.name != ".lock"}
    minimal.resume(run, "--optimizer.lr", 0.5).expect_mistake("optimizer.lr 0.01, not 0.5")
    assert files(run).items() >= before.items()
    minimal.resume(run, "--epochs", 0.12, "--log_every", 1, "--precision", "bf16").expect_clean()
    assert [row["step"] for row in rows(run)[-3:]] == [9, 10, 11]


def test_a_resume_refuses_other_data(edited, unbroken, run):
    shutil.copytree(unbroken, run, symlinks=True)
    edited(("range(2048),", "range(2000),")).resume(run).expect_mistake("2048 and 256, not 2000")


def test_a_folder_that_is_in_use_or_no_run_is_refused(minimal, run, tmp_path):
    live = minimal.start(run, *SMALL, before=[in_update(1, send(SIGSTOP))])
    wait_for((run / "config.yaml").exists, "the first run")
    minimal.resume(run).expect_mistake("in use by a live run")
    live.kill()
    (tmp_path / "config.yaml").write_text("seed: 3  # mine")
    minimal.train(tmp_path).expect_mistake("is no run")
    assert (tmp_path / "config.yaml").read_text() == "seed: 3  # mine"


def _kill_workers():
    for worker in active_children():
        os.kill(worker.pid, SIGKILL)


@pytest.mark.parametrize(("fault", "words"), [(crash(1), "planted"), (_kill_workers, "worker")])
def test_a_failure_leaves_nothing_hanging(minimal, run, fault, words):
    job = minimal.start(run, *SMALL, "--num_workers", 1, ranks=2, before=[in_update(2, fault)])
    assert words in job.wait().expect(1).output
    wait_for(lambda: not job.has_survivors(), "the workers to end")


def test_weights_that_are_not_finite_are_never_saved(edited, run):
    spoil = (
        "        if step == 5:\n            model.fc.bias.data[0] = math.nan\n        step += 1\n"
    )
    minimal = edited(("        step += 1\n", spoil))
    assert "fc.bias is not finite" in minimal.train(run).expect(1).output
    assert saved_steps(run) == [3, 5]
    assert "no finite loss" in minimal.resume(run, "--save_every", 99).expect(1).output


def test_a_larger_project_starts_from_its_best_weights(unbroken, own_task, run):
    task = own_task(
        """
        def build_model(self):
            return timm.create_model("test_resnet", num_classes=8)

        def build_dataset(self, split):
            return TensorDataset(torch.ones(12, 3, 32, 32), torch.arange(12) % 8)
        """,
        "import timm",
    )
    still = ["--steps", 1, "--optimizer.lr", 1e-30, "--batch_norm", "frozen"]
    task.train(run, "--init_from", unbroken, *still).expect_clean()
    torch.testing.assert_close(weights(run), weights(unbroken, "best"))
    assert (
        meta(unbroken, "best")["step"]
        == min(
            (row for row in rows(unbroken) if "val/loss" in row), key=lambda row: row["val/loss"]
        )["step"]
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--optimizer.lr", ".nan"], "optimizer.lr must be a number above 0"),
        (["--log_every", 0], "log_every must be a whole number from 1 up"),
        (["--epoch", 3], "--epoch"),
        (["--optimizer.name", "muon"], "adamw"),
        (["--config", "nowhere.yaml"], "nowhere.yaml"),
        (["--micro_batch_size", 7], "a multiple of micro_batch_size 7"),
    ],
)
def test_a_wrong_flag_is_named_and_leaves_no_folder(minimal, run, flags, words):
    minimal.train(run, *flags).expect_mistake(words)
    assert not run.exists()


def test_a_field_is_a_flag_that_wins_over_files(edited, run, tmp_path):
    minimal = edited(("    device: str =", "    note: Path | None = None\n    device: str ="))
    (tmp_path / "mine.yaml").write_text("note: theirs\nseed: 4\noptimizer:\n  lr: 1e-4\n")
    minimal.train(run, "--note", "007", "--config", tmp_path / "mine.yaml", "--steps", 1).expect()
    minimal.resume(run, "--steps", 2).expect()
    recipe = meta(run)["recipe"]
    assert (recipe["note"], recipe["seed"], recipe["optimizer.lr"]) == ("007", "4", "0.0001")
    minimal.edit(("lr: Positive\n", "lr: Positive = 0.3\n"))
    minimal.train(tmp_path / "other").expect_mistake("optimizer.lr has a value in train.py and in")
