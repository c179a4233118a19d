"""Let short records share rows, so that a micro-batch has hardly any padding.

It happens inside the micro-batch, so a sample is still one record, and the loss is the same.
Positions start again with each record, which is how the model knows to keep them apart.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tasks.language_model.datasets import IGNORED, Sample
from utils.modules import eval_mode

ENOUGH_REAL_TOKENS = 0.95  # wider rows would waste more on attention than they save
WIDEST_ROW = 2048  # unless the context is longer

Batch = tuple[Tensor, ...]
"""Inputs, targets and, if records share rows, each token's position in its record."""


def plan_rows(lengths: list[int], widest: int) -> list[list[int]]:
    """The records of each row: in as many rows as leave enough real tokens."""
    best = [[index] for index in range(len(lengths))]
    # No row is shorter than the longest record, so more rows than these cannot be full enough.
    most_rows = int(sum(lengths) / max(lengths) / ENOUGH_REAL_TOKENS)
    for count in range(min(most_rows + 1, len(lengths)), 0, -1):
        if real_share(best, lengths) >= ENOUGH_REAL_TOKENS:
            break
        rows = _spread(lengths, count)
        if _width(rows, lengths) > widest:
            break
        if real_share(rows, lengths) > real_share(best, lengths):
            best = rows
    return best


def real_share(rows: list[list[int]], lengths: list[int]) -> float:
    return sum(lengths) / (len(rows) * _width(rows, lengths))


def _width(rows: list[list[int]], lengths: list[int]) -> int:
    return max(sum(lengths[index] for index in row) for row in rows)


def _spread(lengths: list[int], count: int) -> list[list[int]]:
    """The longest record first, and each into the row that is shortest so far."""
    rows: list[list[int]] = [[] for _ in range(count)]
    shortest = [(0, number) for number in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width, number = heapq.heappop(shortest)
        rows[number].append(index)
        heapq.heappush(shortest, (width + lengths[index], number))
    return rows


def collate(samples: list[Sample], padding: int, widest: int | None) -> Batch:
    """Padding goes on the right, where no real token looks, so attention needs no mask."""
    inputs, targets = zip(*samples, strict=True)
    rows = []
    if widest:  # a record ends with its last target
        lengths = [int((each != IGNORED).cumsum(0).argmax()) + 1 for each in targets]
        rows = plan_rows(lengths, widest)
    if len(rows) in (0, len(samples)):
        return pad_sequence([*inputs], True, padding), pad_sequence([*targets], True, IGNORED)

    def in_rows(parts: Sequence[Tensor], value: int) -> Tensor:
        joined = [torch.cat([parts[index][: lengths[index]] for index in row]) for row in rows]
        return pad_sequence(joined, True, value)

    positions = [torch.arange(length) for length in lengths]
    return in_rows(inputs, padding), in_rows(targets, IGNORED), in_rows(positions, 0)


def keeps_records_apart(
    model: nn.Module, embedding: nn.Embedding, forward: Callable[[Tensor, Tensor], Tensor]
) -> bool:
    """Try one record twice in a row: the second must give the same, and not see the first.

    Recurrent and convolutional layers pass over the boundary, and so do some attention masks.
    """
    embedded = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    positions = torch.tensor([[0, 1, 0, 1]] * 2)
    tokens = (positions + 5) % len(embedding.weight)
    hook = embedding.register_forward_hook(watch)
    with hook, eval_mode(model), _without_zeros(model), torch.enable_grad():
        try:
            first, second = forward(tokens, positions).float().chunk(2, dim=1)
            (gradient,) = torch.autograd.grad(second.square().sum(), embedded[0])
        except Exception:  # such as a model that takes no positions
            return False
    rounding = 0.05 if embedding.weight.element_size() < 4 else 1e-4
    is_the_same = (first - second).norm() <= rounding * first.norm()
    return bool(is_the_same and not gradient[:, :2].any())


@contextlib.contextmanager
def _without_zeros(model: nn.Module) -> Iterator[None]:
    """A layer that starts at zero would hide what passes through it later."""
    begin_at_zero = [p for p in model.parameters() if not p.flatten()[:1].any()]  # a quick sieve
    zeros = [p.data for p in begin_at_zero if p.requires_grad and not p.any()]
    generator = torch.Generator().manual_seed(0)
    for weight in zeros:
        weight.normal_(std=0.02, generator=generator)
    try:
        yield
    finally:
        for weight in zeros:
            weight.zero_()
