"""Read files as a stream of passages: documents, pairs or chats."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tasks.language_model.fields import (
    Fields,
    choose_fields,
    holds_records,
    messages_of,
    text_of,
    usual_names,
)
from tasks.language_model.progress import reading_progress
from tasks.language_model.settings import Settings
from utils.errors import UsageError
from utils.reading.listing import split_in_name
from utils.reading.records import Advance, Record, stream_records
from utils.reading.tables import OnError
from utils.textfiles import BLOCK_BYTES, read_blocks, stop

# No usual tokenizer joins anything across the start of a space between two words.
LAST_SAFE_CUT = re.compile(r".*\S(?= \S)", re.DOTALL)
MOST_FIELDS_NOTED = 100
THOUGHTS = ("reasoning_content", "reasoning", "thinking")
PART_OF_A_PROMPT = re.compile(
    "(input|context|system|instruction|passage|question|query|sentence|text|premise|hypothesis"
    "|choice|option|document|article|history|schema|table)s?(_?(prompt|text|message|\\d))?",
    re.IGNORECASE,
)
SHORTEST_PROSE = 200  # characters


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
    split: str | None = None
    """If its record names one."""
    following: str = ""
    """The next words of a document that is cut, such as the last word of a short file."""


@dataclass
class Notes:
    """What the reading has met, for the data report."""

    records: int = 0
    dropped: int = 0
    """Empty documents, and chats in which the assistant has no turn."""
    first_dropped: str = ""
    unread: dict[str, int] = field(default_factory=dict)
    """For each field that was not read, the number of records in which that is a loss."""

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
        settings = self.settings
        names = usual_names(settings)
        for origin, record in stream_records(
            file, names, settings.encoding, self.on_error, self.advance
        ):
            try:
                passage = self._passage_of(record, origin)
            except UsageError as error:
                self.on_error(error)
                continue
            self._note(record | _thoughts(passage), passage)
            split = split_in_name(str(record.get(settings.split_field)))
            if passage is None:
                self.notes.dropped += 1
                self.notes.first_dropped = self.notes.first_dropped or origin
            elif self.fields.kind == "text" and len(passage.text) > BLOCK_BYTES:
                # A tokenizer needs a hundred times a text's memory.
                starts = range(0, len(passage.text), BLOCK_BYTES)
                blocks = (passage.text[start : start + BLOCK_BYTES] for start in starts)
                yield from (p._replace(split=split) for p in _cut_between_words(blocks, origin))
            else:
                yield passage._replace(split=split)

    def _passage_of(self, record: Record, origin: str) -> Passage | None:
        """None if there is nothing to learn from it."""
        fields = self.fields
        if fields.messages:
            turns = [turn for name in fields.messages for turn in messages_of(record, name, origin)]
            system = record.get("system") if self.settings.reading_rules > 2 else None
            if system and isinstance(system, str) and all(t["role"] != "system" for t in turns):
                turns.insert(0, {"role": "system", "content": system})
            return _chat(turns, record.get("tools"), origin)
        text = text_of(record, fields.text, origin)
        if fields.kind == "text":
            return Passage(text, origin=origin) if text else None
        prompt = text_of(record, fields.prompt, origin)
        if self.settings.pairs_as_chats:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
            return _chat(turns, None, origin)
        return Passage(text, prompt, origin=origin)

    def _note(self, record: Record, passage: Passage | None) -> None:
        self.notes.records += 1
        unread, used = self.notes.unread, [*self.fields.names, "tools"]
        for name, value in record.items():
            if name not in used and (name in unread or len(unread) < MOST_FIELDS_NOTED):
                is_lost = passage is not None and _is_lost(name, value, passage, self.fields)
                unread[name] = unread.get(name, 0) + is_lost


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


def _is_lost(name: str, value: object, passage: Passage, fields: Fields) -> bool:
    """Whether an answer may depend on it. An id, a source or a title is no such thing."""
    if fields.kind == "text" or not value or "reject" in name.lower():
        return False
    if fields.messages and name not in (*THOUGHTS, "system"):
        return False
    text = str(value).strip()
    is_all_of_it = passage.text in text and (passage.prompt or "")[:20] in text
    if is_all_of_it or text in (passage.prompt or passage.text):
        return False
    is_prose = isinstance(value, str) and len(text) >= SHORTEST_PROSE
    return bool(name in THOUGHTS or is_prose or PART_OF_A_PROMPT.fullmatch(name))


def _cut_between_words(blocks: Iterable[str], origin: str) -> Iterator[Passage]:
    rest, continues = "", False
    for block in blocks:
        text = rest + block
        safe = LAST_SAFE_CUT.match(text, max(0, len(text) - 4096))
        cut = safe.end() if safe else max(0, len(text) - 4096)
        if cut:
            yield Passage(text[:cut], continues=continues, origin=origin, following=text[cut:])
        rest, continues = text[cut:], continues or cut > 0
    if rest:
        yield Passage(rest, continues=continues, origin=origin)
