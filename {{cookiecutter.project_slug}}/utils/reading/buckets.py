"""Batches of samples of like length, under a budget of tokens. For a task's `epoch_batches`."""

from collections.abc import Sequence

import torch

from ..errors import UsageError


def token_buckets(
    lengths: Sequence[int], max_tokens: int, generator: torch.Generator, micro_batches: int = 1
) -> list[list[list[int]]]:
    """An epoch with each sample once, in steps of `micro_batches`. The last may have fewer.

    A micro-batch has at most `max_tokens`, once it is padded to its longest sample.
    """
    if max(lengths, default=0) > max_tokens:
        raise UsageError(f"a sample has {max(lengths)} tokens, and the budget is {max_tokens}.")
    # Sorted by lengths that are blurred by up to a tenth, so that each epoch has other batches.
    blurred = torch.as_tensor(lengths) * (1 + 0.1 * torch.rand(len(lengths), generator=generator))
    batches: list[list[int]] = [[]]
    longest = 0
    for index in blurred.argsort(stable=True).tolist():
        longest = max(longest, lengths[index])
        if longest * (len(batches[-1]) + 1) > max_tokens:
            batches.append([])
            longest = lengths[index]
        batches[-1].append(index)
    shuffled = [batches[i] for i in torch.randperm(len(batches), generator=generator).tolist()]
    return [shuffled[i : i + micro_batches] for i in range(0, len(shuffled), micro_batches)]
