"""Turn passages into tokens, as the model will meet them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tasks.language_model.passages import Passage
from tasks.language_model.tokenizer import Tokenizer
from utils.errors import UsageError
from utils.reading.leaks import identify

CHARACTERS_AT_ONCE = 1 << 18  # a tokenizer needs a hundred times a text's memory
CHARACTERS_IN_AN_ID = 1 << 15
SPLITS = (None, "train", "val", "test")


class Piece(NamedTuple):
    """The tokens of some passages, end to end."""

    tokens: np.ndarray
    documents: np.ndarray
    """Where each document starts."""
    pairs: np.ndarray
    """For each pair or chat: its start, its first trained token, and its end."""
    trained: np.ndarray
    """For chats: whether each token counts toward the loss."""
    records: np.ndarray
    """For each document, pair or chat: its id, and the place of its split in SPLITS."""


@dataclass
class Encoder:
    tokenizer: Tokenizer
    reading_rules: int

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.tokenizer.size - 1)

    def encode(self, passages: list[Passage]) -> Piece:
        parts, documents, pairs, trained = [], [], [], [np.empty(0, bool)]
        length = 0
        for passage, (ids, is_trained) in zip(passages, self._encode_each(passages), strict=True):
            if is_trained is not None:
                pairs.append([length, length + is_trained.argmax(), length + len(ids)])
                if passage.messages:
                    trained.append(is_trained)
            elif not passage.continues:
                documents.append(length)
            parts.append(ids.astype(self.dtype))
            length += len(ids)
        firsts = [passage for passage in passages if not passage.continues]
        identities = identify(map(_identity, firsts)).view(np.int64)
        splits = np.array([SPLITS.index(passage.split) for passage in firsts], np.int64)
        return Piece(
            np.concatenate(parts),
            np.array(documents, np.int64),
            np.array(pairs, np.int64).reshape(-1, 3),
            np.concatenate(trained),
            np.stack([identities, splits], 1),
        )

    def _encode_each(
        self, passages: list[Passage]
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Each one's ids and, unless it is running text, which of them are trained."""
        for batch in in_batches(passages, itertools.repeat(CHARACTERS_AT_ONCE)):
            try:
                yield from self._encode_batch(batch)
            except UsageError:
                self._blame(batch)
                raise

    def _blame(self, batch: list[Passage]) -> None:
        for passage in batch:
            try:
                self._encode_batch([passage])
            except UsageError as error:
                raise UsageError(f"{passage.origin}: {error}") from error

    def _encode_batch(self, batch: list[Passage]) -> list[tuple[np.ndarray, np.ndarray | None]]:
        tokenizer, texts = self.tokenizer, [passage.text for passage in batch]
        if batch[0].messages:
            return [tokenizer.chat.encode(each.messages or [], each.tools) for each in batch]
        if batch[0].prompt is None:
            encoded = zip(batch, tokenizer.encode(texts), strict=True)
            return [
                (ids if each.continues else self.with_start(ids), None) for each, ids in encoded
            ]
        prompts = [passage.prompt or "" for passage in batch]
        if self.reading_rules == 1:
            pairs = list(zip(tokenizer.encode(prompts), tokenizer.encode(texts), strict=True))
        else:
            pairs = tokenizer.encode_pairs(prompts, texts)
        return [self._join_pair(prompt, completion) for prompt, completion in pairs]

    def _join_pair(
        self, prompt: np.ndarray, completion: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        start, end = self.tokenizer.start, self.tokenizer.end
        if self.reading_rules > 1 and not len(prompt) and tuple(completion[:1]) == start:
            completion = completion[1:]
        prompt = self.with_start(prompt)
        if not len(prompt):  # the first token is never predicted, so there has to be one
            prompt = np.array([end])
        if self.reading_rules == 1 or not self._has_end(completion):
            completion = np.append(completion.astype(np.int64), end)
        ids = np.concatenate([prompt, completion])
        return ids, np.arange(len(ids)) >= len(prompt)

    def _has_end(self, ids: np.ndarray) -> bool:
        """Templates often put a line break after it."""
        places = np.flatnonzero(ids == self.tokenizer.end)
        return len(places) > 0 and not self.tokenizer.show(ids[places[-1] + 1 :].tolist()).strip()

    def with_start(self, ids: np.ndarray) -> np.ndarray:
        start = self.tokenizer.start
        if self.reading_rules > 1 and tuple(ids[: len(start)]) == start:
            return ids
        return np.concatenate([np.array(start, np.int64), ids])


def _identity(passage: Passage) -> str:
    """The same under any tokenizer and template, and for a pair that is made a chat."""
    if passage.prompt is None and not passage.messages:  # of a long one, this is the first part
        return (passage.text + passage.following)[:CHARACTERS_IN_AN_ID]
    return passage.text if passage.messages else f"{passage.prompt}\n{passage.text}"


def in_batches(passages: Iterable[Passage], sizes: Iterator[int]) -> Iterator[list[Passage]]:
    """`sizes` gives the characters at which each batch is full."""
    batch, room = [], next(sizes)
    for passage in passages:
        batch.append(passage)
        room -= len(passage.text) + len(passage.prompt or "") + 64  # each has overhead
        if room <= 0:
            yield batch
            batch, room = [], next(sizes)
    if batch:
        yield batch
