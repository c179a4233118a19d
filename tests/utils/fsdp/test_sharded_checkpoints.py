"""Sharded checkpoints keep all that whole ones promise."""

import hashlib
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from engine.folder.resuming import find_checkpoint
from support import faults
from support.faults import set_constant
from support.processes import wait_for
from support.projects import (
    EVERYTHING,
    assert_same_run,
    is_sharded,
    meta,
    parameter_distance,
    rows,
    saved_steps,
    script,
    trainer,
    weights,
)
from utils.errors import UsageError
from utils.storage.open_checkpoint import OpenCheckpoint
from utils.storage.saved_states import StoredTensor, read_model

FSDP = ["--parallel", "fsdp"]
SHARDED = [*FSDP, "--checkpoint_format", "sharded"]
SHORT = [*EVERYTHING, "--steps", 6, "--eval_every", 2, "--save_every", 2, "--num_workers", 0]
EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(run, *SHORT, *SHARDED, ranks=2).expect_clean()
    return run


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    train(run, *SHORT, *FSDP, ranks=2).expect()
    return run


@pytest.fixture
def copy(unbroken, run):
    return shutil.copytree(unbroken, run, symlinks=True)


def test_it_holds_what_a_whole_one_does_and_each_rank_writes_half(unbroken, whole):
    assert (meta(unbroken)["format_version"], meta(whole)["format_version"]) == (2, 1)
    assert_same_run(unbroken, whole)
    folder = unbroken / "checkpoints/latest"
    shards = {"__0_0.distcp", "__1_0.distcp", ".metadata"}
    assert set(os.listdir(folder)) == {"meta.json", "trainer.pt", *shards}
    digests = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in shards}
    assert meta(unbroken)["shards"] == digests
    sizes = [(folder / f"__{rank}_0.distcp").stat().st_size for rank in (0, 1)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1)
    torch.testing.assert_close(read_model(folder), weights(whole), **EXACTLY)


@pytest.mark.slow
def test_a_run_goes_on_in_any_mode_count_and_format(train, resume, run, tmp_path):
    flags = [*EVERYTHING, "--optimizer.name", "sgd", "--optimizer.lr", 0.01, "--num_workers", 0]
    flags += ["--micro_batch_size", 3]
    train(tmp_path / "ddp", *flags, ranks=2).expect()
    train(run, *flags, *FSDP, "--stop_at", 2, ranks=2).expect()
    assert not is_sharded(run)
    stages = [
        (4, 3, SHARDED, True),
        (6, 4, [*FSDP, "--shard_size", 2], True),
        (8, 2, ["--parallel", "ddp"], True),  # a run keeps its format
        (11, None, [], True),
        (13, 2, FSDP, True),
        (16, 2, ["--checkpoint_format", "auto"], False),
        (18, None, ["--checkpoint_format", "sharded"], True),
        (20, None, ["--checkpoint_format", "whole"], False),
    ]
    for step, ranks, changes, sharded in stages:
        resume(run, "--stop_at", step, *changes, ranks=ranks).expect()
        assert is_sharded(run) == sharded
    assert parameter_distance(run, tmp_path / "ddp") < 1e-5
    torch.testing.assert_close(trainer(run)["ema"], trainer(tmp_path / "ddp")["ema"])


def _call_all_large():
    set_constant("engine.process.layout.LARGEST_WHOLE_BYTES", 1000)


@pytest.mark.slow
def test_auto_shards_a_large_model_under_fsdp_alone_and_a_resume_keeps_that(
    train, resume, tmp_path
):
    for mode, sharded in [("fsdp", True), ("ddp", False)]:
        run, flags = tmp_path / mode, [*SHORT, "--parallel", mode, "--stop_at", 1]
        train(run, *flags, ranks=2, before=[_call_all_large]).expect()
        assert is_sharded(run) == sharded
    resume(tmp_path / "fsdp").expect()
    resume(tmp_path / "ddp", *FSDP, ranks=2, before=[_call_all_large]).expect()
    assert is_sharded(tmp_path / "fsdp") and not is_sharded(tmp_path / "ddp")


