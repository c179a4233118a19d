"""Name the samples behind a gradient that is not finite."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from engine.loop.data import Data
from engine.loop.evaluation import Autocast
from engine.loop.loading import Step, is_opened_stream
from engine.loop.passes import start_pass
from tasks.base import Task, as_sum
from utils.clipping import dispatch_clip_grad
from utils.data import Draw
from utils.distributed import reduce_tensor

log = logging.getLogger(__name__)

MOST_SEARCHED = 4
MOST_DESCRIBED = 32


@dataclass
class BadSampleFinder:
    """Steps count the finished updates, and a micro-batch goes by its position in the stream."""

    task: Task
    model: nn.Module
    data: Data
    autocast: Autocast

    def report_skip(self, step: int, position: int, suspects: list[int]) -> None:
        """Without running the model again, which would cost the run time."""
        if self.data.loaders.world.is_logger:
            among = self._describe(self._draws(position, suspects))
            message = "Skipped step %d, whose gradient is not finite. The cause is among %s"
            log.warning(message, step + 1, among)

    def search(
        self, step: int, position: int, suspects: list[int], undo: Callable[[], None]
    ) -> str:
        """Run the step's micro-batches again, and then each sample of a bad one on its own.

        All ranks run the same ones, as FSDP2 needs. `undo` takes back what a pass has changed,
        so that a bad sample spoils no later try.
        """
        suspected = self._draws(position, suspects)
        if is_opened_stream(self.data.train_set):  # whose samples are gone
            return f"The cause is among {self._describe(suspected)}"
        failing = (draw for draw in suspected if self._fails(step, draw, undo))
        bad = list(itertools.islice(failing, MOST_SEARCHED))
        # Each twice, since BatchNorm and mixup need two samples.
        tried = [Draw(position, [index, index]) for draw in bad for index in draw.indices]
        alone = [draw for draw in tried if self._fails(step, draw, undo)]
        if len(alone) == len(tried) > 1:
            return (
                "Every sample that was tried fails, so look at the model, the loss and "
                f"--optimizer.lr before the data. Those were {self._describe(alone)}"
            )
        if alone:
            return f"It comes from {self._describe(alone)}"
        return f"No sample fails on its own. The cause is among {self._describe(bad or suspected)}"

    def _draws(self, position: int, suspects: list[int]) -> list[Draw]:
        """The suspects or, without any, all micro-batches of the step that begins at `position`."""
        order, is_streamed = self.data.order, is_opened_stream(self.data.train_set)
        return [
            Draw(each.start, list(each) if is_streamed else order.take(each.start, len(each)))
            for each in order.passes_at(position)
            if each.start in suspects or not suspects
        ]

    def _fails(self, step: int, draw: Draw, undo: Callable[[], None]) -> bool:
        undo()
        is_finite = True
        self.model.zero_grad()
        # A task may refuse a batch that the run itself never gives it.
        with contextlib.suppress(Exception), torch.compiler.set_stance("force_eager"):
            batch = self.data.loaders.load(self.data.train_set, draw, step)
            alone = Step([batch], 0, 0, self.data.loaders.seed, self.data.loaders.world.device)
            with self.autocast():
                loss, _ = self.task.loss(self.model, start_pass(alone, batch), step)
            count = batch.count_with(self.task.count)
            (as_sum(loss, count) / max(1, count)).backward()
            is_finite = bool(dispatch_clip_grad(self.model.parameters(), None, "none").isfinite())
        return not reduce_tensor(is_finite, "and")

    def _describe(self, draws: list[Draw]) -> str:
        from engine.options.overfitting import FixedSamples

        dataset, indices = self.data.train_set, [i for draw in draws for i in draw.indices]
        if isinstance(dataset, FixedSamples):
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        indices = sorted(set(indices))
        first = indices[:MOST_DESCRIBED]
        places = [] if is_opened_stream(dataset) else self.task.locate_samples(dataset, first)
        lines = [f"\n  {index}: {place}" for index, place in zip(first, places, strict=False)]
        noun = "sample" if len(indices) == 1 else "samples"
        return f"training {noun} {', '.join(map(str, indices))}.{''.join(lines)}"
