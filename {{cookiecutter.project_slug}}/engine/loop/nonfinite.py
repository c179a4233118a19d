"""Keep a gradient that is not finite away from the weights, without waiting for the GPU.

A fused optimizer drops such an update on the device, by a flag that lives there. The loop reads the
flags later: a step after a log line, or where it waits anyway, as for a checkpoint. To stop, all
updates after a bad one are dropped too, and the step counter is reset to the last good step.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.optim import Optimizer

from engine.folder.progress import Progress
from engine.loop.async_reads import Moment, send_to_host
from engine.loop.find_bad_samples import BadSampleFinder
from engine.loop.found_inf import takes_found_inf
from engine.loop.loading import Step
from engine.loop.passes import find_saved_buffers
from tasks.base import JointTask, Task
from utils.distributed import gather_objects, reduce_tensor
from utils.errors import RunError, UsageError
from utils.metrics import widen

MOST_SKIPS_IN_A_ROW = 20
MOST_UNSETTLED_UPDATES = 100
SMALLEST_LOSS_SCALE = 2.0**-14  # an overflow below it is no longer fp16's routine
STATE_OF_THE_LOOP = {
    *("model", "optimizer", "scheduler", "scaler", "task", "losses", "ema"),
    *("after_init", "train_stream"),
}


class BadGradient(RunError):
    """The state is sound when this is raised, so it can be saved."""


@dataclass
class _Update:
    """One that the CPU has yet to hear the outcome of."""

    step: int
    position: int
    state_before: dict[str, Any]
    rates_before: list[dict[str, Any]]
    micro_batches: list[int]
    """Their positions."""
    losses: list[tuple[dict[str, Any], float]] = field(default_factory=list)
    """Each micro-batch's sums and count."""
    is_bad: Tensor | None = None
    arrival: Moment | None = None
    """When `is_bad` and the losses are on the CPU, if they have been sent."""
    then: Callable[[], None] | None = None


