"""A run's data sets and the order of their samples, and the length that follows from them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from config import Config
from engine.folder.progress import Progress
from engine.loop.loading import Loaders, SplitLoader, Step
from tasks.base import Task
from utils.data import BatchPlan, SampleStream


class Data:
    def __init__(
        self, cfg: Config, task: Task, datasets: dict[str, Any], loaders: Loaders, plan: BatchPlan
    ) -> None:
        """`datasets` has `train`, and then the validation splits."""
        self.cfg, self.loaders, self.plan = cfg, loaders, plan
        self.val_sets = dict(datasets)
        self.train_set = self.val_sets.pop("train")
        self.stream = SampleStream(partial(task.epoch_indices, self.train_set), cfg.seed)
        if cfg.overfit:
            from engine.options.overfitting import keep_first_samples

            few, self.stream = keep_first_samples(self.train_set, self.stream, cfg.overfit)
            self.train_set, self.val_sets = few, dict.fromkeys(self.val_sets, few)
        self.eval_batch_size = cfg.eval_batch_size or plan.micro_batch_size
        self.steps_per_epoch = self.stream.epoch_length / plan.batch_size
        self.eval_every = cfg.eval_every or max(1, round(self.steps_per_epoch))

    def count_steps(self, progress: Progress) -> int:
        """Of the whole run. The batch size may have been another so far."""
        left = self.stream.steps_until(
            self.cfg.epochs or 0, progress.position, self.plan.batch_size
        )
        return max(self.cfg.steps or 0, progress.step + left)

    def training_steps(self, position: int) -> Iterator[Step]:
        return self.loaders.training(self.train_set, self.stream, self.plan, position)

    def validation_loaders(self, one_batch: bool) -> dict[str, SplitLoader]:
        return self.loaders.evaluation(self.val_sets, self.eval_batch_size, one_batch)