@pytest.mark.cross_product
@pytest.mark.parametrize("flags", [["--optimizer.name", "muon"], ["--background_save", "false"]])
def test_it_resumes_bit_for_bit(train, resume, run, tmp_path, flags):
    flags = [*SHORT, *SHARDED, *flags]
    train(tmp_path / "unbroken", *flags, ranks=2).expect()
    stop = faults.in_evaluation(faults.send(signal.SIGTERM, rank=1))
    train(run, *flags, "--eval_batch_size", 4, ranks=2, before=[stop]).expect(143)
    resume(run, ranks=2, before=[faults.in_update(3, faults.send(signal.SIGKILL))]).expect(-9)
    resume(run, ranks=2).expect()
    assert_same_run(run, tmp_path / "unbroken")


def _only_on(rank, fault):
    if rank == int(os.environ["RANK"]):
        fault()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_of_one_rank_at_every_point_of_a_save(train, resume, unbroken, tmp_path, rank):
    start = tmp_path / "start"
    train(start, *SHORT, *SHARDED, "--keep_checkpoints", 1, "--stop_at", 3, ranks=2).expect()
    kills = 0
    for operation in itertools.count(1, 1 if rank else 3):
        run = shutil.copytree(start, tmp_path / str(operation), symlinks=True)
        kill = partial(_only_on, rank, faults.kill_in_save(operation))
        statuses = resume(run, "--stop_at", 4, ranks=2, before=[kill, _be_impatient]).statuses
        if statuses == [0, 0]:
            break
        kills += 1
        assert statuses[rank] == -signal.SIGKILL and statuses[1 - rank] == 1
        assert find_checkpoint(shutil.copytree(run, run / "copy", symlinks=True))[1].step >= 3
        if kills == 2:
            resume(run, ranks=2).expect()
            assert_same_run(run, unbroken)
            assert not list(run.glob("checkpoints/.saving*"))
    assert kills >= (2 if rank else 5)


def _be_impatient():
    set_constant("utils.runs.exits.PATIENCE_SECONDS", 0)


def _hold_first_write():
    go = threading.Event()
    hold = partial(wait_for, go.is_set, "training to go on", 60)
    faults.before_call("torch.save", 2, hold)()  # the first is the trial of the index
    faults.before_call("tasks.base.Task.after_update", 4, go.set)()


def test_training_goes_on_while_all_ranks_write(train, unbroken, run):
    flags = [*SHORT, *SHARDED, "--eval_every", 6]
    train(run, *flags, ranks=2, before=[_hold_first_write]).expect()
    ours, theirs = (trainer(each, "step_00000002") for each in (run, unbroken))
    torch.testing.assert_close(ours["model"], theirs["model"], **EXACTLY)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], **EXACTLY)


def _limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def _write_elsewhere():
    """As on a node with a disk of its own."""
    import utils.fsdp.checkpoint as saving

    write_parts, sha256_of = saving.write_parts, saving.sha256_of
    saving.write_parts = lambda parts, folder, group: write_parts(parts, folder / "node", group)
    saving.sha256_of = lambda file: sha256_of(file.parent / "node" / file.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [(_limit_file_size, "File too large on rank 1"), (_write_elsewhere, "a disk that all nodes")],
)
def test_one_ranks_failure_keeps_the_last_checkpoint(resume, unbroken, copy, fault, words):
    shutil.rmtree(copy / "checkpoints/step_00000006")
    output = resume(copy, ranks=2, before=[partial(_only_on, 1, fault)]).expect(1).output
    assert output.count("error:") == 1 and words in output and "Traceback" not in output
    assert saved_steps(copy) == [2, 4] and not list(copy.glob("checkpoints/.saving*"))
    resume(copy, ranks=2).expect()
    assert_same_run(copy, unbroken)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__1_0.distcp", flip_a_bit),
        ("__0_0.distcp", Path.unlink),
        (".metadata", flip_a_bit),
        ("trainer.pt", lambda file: os.truncate(file, 999)),
    ],
)
def test_a_damaged_one_is_refused_and_gives_way(project, resume, unbroken, copy, name, damage):
    damage(copy / "checkpoints/latest" / name)
    script(project, "evaluate.py", copy / "checkpoints/latest").expect_mistake(name, "damaged")
    output = resume(copy, ranks=2).expect().output
    assert f"step_00000006 is damaged ({name}" in output and "step_00000004" in output
    assert_same_run(copy, unbroken)


class _Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


