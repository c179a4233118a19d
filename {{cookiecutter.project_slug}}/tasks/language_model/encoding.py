"""Turn passages into tokens, as the model will meet them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tasks.language_model.answers import BEYOND_THE_CONTEXT, Chat, characters_kept
from tasks.language_model.chats import Encoded
from tasks.language_model.first_chat_rules import encode_whole_chat
from tasks.language_model.passages import SPLITS, Passage
from tasks.language_model.settings import Settings
from tasks.language_model.tokenizer import Tokenizer
from utils.errors import UsageError

NO_MASK = np.empty(0, bool)  # of running text, all is trained


class Piece(NamedTuple):
    """The tokens of some passages, end to end."""

    tokens: np.ndarray
    trained: np.ndarray
    """For pairs and chats: whether each token counts toward the loss."""
    records: np.ndarray
    """For each document, pair or sample of a chat: its start, id, and split's place in SPLITS."""
    losses: np.ndarray
    """Rows of text: what the chat template has lost, and of which chat."""


@dataclass
class Encoder:
    tokenizer: Tokenizer
    settings: Settings

    def encode(self, passages: list[Passage]) -> Piece:
        tokens, trained = [np.empty(0, self.tokenizer.dtype)], [NO_MASK]
        records, losses, length = [], [], 0
        for passage in passages:
            try:
                samples, lost = self._encode_passage(passage)
            except UsageError as error:
                raise UsageError(f"{passage.origin}: {error}") from error
            losses += [[loss, passage.origin] for loss in sorted(lost)]
            for ids, is_trained in samples:
                if not passage.continues:
                    records.append([length, passage.identify(), SPLITS.index(passage.split)])
                tokens.append(ids.astype(tokens[0].dtype))
                trained.append(is_trained)
                length += len(ids)
        rows = np.array(records, np.int64).reshape(-1, 3)
        return Piece(np.concatenate(tokens), np.concatenate(trained), rows, np.array(losses, str))

    def _encode_passage(self, passage: Passage) -> tuple[list[Encoded], set[str]]:
        """Its samples, and what the chat template has lost of it."""
        if passage.messages and self.settings.reading_rules < 3:
            return [encode_whole_chat(self.tokenizer.chat, passage.messages, passage.tools)], set()
        if passage.messages:
            chat = Chat(self.tokenizer.chat, passage.messages, passage.tools, passage.options or {})
            samples = chat.encode(self.settings.context_length)
            is_dropped = self.settings.lossy_chats == "drop" and chat.losses - {BEYOND_THE_CONTEXT}
            return [] if is_dropped else samples, chat.losses
        if passage.prompt is not None:
            return [self._encode_pair(passage.prompt, passage.text)], set()
        ids = self.tokenizer.encode(passage.text)
        return [(ids if passage.continues else self.with_start(ids), NO_MASK)], set()

    def _encode_pair(self, prompt: str, completion: str) -> Encoded:
        tokenizer, rules = self.tokenizer, self.settings.reading_rules
        if rules > 2:
            kept = characters_kept(self.settings.context_length)
            prompt, completion = prompt[-kept:], completion[:kept]
        if rules == 1:
            asked, answer = tokenizer.encode(prompt), tokenizer.encode(completion)
        else:
            asked, answer = tokenizer.encode_pair(prompt, completion)
            if not len(asked) and tuple(answer[:1]) == tokenizer.start:
                answer = answer[1:]
        asked = self.with_start(asked)
        if not len(asked):  # the first token is never predicted, so there has to be one
            asked = np.array([tokenizer.end])
        if rules == 1 or not self._has_end(answer):
            answer = np.append(answer.astype(np.int64), tokenizer.end)
        ids = np.concatenate([asked, answer])
        return ids, np.arange(len(ids)) >= len(asked)

    def _has_end(self, ids: np.ndarray) -> bool:
        """Templates often put a line break after it."""
        places = np.flatnonzero(ids == self.tokenizer.end)
        return len(places) > 0 and not self.tokenizer.show(ids[places[-1] + 1 :].tolist()).strip()

    def with_start(self, ids: np.ndarray) -> np.ndarray:
        start = self.tokenizer.start
        if self.settings.reading_rules > 1 and tuple(ids[: len(start)]) == start:
            return ids
        return np.concatenate([np.array(start, np.int64), ids])
