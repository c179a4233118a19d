"""Faults that strike at an exact moment of a real run. Each is planted inside the ranks."""

import os
import pkgutil
import signal
import struct
import threading
import zipfile
from functools import partial


def send(number, rank=None):
    """Signal a rank's whole process group, loader workers included, as SLURM and Ctrl-C do."""
    return partial(_send, number, rank)


def _send(number, rank):
    if rank is None or rank == int(os.environ.get("RANK", 0)):
        os.killpg(0, number)


def crash(rank):
    return partial(_crash, rank)


def _crash(rank):
    if rank == int(os.environ.get("RANK", 0)):
        raise ZeroDivisionError("the planted fault")


def before_call(name, call, *actions):
    """Do `actions` just before the function of this dotted name is called for the n-th time."""
    return partial(_plant, name, call, actions)


def _plant(name, call, actions):
    owner_name, _, attribute = name.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner_name), []
    original = getattr(owner, attribute)

    def replacement(*args, **kwargs):
        calls.append(None)
        for action in actions if len(calls) == call else ():
            action()
        return original(*args, **kwargs)

    setattr(owner, attribute, replacement)


def set_constant(name, value):
    """Unlike an assignment, it fails once the name is gone."""
    owner, _, attribute = name.rpartition(".")
    getattr(pkgutil.resolve_name(owner), attribute)
    setattr(pkgutil.resolve_name(owner), attribute, value)


def in_update(number, *actions):
    """In the n-th update of this start, once the saves before it are written."""
    return before_call("tasks.base.Task.after_update", number, await_saves, *actions)


def await_saves():
    from utils.storage.background import THREAD_NAME

    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()


def in_evaluation(*actions):
    """In the first batch of this start's first evaluation."""
    return before_call("engine.loop.totals.Totals.add_batch", 1, *actions)


def in_start_up(*actions):
    return before_call("tasks.classification.task.Classification.build_model", 1, *actions)


def in_save(*actions):
    """In the middle of this start's first write, which the next step then waits for."""
    return partial(_in_save, actions)


def _in_save(actions):
    before_call("torch.save", 2, *actions)()
    from utils.storage.background import BackgroundWriter

    start = BackgroundWriter.start
    BackgroundWriter.start = lambda *arguments: (start(*arguments), await_saves())


def kill_in_save(operation):
    """SIGKILL just before the n-th change to the file system in this start's first save."""
    return partial(_kill_in_save, operation)


def _kill_in_save(operation):
    import sys

    import utils.checkpoint

    changes = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink"}
    original, seen, saving = utils.checkpoint.save_checkpoint, [], []

    def audit(event, arguments):
        reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if saving and event in changes and not reads:
            seen.append(event)
            if len(seen) == operation:
                os.killpg(0, signal.SIGKILL)

    def save_checkpoint(*args, **kwargs):
        saving.extend([] if seen else [True])
        original(*args, **kwargs)
        await_saves()
        saving.clear()

    sys.addaudithook(audit)
    utils.checkpoint.save_checkpoint = save_checkpoint


def zero_some_bytes(file):
    """64 of them, inside the largest tensor of a file from torch.save, which then still loads."""
    with zipfile.ZipFile(file) as archive:
        tensors = [member for member in archive.infolist() if "/data/" in member.filename]
        largest = max(tensors, key=lambda member: member.file_size)
    with open(file, "r+b") as opened:
        opened.seek(largest.header_offset + 26)
        name_and_extra = sum(struct.unpack("<HH", opened.read(4)))
        opened.seek(name_and_extra, os.SEEK_CUR)
        opened.write(bytes(64))


def have_4_gib_of_memory():
    pages, sysconf = 2**32 // os.sysconf("SC_PAGE_SIZE"), os.sysconf
    os.sysconf = lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name)