def test_an_index_runs_no_code_and_names_no_other_file(copy, tmp_path):
    folder, stated = copy / "checkpoints/latest", meta(copy)
    (folder / ".metadata").write_bytes(content := pickle.dumps(_Touch(tmp_path / "ran")))
    del stated["sha256"]
    stated["shards"][".metadata"] = hashlib.sha256(content).hexdigest()
    (folder / "meta.json").write_text(json.dumps(stated))
    with pytest.raises(UsageError, match="mkdir, which could run code"):
        read_model(folder)
    assert not (tmp_path / "ran").exists()

    stated["shards"]["../../config.yaml"] = "0"
    (folder / "meta.json").write_text(json.dumps(stated))
    with pytest.raises(UsageError, match="list of shards is wrong"):
        read_model(folder)


def test_a_reader_outlives_the_pruning_of_its_checkpoint(copy, whole):
    from utils.storage.saved_states import read_weights

    checkpoint = OpenCheckpoint((copy / "checkpoints/latest").resolve())
    shutil.rmtree(checkpoint.folder)
    found = tree_map_only(StoredTensor, StoredTensor.read, read_weights(checkpoint))
    torch.testing.assert_close(found, weights(whole), **EXACTLY)


@pytest.mark.slow
def test_pruning_branches_and_copied_links(resume, unbroken, copy, tmp_path):
    branch = tmp_path / "branch"
    resume(branch, "--branch_from", copy / "checkpoints/step_00000004", ranks=2).expect()
    assert_same_run(branch, unbroken)
    assert is_sharded(branch, "step_00000004") and is_sharded(branch)

    (copy / "checkpoints/step_00000004/model.pt").write_text("made by its user")
    followed = shutil.copytree(copy, tmp_path / "followed")  # which makes folders of the links
    resume(followed, "--steps", 12, "--keep_checkpoints", 1, ranks=2).expect()
    best = meta(followed)["progress"]["best_step"]
    assert set(saved_steps(followed)) == {4, best, 6, 12}  # the run had ended at 6
    assert meta(followed, "best")["step"] == best
    assert len(os.listdir(followed / "checkpoints")) == len(saved_steps(followed)) + 2
    resume(copy / "checkpoints/step_00000006").expect_mistake("is a checkpoint")


@pytest.mark.slow
def test_the_other_scripts_read_it(project, images, train, unbroken, whole, tmp_path):
    def last_line(name, run, *flags, ranks=None):
        output = script(project, name, run, *flags, ranks=ranks).expect().output
        return next(line for line in reversed(output.splitlines()) if line[0] in "{/")

    for flags in ([], ["--weights", "model"]):
        assert last_line("evaluate.py", unbroken, *flags) == last_line("evaluate.py", whole, *flags)
    image = images / "val/red/0.png"
    assert last_line("predict.py", unbroken, image) == last_line("predict.py", whole, image)

    exported = tmp_path / "model.safetensors"
    script(project, "export.py", unbroken, "--format", "safetensors", "--output", exported).expect()
    frozen = [*SHORT, "--steps", 1, "--eval_at_start", "--init_from"]
    best = next(r for r in rows(whole) if r["step"] == meta(whole)["progress"]["best_step"])
    for number, (source, flags, ranks) in enumerate([(exported, [], None), (unbroken, FSDP, 3)]):
        train(tmp_path / str(number), *frozen, source, *flags, ranks=ranks).expect()
        assert rows(tmp_path / str(number))[0]["val/loss"] == pytest.approx(best["val/loss"], 1e-5)

    train(tmp_path / "raw", *frozen, unbroken, "--init_key", "model").expect()
    raw = json.loads(last_line("evaluate.py", whole, "--weights", "model"))
    assert rows(tmp_path / "raw")[0]["val/loss"] == pytest.approx(raw["loss"], 1e-5)
    outline = unbroken / "checkpoints/latest/trainer.pt"
    train(tmp_path / "outline", *frozen, outline).expect_mistake("shapes, but no values")


def _forget_a_class_of_the_index():
    """As if a newer torch had added it."""
    from utils.fsdp.shard_files import CLASSES_IN_THE_INDEX

    CLASSES_IN_THE_INDEX["torch.distributed.checkpoint.metadata"].remove("StorageMeta")


def test_an_index_that_could_not_be_read_stops_the_run_at_its_start(own_task, run):
    task, before = own_task(), [_forget_a_class_of_the_index]
    result = task.train(run, "--checkpoint_format", "sharded", before=before)
    result.expect_mistake("StorageMeta", "--checkpoint_format whole")
    task.train(run, "--checkpoint_format", "whole", before=before).expect()
