"""Turn passages into tokens, as the model will meet them."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tasks.language_model.answers import BEYOND_THE_CONTEXT, Chat, characters_kept
from tasks.language_model.first_chat_rules import encode_whole_chat
from tasks.language_model.passages import Passage
from tasks.language_model.settings import Settings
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
    """For each document, pair or sample of a chat: its id, and its split's place in SPLITS."""
    losses: np.ndarray
    """Rows of text: what the chat template has lost, and of which chat."""


class Encoded(NamedTuple):
    samples: list[tuple[np.ndarray, np.ndarray | None]]
    """The ids and, unless it is running text, which of them are trained."""
    losses: Collection[str] = ()


@dataclass
class Encoder:
    tokenizer: Tokenizer
    settings: Settings

    @property
    def reading_rules(self) -> int:
        return self.settings.reading_rules

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.tokenizer.size - 1)

    def encode(self, passages: list[Passage]) -> Piece:
        parts, trained = [np.empty(0, self.dtype)], [np.empty(0, bool)]
        documents, pairs, firsts, losses, length = [], [], [], [], 0
        for passage, encoded in zip(passages, self._encode_each(passages), strict=True):
            losses += [[loss, passage.origin] for loss in sorted(encoded.losses)]
            for ids, is_trained in encoded.samples:
                if is_trained is not None:
                    pairs.append([length, length + is_trained.argmax(), length + len(ids)])
                    if passage.messages:
                        trained.append(is_trained)
                elif not passage.continues:
                    documents.append(length)
                firsts += [] if passage.continues else [passage]
                parts.append(ids.astype(self.dtype))
                length += len(ids)
        splits = np.array([SPLITS.index(passage.split) for passage in firsts], np.int64)
        return Piece(
            np.concatenate(parts),
            np.array(documents, np.int64),
            np.array(pairs, np.int64).reshape(-1, 3),
            np.concatenate(trained),
            np.stack([identify_passages(firsts), splits], 1),
            np.array(losses, str),
        )

    def _encode_each(self, passages: list[Passage]) -> Iterator[Encoded]:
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

    def _encode_batch(self, batch: list[Passage]) -> list[Encoded]:
        tokenizer, texts = self.tokenizer, [passage.text for passage in batch]
        if batch[0].messages:
            return list(map(self._encode_chat, batch))
        if batch[0].prompt is None:
            encoded = zip(batch, tokenizer.encode(texts), strict=True)
            started = (ids if each.continues else self.with_start(ids) for each, ids in encoded)
            return [Encoded([(ids, None)]) for ids in started]
        prompts = [passage.prompt or "" for passage in batch]
        if self.reading_rules > 2:
            kept = characters_kept(self.settings.context_length)
            prompts, texts = [each[-kept:] for each in prompts], [each[:kept] for each in texts]
        if self.reading_rules == 1:
            pairs = list(zip(tokenizer.encode(prompts), tokenizer.encode(texts), strict=True))
        else:
            pairs = tokenizer.encode_pairs(prompts, texts)
        return [Encoded([self._join_pair(prompt, completion)]) for prompt, completion in pairs]

    def _encode_chat(self, passage: Passage) -> Encoded:
        messages, tools = passage.messages or [], passage.tools
        if self.reading_rules < 3:
            return Encoded([encode_whole_chat(self.tokenizer.chat, messages, tools)])
        chat = Chat(self.tokenizer.chat, messages, tools, passage.options or {})
        samples = chat.encode(self.settings.context_length)
        is_dropped = self.settings.lossy_chats == "drop" and chat.losses - {BEYOND_THE_CONTEXT}
        return Encoded([] if is_dropped else [*samples], chat.losses)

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


def identify_passages(passages: Iterable[Passage]) -> np.ndarray:
    return identify(map(_identity, passages)).view(np.int64)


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
        room -= len(passage.text) + len(passage.prompt or "")
        room -= 64 + 256 * len(passage.messages or [])  # each takes time, however short
        if room <= 0:
            yield batch
            batch, room = [], next(sizes)
    if batch:
        yield batch
