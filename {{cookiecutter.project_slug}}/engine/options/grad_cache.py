"""The gradient of a loss that couples all samples of a step (GradCache; Gao et al., 2021).

1. Encode each micro-batch, and keep its outputs but not its activations.
2. Gather all outputs, compute the loss, and cache its gradient with respect to them.
3. Encode each micro-batch again under the same seed, and backpropagate its part of that gradient.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engine.folder.progress import Progress
from engine.loop.evaluation import Autocast
from engine.loop.loading import Batch, Step
from engine.loop.passes import accumulate, preserve_buffers, start_pass
from tasks.base import as_sum
from utils.distributed import gather_objects, get_world_size, reduce_tensor
from utils.errors import UsageError
from utils.seeding import seed_device
from utils.sharding import reshard

Encoded = Mapping[str, Tensor]

REPLAY_TOLERANCE = 0.02  # above the rounding of bf16, and below what another dropout mask does


@dataclass
class CachedBatch:
    """A micro-batch, with its part of the whole step's loss and gradient."""

    data: Any
    first_outputs: Encoded
    gradients: Encoded
    loss: Tensor
    terms: dict[str, Tensor]
    check_replay: bool

    def backward_loss(self, encode: Callable[[Any], Encoded]) -> tuple[Tensor, dict[str, Tensor]]:
        """A loss with the value of this micro-batch's share, and with the cached gradient."""
        outputs = self.first_outputs
        if not any(output.requires_grad for output in outputs.values()):
            outputs = encode(self.data)
            if self.check_replay:
                _check_replay(self.first_outputs, outputs)
        products = [(outputs[key] * gradient).sum() for key, gradient in self.gradients.items()]
        surrogate = torch.stack(products).sum()
        return self.loss + (surrogate - surrogate.detach()), self.terms


@dataclass
class GradCache:
    """Stands in for `plain_passes`, and yields a `CachedBatch` in the place of each micro-batch."""

    task: Any
    autocast: Autocast
    progress: Progress
    always_replays: bool = False
    """A pass without gradients may round differently, so `--bitwise` makes one on any ranks."""
    is_first_step: bool = True

    def __call__(
        self, model: nn.Module, step: Step, counts: list[float], total_count: float
    ) -> Iterator[tuple[CachedBatch, float]]:
        outputs = self._encode(model, step)
        positions, encoded = _gather(step, outputs)
        loss, terms, gradients = self._differentiate(model, step, encoded, total_count)

        for batch, data in zip(step.micro_batches, accumulate(model, step), strict=True):
            start = batch.position - positions.start
            own = outputs[batch.position]
            share = batch.samples / len(positions)
            cached = CachedBatch(
                data,
                first_outputs=own,
                gradients={k: g[start : start + len(own[k])] for k, g in gradients.items()},
                loss=loss * share,
                terms={name: term * share for name, term in terms.items()},
                check_replay=self.is_first_step and batch.samples > 0,
            )
            # Not its own count, which may be 0 though its samples serve as others' negatives.
            yield cached, total_count * share
        self.is_first_step = False

    def _encode(self, model: nn.Module, step: Step) -> dict[int, Encoded]:
        """Each micro-batch's outputs, by its position."""
        # A single micro-batch can keep its activations. Under DDP, all ranks must go one way.
        if step.passes <= get_world_size() and not self.always_replays:
            (batch,) = step.micro_batches
            return {batch.position: self._encode_batch(model, step, batch)}

        outputs: dict[int, Encoded] = {}
        # BatchNorm's statistics are left for the second pass to update.
        with torch.no_grad(), preserve_buffers(model):
            for batch in step.micro_batches:
                encoded = self._encode_batch(model, step, batch)
                # Copies, as a view would keep a whole activation alive.
                outputs.setdefault(batch.position, {k: v.clone() for k, v in encoded.items()})
        reshard(model)
        return outputs

    def _encode_batch(self, model: nn.Module, step: Step, batch: Batch) -> Encoded:
        data = start_pass(step, batch)
        with self.autocast():
            encoded = self.task.encode(model, data)
        if batch.samples:
            _check_encoded(encoded, batch.samples)
        return encoded

    def _differentiate(
        self, model: nn.Module, step: Step, encoded: Encoded, count: float
    ) -> tuple[Tensor, dict[str, Tensor], Encoded]:
        """Alike on every rank. Without autocast, so that its gradient needs no loss scaling."""
        inputs = {k: v.requires_grad_() for k, v in encoded.items() if v.is_floating_point()}
        seed_device(step.device, step.seed, "joint loss", step.end_position)
        loss, terms = self.task.joint_loss(dict(encoded), self.progress.step)
        loss = as_sum(loss, count)

        parameters = [p for p in model.parameters() if p.requires_grad]
        found = torch.autograd.grad(loss, [*inputs.values(), *parameters], allow_unused=True)
        if any(gradient is not None for gradient in found[len(inputs) :]):
            raise UsageError(
                "joint_loss() uses a parameter of the model directly. Return it from encode(), "
                "with a row for each sample, as in `temperature.expand(len(images))`."
            )
        gradients = {key: g for key, g in zip(inputs, found, strict=False) if g is not None}
        terms = {k: torch.as_tensor(as_sum(term, count)).detach() for k, term in terms.items()}
        return loss.detach(), terms, gradients


def _check_encoded(encoded: Any, samples: int) -> None:
    if not isinstance(encoded, Mapping):
        raise UsageError(f"encode() must return a dict of tensors, not a {type(encoded).__name__}.")
    for key, value in encoded.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (samples,):
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise UsageError(
                f"encode() must give tensors with a row for each of its {samples} samples, but "
                f"{key!r} is {found}. Give each view a key of its own, and expand a scalar."
            )


def _gather(step: Step, outputs: Mapping[int, Encoded]) -> tuple[range, Encoded]:
    """The step's positions in the stream, and all ranks' outputs in that order."""
    batches = [batch for batch in step.micro_batches if batch.samples]
    own_positions = [batch.position + row for batch in batches for row in range(batch.samples)]
    own_shapes = [{k: v.shape[1:] for k, v in encoded.items()} for encoded in outputs.values()]
    ranks = gather_objects((own_positions, own_shapes))
    positions = [position for rank_positions, _ in ranks for position in rank_positions]
    first, *others = (shapes for _, rank_shapes in ranks for shapes in rank_shapes)
    if differing := [shapes for shapes in others if shapes != first]:
        raise UsageError(
            f"encode() must give the same keys and row shapes for every micro-batch, but gave "
            f"{first} and {differing[0]}. Pad the rows to one fixed length."
        )

    order = torch.tensor(positions).argsort()
    encoded = {}
    for key in first:
        own = torch.cat([rows[key].detach() for rows in outputs.values()])[: len(own_positions)]
        if own.dtype in (torch.float16, torch.bfloat16):
            own = own.float()
        encoded[key] = reduce_tensor(own, "cat")[order]
    return range(min(positions), step.end_position), encoded


def _check_replay(first: Encoded, second: Encoded) -> None:
    for key, value in second.items():
        before, now = first[key].float(), value.detach().float()
        if (now - before).norm() > REPLAY_TOLERANCE * before.norm():
            raise UsageError(
                f"encode() gave another {key!r} when it ran again under the same seed, so its "
                "gradient would be wrong. Draw from the global generators, and change state only "
                "in joint_loss() or after_update()."
            )
