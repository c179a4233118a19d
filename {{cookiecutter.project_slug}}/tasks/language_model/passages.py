"""Read files as a stream of passages: documents, pairs or chats."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tasks.language_model.fields import Fields, Record, choose_fields, messages_of, text_of
from tasks.language_model.progress import reading_progress
from tasks.language_model.records import Advance, OnError, holds_records, read_records
from tasks.language_model.settings import Settings
from utils.errors import UsageError
from utils.textfiles import BLOCK_BYTES, read_blocks, stop

# No usual tokenizer joins anything across the start of a space between two words.
LAST_SAFE_CUT = re.compile(r".*\S(?= \S)", re.DOTALL)
MOST_FIELDS_NOTED = 100
THOUGHTS = ("reasoning_content", "reasoning", "thinking")


class Passage(NamedTuple):
    """A document, a part of a long one, a completion with its prompt, or a chat."""

    text: str
    """Of a chat, all its turns' contents."""
    prompt: str | None = None
    continues: bool = False
    origin: str = ""
    """Its file and line."""
    messages: list[Record] | None = None
    tools: Any = None


@dataclass
class Notes:
    """What the reading has met, for the data report."""

    records: int = 0
    dropped: int = 0
    """Empty documents, and chats in which the assistant has no turn."""
    first_dropped: str = ""
    unread: dict[str, int] = field(default_factory=dict)
    """For each field that was not read, the number of records in which it holds text."""

    def add(self, other: "Notes") -> None:
        self.records += other.records
        self.dropped += other.dropped
        self.first_dropped = self.first_dropped or other.first_dropped
        totals = Counter(self.unread)
        totals.update(other.unread)
        self.unread = dict(totals)


def read_passages(
    files: list[Path], settings: Settings, purpose: str, on_error: OnError = stop
) -> Iterator[Passage]:
    """All are of one kind. If `on_error` returns, the reading goes on."""
    fields = choose_fields(files, settings)
    with reading_progress(purpose, files) as advance:
        yield from Reader(settings, fields, on_error, advance).read(files)


@dataclass
class Reader:
    settings: Settings
    fields: Fields
    on_error: OnError = stop
    advance: Advance | None = None
    notes: Notes = field(default_factory=Notes)

    def read(self, files: list[Path]) -> Iterator[Passage]:
        for file in files:
            try:
                if holds_records(file, self.settings):
                    yield from self._read_records(file)
                else:
                    blocks = read_blocks(file, self.settings.encoding, self.advance)
                    yield from _cut_between_words(blocks, str(file))
            except UsageError as error:
                self.on_error(error)

    def _read_records(self, file: Path) -> Iterator[Passage]:
        names = [*self.fields.names, "tools"] if self.fields.messages else self.fields.names
        records = read_records(file, self.settings.encoding, self.on_error, self.advance)
        for origin, record in records:
            try:
                passage = self._passage_of(record, origin)
            except UsageError as error:
                self.on_error(error)
                continue
            self._note(record | _thoughts(passage), names)
            if passage is None:
                self.notes.dropped += 1
                self.notes.first_dropped = self.notes.first_dropped or origin
            elif self.fields.kind == "text" and len(passage.text) > BLOCK_BYTES:
                # A tokenizer needs a hundred times a text's memory.
                starts = range(0, len(passage.text), BLOCK_BYTES)
                blocks = (passage.text[start : start + BLOCK_BYTES] for start in starts)
                yield from _cut_between_words(blocks, origin)
            else:
                yield passage

    def _passage_of(self, record: Record, origin: str) -> Passage | None:
        """None if there is nothing to learn from it."""
        fields = self.fields
        if fields.messages:
            turns = [turn for name in fields.messages for turn in messages_of(record, name, origin)]
            return _chat(turns, record.get("tools"), origin)
        text = text_of(record, fields.text, origin)
        if fields.kind == "text":
            return Passage(text, origin=origin) if text else None
        prompt = text_of(record, fields.prompt, origin)
        if self.settings.pairs_as_chats:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
            return _chat(turns, None, origin)
        return Passage(text, prompt, origin=origin)

    def _note(self, record: Record, used: list[str]) -> None:
        self.notes.records += 1
        unread = self.notes.unread
        for name, value in record.items():
            if name not in used and (name in unread or len(unread) < MOST_FIELDS_NOTED):
                unread[name] = unread.get(name, 0) + _holds_text(value)


def is_trained(message: Record) -> bool:
    """OpenAI's format leaves a turn out by a weight of 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _chat(messages: list[Record], tools: Any, origin: str) -> Passage | None:
    if not any(is_trained(message) for message in messages):
        return None
    text = "\n".join(message["content"] for message in messages)
    return Passage(text, origin=origin, messages=messages, tools=tools or None)


def _thoughts(passage: Passage | None) -> Record:
    """They count as unread, unless the report finds that the chat template writes them."""
    if passage is None or passage.messages is None:
        return {}
    return {name: turn[name] for turn in passage.messages for name in THOUGHTS if turn.get(name)}


def _holds_text(value: object) -> bool:
    if isinstance(value, list) and value and isinstance(value[0], dict):  # such as a chat
        return any(_holds_text(each) for each in value[0].values())
    return isinstance(value, str) and bool(value.strip())


def _cut_between_words(blocks: Iterable[str], origin: str) -> Iterator[Passage]:
    rest, continues = "", False
    for block in blocks:
        text = rest + block
        safe = LAST_SAFE_CUT.match(text, max(0, len(text) - 4096))
        cut = safe.end() if safe else max(0, len(text) - 4096)
        if cut:
            yield Passage(text[:cut], continues=continues, origin=origin)
        rest, continues = text[cut:], continues or cut > 0
    if rest:
        yield Passage(rest, continues=continues, origin=origin)
