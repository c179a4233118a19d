"""Read files as a stream of passages: documents, pairs or chats."""

import functools
import re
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
from tasks.language_model.messages import THOUGHTS, decoded, has_thoughts, in_one_form, is_trained
from tasks.language_model.progress import reading_progress
from tasks.language_model.settings import Settings
from utils.errors import UsageError
from utils.reading.leaks import identify
from utils.reading.listing import split_in_any_name
from utils.reading.records import PARQUET, Advance, Record, stream_records
from utils.reading.tables import OnError
from utils.textfiles import BLOCK_BYTES, read_blocks, stop

# No usual tokenizer joins anything across the start of a space between two words.
LAST_SAFE_CUT = re.compile(r".*\S(?= \S)", re.DOTALL)
CHARACTERS_IN_AN_ID = 1 << 15
SPLITS = (None, "train", "val", "test")
MOST_FIELDS_NOTED = 100
MARKS = ("label", "kto_tag", "desirable", "correct", "is_correct")
"""Fields that may say whether an answer is good."""
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
PART_OF_A_PROMPT = re.compile(
    "(input|context|system|instruction|passage|question|query|sentence|text|premise|hypothesis"
    "|choice|option|document|article|history|schema|table)s?(_?(prompt|text|message|\\d))?",
    re.IGNORECASE,
)
NAME_OF_A_SPLIT = re.compile(
    r"(\w+_)?(split|partition|subset|set|usage|stage)|is_?(test|val\w*|dev)", re.IGNORECASE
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
    options: Record | None = None
    """A chat's variables for the template."""
    split: str | None = None
    """If its record names one."""
    following: str = ""
    """The next words of a document that is cut, such as the last word of a short file."""

    def identify(self) -> int:
        """The same under any tokenizer and template, and for a pair that is made a chat."""
        text = self.text if self.prompt is None else f"{self.prompt}\n{self.text}"
        if self.prompt is None and not self.messages:  # of a long document, this is the first part
            text = (text + self.following)[:CHARACTERS_IN_AN_ID]
        return identify([text]).view("<i8").item()


@dataclass
class Notes:
    """What the reading has met, for the data report."""

    records: int = 0
    dropped: int = 0
    """Empty documents, and chats in which the assistant has no turn."""
    first_dropped: str = ""
    unread: dict[str, int] = field(default_factory=dict)
    """For each field that was not read, the number of records in which that is a loss."""
    marks: dict[str, int] = field(default_factory=dict)
    """Records by a mark's name and value, as `label False`. Other values count as None."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """Some values of each field that is named like a split."""
    losses: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each thing that the chat template loses: in how many chats, and the first of them."""
    with_thoughts: int = 0
    with_calls: int = 0

    def add(self, other: "Notes") -> None:
        self.records += other.records
        self.dropped += other.dropped
        self.with_thoughts += other.with_thoughts
        self.with_calls += other.with_calls
        self.first_dropped = self.first_dropped or other.first_dropped
        for totals, counts in [(self.unread, other.unread), (self.marks, other.marks)]:
            totals.update({key: totals.get(key, 0) + count for key, count in counts.items()})
        for name, values in other.splits.items():
            self.add_splits(name, values)

    def add_splits(self, name: str, values: list[str]) -> None:
        self.splits[name] = sorted({*self.splits.get(name, []), *values})[:MOST_FIELDS_NOTED]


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
        settings, is_parquet = self.settings, bool(PARQUET.search(file.name))
        names = usual_names(settings)
        records = stream_records(file, names, settings.encoding, self.on_error, self.advance)
        for origin, record in records:
            try:
                if self._is_marked_bad(record, origin):
                    continue
                passage = self._passage_of(record, origin, is_parquet)
            except UsageError as error:
                self.on_error(error)
                continue
            self._note(record, passage)
            split = split_of(settings.split_field, str(record.get(settings.split_field)))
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

    def _is_marked_bad(self, record: Record, origin: str) -> bool:
        label, marks = self.settings.label_field, self.notes.marks
        for name in record.keys() & ([label] if label else MARKS):
            key = f"{name} {TRUTH.get(str(record[name]).strip().lower())}"
            marks[key] = marks.get(key, 0) + 1
        if label in (None, "none"):
            return False
        if (is_good := TRUTH.get(str(record.get(label)).strip().lower())) is None:
            raise UsageError(f"{origin}: {label!r} must be true or false.")
        return not is_good

    def _passage_of(self, record: Record, origin: str, is_parquet: bool) -> Passage | None:
        """None if there is nothing to learn from it."""
        fields = self.fields
        if fields.kind == "chats":
            turns = messages_of(record, fields.text, self.settings.reading_rules, origin)
            return self._chat_of(turns, record, origin, is_parquet)
        text = text_of(record, fields.text, origin)
        if fields.kind == "text":
            return Passage(text, origin=origin) if text else None
        prompt = text_of(record, fields.prompt, origin)
        if self.settings.pairs_as_chats:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
            is_beside = self.settings.reading_rules > 2 and "system" not in fields.prompt
            return self._chat_of(turns, record if is_beside else {}, origin, is_parquet)
        return Passage(text, prompt, origin=origin)

    def _chat_of(
        self, turns: list[Record], record: Record, origin: str, is_parquet: bool
    ) -> Passage | None:
        tools, options = record.get("tools"), None
        if self.settings.reading_rules > 2:
            system = record.get("system")
            if system and isinstance(system, str) and all(t["role"] != "system" for t in turns):
                turns.insert(0, {"role": "system", "content": system})
            turns, tools = in_one_form(turns, tools or record.get("functions"), is_parquet, origin)
            if isinstance(given := decoded(record.get("chat_template_kwargs")), dict):
                options = {key: value for key, value in given.items() if value is not None}
        if not any(map(is_trained, turns)):
            return None
        text = "\n".join(turn["content"] for turn in turns)
        return Passage(text, origin=origin, messages=turns, tools=tools or None, options=options)

    def _note(self, record: Record, passage: Passage | None) -> None:
        self.notes.records += 1
        turns = (passage and passage.messages) or []
        self.notes.with_thoughts += any(map(has_thoughts, turns))
        self.notes.with_calls += any(turn.get("tool_calls") for turn in turns)
        unread, used = self.notes.unread, [*self.fields.names, "tools", "functions"]
        used += ["chat_template_kwargs"] if passage and passage.options else []
        used += ["system"] if turns and turns[0]["content"] == record.get("system") else []
        used += [self.settings.split_field] if self.settings.reading_rules > 2 else []
        for name, value in record.items():
            is_a_split = name == self.settings.split_field or NAME_OF_A_SPLIT.fullmatch(name)
            if is_a_split and str(value)[:40] not in self.notes.splits.get(name, []):
                self.notes.add_splits(name, [str(value)[:40]])
            if name not in used and (name in unread or len(unread) < MOST_FIELDS_NOTED):
                is_lost = passage is not None and _is_lost(name, value, passage, self.fields)
                unread[name] = unread.get(name, 0) + is_lost


@functools.lru_cache(1024)
def split_of(name: str, value: str) -> str | None:
    """What a field's value says. For a field such as `is_test`, its name does."""
    is_true, named = TRUTH.get(value.lower()), split_in_any_name(name.removeprefix("is"))
    if is_true is not None and named in ("val", "test"):
        return named if is_true else "train"
    return split_in_any_name(value)


def _is_lost(name: str, value: object, passage: Passage, fields: Fields) -> bool:
    """Whether an answer may depend on it. An id, a source or a title is no such thing."""
    if fields.kind == "text" or not value or "reject" in name.lower():
        return False
    if fields.kind == "chats" and name not in (*THOUGHTS, "system"):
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
