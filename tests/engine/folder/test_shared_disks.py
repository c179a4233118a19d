"""What Lustre and NFS do, planted into real processes."""

import errno
import fcntl
import io
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from support.processes import on_ranks
from support.projects import assert_same_run, files, saved_steps
from utils.storage import shared_disks


def build_once(*arguments):
    from utils.reading.caching import build_once  # a custom project's ranks import this file too

    return build_once(*arguments)


def _build_at_once(world, home, number):
    def flock(*arguments):
        if number:
            raise OSError(number, os.strerror(number))

    def build(folder):
        (folder / "first").write_text("one")
        dist.barrier()  # all are building, and none has published
        (folder / "second").write_text("two")
        return "digest"

    fcntl.flock = flock
    return {file.name: file.read_text() for file in build_once(home, "stamp", build).iterdir()}


@pytest.mark.parametrize(
    "number", [None, errno.ENOSYS, errno.ENOLCK], ids=["local", "none", "lost"]
)
def test_nodes_build_a_cache_together_where_locks_do_not_hold(tmp_path, number):
    assert on_ranks(3, _build_at_once, tmp_path, number) == [{"first": "one", "second": "two"}] * 3
    assert {path.name for path in tmp_path.iterdir()} == {"digest", "index.json", "lock"}


def test_a_dead_nodes_lock_and_folder_hold_up_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_disks, "PATIENCE_SECONDS", 0.1)
    for name in ("dead", "live"):
        (tmp_path / f".building-{name}").mkdir()
    os.utime(tmp_path / ".building-dead", (0, 0))
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert build_once(tmp_path, "stamp", lambda folder: "digest") == tmp_path / "digest"
    assert [path.name for path in tmp_path.glob(".building-*")] == [".building-live"]


@pytest.fixture(scope="module")
def task(own_task):
    return own_task("pass")


def _keep_deleted_weights_as_nfs_does():
    unlink = os.unlink

    def silly_rename(path, *, dir_fd=None):
        if str(path).startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        if path == "model.pt":
            return os.rename(path, ".nfs0001", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        return unlink(path, dir_fd=dir_fd)

    os.unlink = silly_rename


def test_the_remains_of_open_files_stop_no_prune(task, run):
    flags = ["--save_every", 1, "--keep_checkpoints", 1, "--eval_every", 12]
    task.train(run, *flags, "--stop_at", 6, before=[_keep_deleted_weights_as_nfs_does]).expect()
    assert saved_steps(run) == [6] and len(list(run.rglob(".nfs0001"))) == 5
    task.train(run, *flags).expect()
    assert saved_steps(run) == [12] and not list(run.rglob(".nfs0001"))


def _fail_reads(name, number, times):
    import utils.storage.checkpoint_files

    utils.storage.checkpoint_files.SECONDS_BEFORE_RETRIES = (0, 0)
    real_open, left = io.open, list(range(times))

    class Failing(io.FileIO):
        def read(self, *arguments):
            raise OSError(number, os.strerror(number))

    def failing_open(file, *arguments, **options):
        if left and Path(str(file)).resolve().match(f"step_*/{name}"):  # it may be in /dev/fd
            left.pop()
            return Failing(file)
        return real_open(file, *arguments, **options)

    io.open = failing_open


@pytest.mark.parametrize(("name", "number"), [("meta.json", errno.ESTALE), ("model.pt", errno.EIO)])
def test_an_error_of_the_disk_is_no_damage(task, run, tmp_path, name, number):
    task.train(run, "--save_every", 2, "--stop_at", 6).expect()
    other, before = shutil.copytree(run, tmp_path / "other", symlinks=True), files(run)
    result = task.train(run, before=[partial(_fail_reads, name, number, 1000)])
    result.expect_mistake(os.strerror(number), "try again")
    assert files(run) == before

    result = task.train(run, before=[partial(_fail_reads, name, number, 2)])
    assert "step_00000006" in result.expect_clean().output
    task.train(other).expect()
    assert_same_run(run, other)
