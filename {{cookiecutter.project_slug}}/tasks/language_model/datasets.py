"""Serve a corpus as (inputs, targets): windows of running text, pairs, or chats."""

import hashlib
import logging
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tasks.language_model.corpus import AnyCorpus, Corpus
from tasks.language_model.settings import Settings
from tasks.language_model.shuffling import Shuffled
from tasks.language_model.splitting import Selection, Selections
from utils.errors import UsageError

log = logging.getLogger(__name__)

IGNORED = -100
"""The target of padding and of prompts, which cross_entropy leaves out."""

Sample = tuple[Tensor, Tensor]


@dataclass
class Windows(Dataset[Sample]):
    """Side by side, so that each token but the first is a target once. The last may be short."""

    corpus: AnyCorpus
    span: range
    context: int
    jumps: np.ndarray | None = None
    """If it skips records: a row of places in the span, and one of the tokens skipped by then."""

    def __len__(self) -> int:
        return math.ceil((len(self.span) - 1) / self.context)

    def __getitem__(self, index: int) -> Sample:
        return self.window_at(range(len(self))[index] * self.context)

    def window_at(self, offset: int) -> Sample:
        tokens = torch.from_numpy(self.read(offset, self.context + 1).astype(np.int64))
        return tokens[:-1], tokens[1:]

    def read(self, offset: int, count: int) -> np.ndarray:
        part = self.span[offset : offset + count]
        if self.jumps is None:
            return self.corpus.tokens[part.start : part.stop]
        places = np.arange(part.start, part.stop)
        skipped = self.jumps[1][self.jumps[0].searchsorted(places, "right") - 1]
        return self.corpus.tokens[places + skipped]  # type: ignore[index]

    @property
    def digest(self) -> str:
        return self.corpus.digest + ("" if self.jumps is None else _digest(self.jumps))

    def describe(self) -> str:
        return f"{len(self.span):,} tokens"


class SlidingWindows(Windows):
    """For training: a whole window starts at every token, and an epoch picks a grid of them."""

    def __len__(self) -> int:
        return len(self.span) - self.context

    def __getitem__(self, index: int) -> Sample:
        return self.window_at(range(len(self))[index])

    @property
    def windows_in_an_epoch(self) -> int:
        return max(1, len(self) // self.context)

    def draw_epoch(self, generator: torch.Generator) -> Shuffled:
        """Windows side by side, shuffled. Each epoch cuts the text at other places."""
        count = self.windows_in_an_epoch
        shift = torch.randint(len(self) - (count - 1) * self.context, (), generator=generator)
        return Shuffled(range(int(shift), len(self), self.context)[:count], generator)


@dataclass
class Pairs(Dataset[Sample]):
    """A pair that is too long loses its prompt's start, down to a quarter of the context; then
    its completion's end.
    """

    corpus: AnyCorpus
    span: range | np.ndarray
    """The numbers of its records."""
    context: int

    def __len__(self) -> int:
        return len(self.span)

    @property
    def digest(self) -> str:
        return self.corpus.digest + ("" if isinstance(self.span, range) else _digest(self.span))

    def __getitem__(self, index: int) -> Sample:
        window = self.window_of(index)
        tokens = torch.from_numpy(self.corpus.tokens[window.start : window.stop].astype(np.int64))
        targets = tokens.masked_fill(~torch.from_numpy(self.is_trained(index, window)), IGNORED)
        return tokens[:-1], targets[1:]

    @property
    def room_for_a_prompt(self) -> int:
        return max(self.context // 4, 1)

    def window_of(self, index: int) -> range:
        """The record's tokens that fit into the context."""
        start, middle, end = self.corpus.pairs[self.span[index]].tolist()
        room = max(self.context + 1 - (end - middle), self.room_for_a_prompt)
        start = max(start, middle - room)
        return range(start, min(end, start + self.context + 1))

    def is_trained(self, index: int, window: range) -> np.ndarray:
        return np.arange(window.start, window.stop) >= self.corpus.pairs[self.span[index], 1]

    def describe(self) -> str:
        return f"{len(self):,} {self.corpus.kind}"


class Chats(Pairs):
    """A chat that is too long loses its end. It loses its start only if what comes before the
    first answer takes more than three quarters of the context.
    """

    corpus: Corpus

    @property
    def room_for_a_prompt(self) -> int:
        return max(3 * self.context // 4, 1)

    def is_trained(self, index: int, window: range) -> np.ndarray:
        return self.corpus.trained[window.start : window.stop].copy()


def make_splits(selections: Selections, settings: Settings) -> dict[str, Windows | Pairs]:
    splits = {name: _checked(name, part, settings) for name, part in selections.items()}
    log.info("Data: %s", "; ".join(f"{name} {data.describe()}" for name, data in splits.items()))
    for name, data in splits.items():
        _report_cuts(name, data)
    return splits


def as_dataset(part: Selection, context: int, is_training: bool = False) -> Windows | Pairs:
    corpus, numbers = part.corpus, part.numbers
    if len(corpus.pairs):
        span = range(numbers[0], numbers[-1] + 1) if len(numbers) else range(0)
        kind = Chats if corpus.kind == "chats" else Pairs
        return kind(corpus, span if len(span) == len(numbers) else numbers, context)
    start = int(part.starts[0]) if len(numbers) else 0
    places = start + part.sizes.cumsum() - part.sizes
    skipped, firsts = np.unique(part.starts - places, return_index=True)
    jumps = np.stack([places[firsts], skipped]) if len(skipped) > 1 else None
    windows = SlidingWindows if is_training else Windows
    return windows(corpus, range(start, start + int(part.sizes.sum())), context, jumps)


def _checked(split: str, part: Selection, settings: Settings) -> Windows | Pairs:
    corpus, context = part.corpus, settings.context_length
    data = as_dataset(part, context, is_training=split == "train")
    if isinstance(data, Pairs) and not len(data):
        raise UsageError(f"{corpus.source} has too few {corpus.kind} to hold some out.")
    if isinstance(data, Windows) and len(data.span) <= (context if split == "train" else 1):
        raise UsageError(
            f"{corpus.source} gives {len(data.span)} {split} token(s), shorter than one window of "
            f"task.context_length {context} and the token after it. Give more text, or a shorter "
            "context."
        )
    return data


def _digest(numbers: np.ndarray) -> str:
    return f"-{hashlib.sha256(numbers.astype('<i8').tobytes()).hexdigest()[:6]}"


def _report_cuts(split: str, records: Windows | Pairs) -> None:
    if isinstance(records, Windows):
        return
    start, _, end = records.corpus.pairs[np.asarray(records.span)].T
    needed, kind = end - start - 1, records.corpus.kind
    excess = np.maximum(needed - records.context, 0)
    if not excess.any():
        log.info("No %s record is cut. The longest needs %d tokens.", split, needed.max())
        return
    log.info(
        "%d of %d %s %s are cut to fit task.context_length %d, and lose %d of all %d tokens. "
        "The longest needs %d or more.",
        *(np.count_nonzero(excess), len(records), split, kind, records.context),
        *(excess.sum(), (end - start).sum(), needed.max()),
    )
