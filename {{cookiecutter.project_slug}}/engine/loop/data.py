"""A run's data sets and the order of their samples, and the length that follows from them."""

from functools import partial
from typing import Any

import torch

from config import Config
from engine.folder.progress import Progress
from engine.loop.loading import Loaders, is_opened_stream
from engine.loop.orders import Order
from tasks.base import Task, is_stream, set_step
from utils.data import BatchPlan, SampleStream
from utils.errors import UsageError
from utils.seeding import derive_seed, preserve_rng, seed_cpu

STEPS_BETWEEN_EVALUATIONS = 1000  # if there are no epochs


def open_dataset(dataset: Any, split: str) -> Any:
    """What `build_dataset` gave, ready to be read. Every rank must call it."""
    if split == "train":
        set_step(dataset, 0)
    if not is_stream(dataset):
        return dataset
    from engine.options.streams import Stream

    return Stream(dataset, split)


def plan_epoch(task: Task, dataset: Any, seed: int, epoch: int) -> Any:
    with preserve_rng():
        seed_cpu(seed, "global epoch", epoch)  # in case the task forgets its generator
        generator = torch.Generator().manual_seed(derive_seed(seed, "epoch", epoch))
        return task.epoch_batches(dataset, generator)


class Data:
    def __init__(
        self, cfg: Config, task: Task, datasets: dict[str, Any], loaders: Loaders, plan: BatchPlan
    ) -> None:
        """`datasets` has `train`, and then the validation splits."""
        self.cfg, self.loaders, self.plan = cfg, loaders, plan
        self.val_sets = {split: open_dataset(dataset, split) for split, dataset in datasets.items()}
        self.train_set = self.val_sets.pop("train")
        self.is_planned = False
        self.order = self._choose_order(task)
        steps = self.order.steps_per_epoch or STEPS_BETWEEN_EVALUATIONS
        self.eval_every = cfg.eval_every or max(1, round(steps))

    def _choose_order(self, task: Task) -> Order:
        cfg, dataset = self.cfg, self.train_set
        if cfg.overfit:
            from engine.options.overfitting import keep_first_samples

            few: Any = keep_first_samples(task, dataset, cfg.seed, cfg.overfit)
            self.train_set, self.val_sets = few, dict.fromkeys(self.val_sets, few)
            return Order(few, self.plan)
        if is_opened_stream(dataset):
            from engine.options.streams import StreamOrder

            for name in ("epoch_indices", "epoch_batches"):
                if getattr(type(task), name) is not getattr(Task, name):
                    raise UsageError(f"{name}() needs indices, and the train data is a stream.")
            return StreamOrder(dataset, self.plan, cfg.seed)
        if (first_epoch := plan_epoch(task, dataset, cfg.seed, 0)) is None:
            return Order(SampleStream(partial(task.epoch_indices, dataset), cfg.seed), self.plan)
        from engine.options.planned_batches import PlannedOrder

        if cfg.batch_norm == "sync":  # whose layers would wait for a rank that has fewer batches
            raise UsageError("--batch_norm sync does not work with epoch_batches(). Use reduce.")
        self.is_planned = True
        return PlannedOrder(partial(plan_epoch, task, dataset, cfg.seed), first_epoch)

    def count_steps(self, progress: Progress) -> int:
        """Of the whole run. The batch size may have been another so far."""
        cfg = self.cfg
        batch_size = (cfg.trial or cfg).batch_size
        left = self.order.steps_until(cfg.epochs or 0, progress.position, batch_size)
        return max(cfg.steps or 0, progress.step + left)
