"""Loader workers have their own copy of the data sets and the task, and miss any later change."""

import contextlib
import copy
from collections.abc import Iterator

from engine.checks.probe import Probe
from engine.checks.randomness import describe_order
from engine.checks.snapshots import Snapshot, take_snapshot
from tasks.base import Task, find_curricula, find_parts
from utils.seeding import preserve_rng, seed_cpu

SAMPLES = 8
ADVICE = (
    "Loader workers would miss that, as they have a copy from the run's start. Give the training "
    "set a method set_step(step), which runs wherever a batch is loaded, and work the change out "
    "from the step. The validation data must stay as it is."
)


class DataChanges:
    """It sees a data set's attributes at every update, and a few batches now and then."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.parts = [part for dataset in probe.datasets.values() for part in find_parts(dataset)]
        self.splits = list(probe.datasets)
        if find_curricula(probe.datasets["train"]):
            self.splits.remove("train")  # its batches are meant to change
        first, again = self._load(), self._load()
        self.repeatable = {name: batch for name, batch in first.items() if again.get(name) == batch}

    def note_attributes(self) -> None:
        self.before = [(part, dict(vars(part))) for part in self.parts if hasattr(part, "__dict__")]

    def check_attributes(self) -> Iterator[str]:
        """Not private ones, or those that are filled on first use, as an open file may be."""
        for part, before in self.before:
            for name, new in vars(part).items():
                old = before.get(name, getattr(type(part), name, None))
                if new is old or name.startswith("_") or old is None or hasattr(old, "__get__"):
                    continue
                if take_snapshot({name: old}) != take_snapshot({name: new}):
                    yield f"{type(part).__name__}.{name} was changed in training. {ADVICE}"

    def check_batches(self) -> Iterator[str]:
        now = self._load()
        for name, batch in self.repeatable.items():
            if now.get(name, batch) != batch:
                yield f"{name} has changed in training. {ADVICE}"

    def _load(self) -> dict[str, Snapshot]:
        probe, found = self.probe, {}
        with preserve_rng(), contextlib.suppress(Exception):
            for split in self.splits:
                samples = [copy.deepcopy(probe.load(split, number)) for number in range(SAMPLES)]
                seed_cpu("probe")
                batch = take_snapshot({"batch": probe.task.collate(samples)})
                found[f"what the {split} set and collate() make of a few samples"] = batch
            if type(probe.task).after_update is not Task.after_update:  # an order may be costly
                found["the order of an epoch"] = describe_order(probe)
        return found
