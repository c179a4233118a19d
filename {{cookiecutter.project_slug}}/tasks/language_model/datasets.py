"""Serve a split's records as (inputs, targets): windows of running text, pairs, or chats."""

import hashlib

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tasks.language_model.shuffling import Shuffled
from tasks.language_model.splitting import Selection
from utils.errors import UsageError

IGNORED = -100
"""The target of padding and of prompts, which cross_entropy leaves out."""

Sample = tuple[Tensor, Tensor]


class Windows(Dataset[Sample]):
    """For scoring they lie side by side, so that each token but the first is a target once. For
    training they slide: a whole window starts at every token, and an epoch picks a grid of them.
    """

    def __init__(self, records: Selection, context: int, slides: bool = False) -> None:
        self.corpus, self.context, sizes = records.corpus, context, records.sizes
        start = int(records.starts[0]) if len(sizes) else 0
        self.span = range(start, start + int(sizes.sum()))
        places = start + sizes.cumsum() - sizes
        skipped, firsts = np.unique(records.starts - places, return_index=True)
        self.jumps = np.stack([places[firsts], skipped]) if len(skipped) > 1 else None
        """If it skips records: a row of places in the span, and one of the tokens skipped."""
        self.digest = self.corpus.digest + ("" if self.jumps is None else _digest(self.jumps))
        self.description = f"{len(self.span):,} tokens"
        length = len(self.span)
        self.offsets = range(length - context) if slides else range(0, length - 1, context)
        self.epoch_length = max(1, len(self) // context)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Sample:
        tokens = torch.from_numpy(self.read(self.offsets[index], self.context + 1).astype(np.int64))
        return tokens[:-1], tokens[1:]

    def read(self, offset: int, count: int) -> np.ndarray:
        part = self.span[offset : offset + count]
        if self.jumps is None:
            return self.corpus.tokens[part.start : part.stop]
        places = np.arange(part.start, part.stop)
        skipped = self.jumps[1][self.jumps[0].searchsorted(places, "right") - 1]
        return self.corpus.tokens[places + skipped]  # type: ignore[index]

    def draw_epoch(self, generator: torch.Generator) -> Shuffled:
        """Windows side by side, shuffled. Each epoch cuts the text at other places."""
        count = self.epoch_length
        shift = torch.randint(len(self) - (count - 1) * self.context, (), generator=generator)
        return Shuffled(range(int(shift), len(self), self.context)[:count], generator)


class Pairs(Dataset[Sample]):
    """Pairs or chats. One that is too long loses the start of its prompt, down to a quarter of the
    context, or three quarters for a chat. Then it loses its end.
    """

    def __init__(self, records: Selection, context: int) -> None:
        self.records, self.corpus, self.context = records, records.corpus, context
        self.room_for_a_prompt = max((3 if self.corpus.kind == "chats" else 1) * context // 4, 1)
        self.epoch_length = len(self)
        has_gaps = (np.diff(records.numbers) > 1).any()
        self.digest = self.corpus.digest + (_digest(records.numbers) if has_gaps else "")
        self.description = f"{len(self):,} {self.corpus.kind}"

    def __len__(self) -> int:
        return len(self.records.numbers)

    def __getitem__(self, index: int) -> Sample:
        start, end = self.records.starts[index], self.records.ends[index]
        completion = end - start - self.corpus.trained[start:end].argmax()
        prompt = max(self.context + 1 - completion, self.room_for_a_prompt)
        start = max(start, end - completion - prompt)
        window = slice(start, min(end, start + self.context + 1))
        tokens = torch.from_numpy(self.corpus.tokens[window].astype(np.int64))
        targets = tokens.masked_fill(torch.from_numpy(~self.corpus.trained[window]), IGNORED)
        return tokens[:-1], targets[1:]

    def draw_epoch(self, generator: torch.Generator) -> Shuffled:
        return Shuffled(range(len(self)), generator)


def make_dataset(split: str, records: Selection, context: int) -> Windows | Pairs:
    corpus, tokens = records.corpus, records.sizes.sum()
    if corpus.has_prompts:
        if not tokens:
            raise UsageError(f"{corpus.source} has too few {corpus.kind} to hold some out.")
        return Pairs(records, context)
    if tokens <= (context if split == "train" else 1):
        raise UsageError(
            f"{corpus.source} gives {tokens} {split} token(s), shorter than one window of "
            f"task.context_length {context} and the token after it. Give more text, or a shorter "
            "context."
        )
    return Windows(records, context, slides=split == "train")


def _digest(numbers: np.ndarray) -> str:
    return f"-{hashlib.sha256(numbers.astype('<i8').tobytes()).hexdigest()[:6]}"