class Guard(AbstractContextManager):
    """Every rank makes the same calls. Its `with` block names the samples behind a stop."""

    def __init__(
        self, state: dict[str, Any], progress: Progress, finder: BadSampleFinder, stops: bool
    ) -> None:
        """Unless it `stops`, the run goes on after a bad update."""
        self.state, self.progress, self.finder, self.stops = state, progress, finder, stops
        self.optimizer, self.scaler = state["optimizer"], state["scaler"]
        others = {name: state[name] for name in state if name not in STATE_OF_THE_LOOP}
        modules = [state["model"], *(m for m in others.values() if isinstance(m, nn.Module))]
        self.buffers = [owner for each in modules for owner in find_saved_buffers(each).values()]

        # A joint loss may have put the bad samples into a queue, which only the CPU can undo.
        self.queues: list[str] = []
        if isinstance(state["task"], JointTask):
            self.queues = [name for name, m in others.items() if not isinstance(m, nn.Module)]
            self.queues += ["task"] if state["task"].state_dict() else []
        # What the hook or an edited loop changes after a bad update could not be taken back.
        changes_more = type(state["task"]).after_update is not Task.after_update
        changes_more |= bool(others.keys() - state["task"].extra_state().keys())
        must_wait = self.queues or any(isinstance(item, Optimizer) for item in others.values())
        must_wait = must_wait or (stops and changes_more)
        self.reads_at_once = bool(must_wait) or not takes_found_inf(self.optimizer)

        device = next(state["model"].parameters()).device
        self.is_dropped = torch.zeros((), device=device)
        """1 if this update is bad or, to stop, an earlier one was. It stays on the device."""
        self._unsettled: list[_Update] = []
        self._stopped_at: _Update | None = None

    def begin(self, step: Step) -> None:
        """Call it before an update's first forward pass."""
        arrivals = [update.arrival for update in self._unsettled[-2:]]
        if arrivals and arrivals[0] not in (None, arrivals[-1]):
            self.settle(but_last=True)  # which keeps the GPU busy meanwhile
        elif len(self._unsettled) >= MOST_UNSETTLED_UPDATES:
            self._send_to_host()
        names = ["scheduler", *self.queues] if self.stops else self.queues
        states = {name: copy.deepcopy(self.state[name].state_dict()) for name in names}
        rates = [group.copy() for group in self.optimizer.param_groups]
        positions = [batch.position for batch in step.micro_batches]
        update = _Update(self.progress.step, self.progress.position, states, rates, positions)
        self._unsettled.append(update)
        self._buffers_before = _Backup(self._current_buffers())

    def add_loss(self, sums: Mapping[str, Any], count: float) -> None:
        """For each micro-batch. It reaches the log's average if the update is sound."""
        update = self._unsettled[-1]
        if len(update.losses) == len(update.micro_batches):
            raise UsageError(
                "run.log_loss was called twice for a micro-batch, which would spoil the logged "
                "means. Add your values to the `terms` of the one call, or use run.log."
            )
        own = {key: widen(value) for key, value in sums.items()}
        if not count:  # a mean over nothing is NaN
            own = {key: torch.as_tensor(value).nan_to_num(0) for key, value in own.items()}
        update.losses.append((own, count))

    def step(self, optimizer: Any, grad_norm: Tensor) -> None:
        """As `scaler.step`, for unscaled gradients with this norm."""
        update, has_scaler = self._unsettled[-1], self.scaler.is_enabled()
        # 0 or 1, in fewer operations than isfinite() takes.
        is_not_finite = (grad_norm - grad_norm).nan_to_num(1).to(self.is_dropped)
        is_bad = is_not_finite * self._is_no_overflow(update) if has_scaler else is_not_finite
        if self.stops or update.is_bad is not None:
            is_bad = torch.maximum(is_bad, self.is_dropped)
        self.is_dropped = update.is_bad = is_bad
        skips = torch.maximum(is_not_finite, is_bad) if has_scaler else is_bad
        if not self.reads_at_once:
            optimizer.found_inf = skips  # as torch's GradScaler hands it over
            optimizer.step()
            del optimizer.found_inf
        elif not skips:
            optimizer.step()
        elif self.stops and is_bad:
            self._undo_passes(update)
            self.settle()

    def update(self) -> None:
        """As `scaler.update`: call it once, when all optimizers have stepped."""
        if self.scaler.is_enabled():
            # A bad batch must not lower the scale, or many of them would let the gradients vanish.
            scale = [self.scaler._scale, self.scaler._growth_tracker]
            before = _Backup(scale)
            self.scaler.update()
            before.restore(scale, where=self.is_dropped)
        self._buffers_before.restore(self._current_buffers(), where=self.is_dropped)
        if self.reads_at_once and self.is_dropped:
            self._undo_passes(self._unsettled[-1])

    def _undo_passes(self, update: _Update) -> None:
        """Take back what the forward passes since `begin` have changed."""
        self._buffers_before.restore(self._current_buffers(), where=torch.tensor(True))
        for name in self.queues:
            self.state[name].load_state_dict(copy.deepcopy(update.state_before[name]))

    def _is_no_overflow(self, update: _Update) -> Tensor:
        """In fp16, a gradient overflows now and then by design. The loss itself never does."""
        losses = [sums["loss"] for sums, _ in update.losses if sums]
        loss_is_finite = reduce_tensor(sum(losses, widen(self.is_dropped * 0)), "sum").isfinite()
        return ~loss_is_finite | (self.scaler._scale < SMALLEST_LOSS_SCALE)

    def _current_buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self.buffers]

    def when_settled(self, then: Callable[[], None]) -> None:
        """Call `then` once the latest update has reached the log's average, and no later one."""
        self._unsettled[-1].then = then
        self._send_to_host()

    def _send_to_host(self) -> None:
        unsent = [update for update in self._unsettled if not update.arrival]
        for update in unsent:
            update.is_bad = send_to_host(update.is_bad)
            for sums, _ in update.losses:
                sums.update({key: send_to_host(value) for key, value in sums.items()})
        arrival = Moment()
        for update in unsent:
            update.arrival = arrival

    def settle(self, but_last: bool = False) -> None:
        """Hear of the updates since the last call. It waits for them, and may end the run."""
        history, longest_series = self.progress.history, 0
        while self._unsettled:
            if but_last and len(self._unsettled) == 1 and longest_series < MOST_SKIPS_IN_A_ROW:
                break
            if not self._unsettled[0].arrival:
                self._send_to_host()
            update = self._unsettled.pop(0)
            update.arrival.wait()  # type: ignore[union-attr]
            if not update.is_bad:
                history.skips_in_a_row = 0
                for sums, count in update.losses:
                    numbers = {key: float(value) for key, value in sums.items()}
                    self.state["losses"].add_sums(numbers, count)
            elif self.stops:
                self._go_back_to(update)
                raise BadGradient(f"the gradient of step {update.step + 1} is not finite.")
            else:
                history.skipped_updates += 1
                history.skips_in_a_row += 1
                longest_series = max(longest_series, history.skips_in_a_row)
                self.finder.report_skip(update.step, update.position, _suspects(update))
            if update.then:
                update.then()
        if longest_series >= MOST_SKIPS_IN_A_ROW:
            raise BadGradient(
                f"{longest_series} updates in a row were skipped, as their gradients were not "
                "finite. Either much of the data is bad, or training has diverged. For that, "
                "delete the newest checkpoints, and resume with a lower --optimizer.lr."
            )

    def _go_back_to(self, update: _Update) -> None:
        """The device has changed nothing since."""
        self._unsettled.clear()
        self.progress.step, self.progress.position = update.step, update.position
        before = update.state_before["scheduler"]  # only a save follows, which must get this
        self.state["scheduler"] = SimpleNamespace(state_dict=lambda: before)
        for group, rates in zip(self.optimizer.param_groups, update.rates_before, strict=True):
            group.update(rates)
        self._stopped_at = update

    def __exit__(self, kind: type | None, error: BaseException | None, *rest: object) -> None:
        """After the save, because the search runs the model again."""
        if isinstance(error, BadGradient) and (update := self._stopped_at):
            undo = partial(self._undo_passes, update)
            found = self.finder.search(update.step, update.position, _suspects(update), undo)
            saved = f"The run is saved at step {update.step}. " if update.step else ""
            raise RunError(
                f"{error} {found}\n{saved}Mend the cause and resume, or drop such updates with "
                "--nonfinite skip."
            ) from None


def _suspects(update: _Update) -> list[int]:
    """The positions of all ranks' micro-batches whose loss was not finite."""
    pairs = zip(update.micro_batches, update.losses, strict=False)
    own = [position for position, (sums, _) in pairs if sums and not sums["loss"].isfinite()]
    return sorted(position for positions in gather_objects(own) for position in positions)


class _Backup:
    """A copy of many small tensors, in a few large ones."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.copies = [_flatten_dense_tensors(group).clone() for group in _by_type(tensors)]

    def restore(self, tensors: list[Tensor], where: Tensor) -> None:
        for group, before in zip(_by_type(tensors), self.copies, strict=True):
            now = _flatten_dense_tensors(group)
            if now.shape == before.shape:  # not a cache that has grown
                chosen = torch.where(where.to(now.device).bool(), before, now)
                torch._foreach_copy_(group, _unflatten_dense_tensors(chosen, group))


def _by_type(tensors: list[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor.detach())
    return list(groups.values())
