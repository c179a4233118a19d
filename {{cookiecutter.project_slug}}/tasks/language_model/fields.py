"""Choose the fields that a corpus is read from, and take their text out of each record."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tasks.language_model.messages import are_turns, as_list, read_turn
from tasks.language_model.settings import FIELD_SETTINGS, Settings
from utils.errors import UsageError, flag
from utils.reading.records import CSV, JSON_LINES, PARQUET, Record, stream_records

BESIDE_AN_INSTRUCTION = ("input", "context")
"""As Alpaca and Dolly have them. A record may lack them."""


@dataclass(frozen=True)
class Fields:
    kind: str
    """`text`, `pairs` or `chats`."""
    text: tuple[str, ...] = ()
    """Those of a document, a completion or a chat's turns. Plain text has none."""
    prompt: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return *self.prompt, *self.text


def holds_records(file: Path, settings: Settings) -> bool:
    is_csv = CSV.search(file.name) and settings.reading_rules > 1  # else it is plain text
    return bool(is_csv or JSON_LINES.search(file.name) or PARQUET.search(file.name))


def usual_names(settings: Settings) -> list[str]:
    """The fields that are found in any spelling."""
    named = [getattr(settings, key) for keys in FIELD_SETTINGS.values() for key in keys]
    others = ["conversations", "instruction", "output", *BESIDE_AN_INSTRUCTION, "system"]
    others += ["tools", "chosen", "rejected", settings.label_field or "label"]
    names = [*others, settings.split_field, *map(str.strip, ",".join(named).split(","))]
    return names if settings.reading_rules > 2 else []


def choose_fields(files: list[Path], settings: Settings) -> Fields:
    """The settings decide, as far as they speak. The first record of all files does the rest."""
    if not holds_records(files[0], settings):
        return Fields("text")
    asked = _kinds_asked_for(settings)
    record = _first_record(files, settings)
    candidates = [_fields_of(kind, record, settings) for kind in asked or FIELD_SETTINGS]
    if not asked and settings.reading_rules > 2:
        alpaca = replace(settings, prompt_field="instruction", completion_field="output")
        candidates.append(_fields_of("pairs", record, alpaca))
        if "chosen" in record and "rejected" in record:
            candidates.insert(1, _fields_of_preferences(record, settings))
    for fields in candidates:
        if all(name in record or name in BESIDE_AN_INSTRUCTION for name in fields.names):
            values = [record.get(name) for name in fields.names]
            has_turns = all(isinstance(value, list) for value in values)
            has_turns |= settings.reading_rules > 2 and any(map(are_turns, values))
            if fields.kind == "pairs" and has_turns:  # as TRL has conversations
                return Fields("chats", fields.names)
            return fields
    return candidates[0] if asked else _fields_of("text", record, settings)  # its reading will fail


def _fields_of_preferences(record: Record, settings: Settings) -> Fields:
    """The chosen answer, after whatever field holds its prompt."""
    names = ["messages", "conversations", "prompt", "instruction", "question", "input"]
    if prompt := next((name for name in names if name in record), None):
        chosen = replace(settings, prompt_field=prompt, completion_field="chosen")
        return _fields_of("pairs", record, chosen)
    return Fields("chats" if are_turns(record["chosen"]) else "text", ("chosen",))


def check_fields_have_a_file(files: list[Path], settings: Settings) -> None:
    """Plain text may stand beside records, but a field that is named must be read somewhere."""
    if settings.reading_rules == 1 or any(holds_records(file, settings) for file in files):
        return
    for kind in _kinds_asked_for(settings):
        if kind != "text" or settings.text_field != Settings.text_field:
            flags = " and ".join(f"--task.{name}" for name in FIELD_SETTINGS[kind])
            raise UsageError(
                f"{files[0]} is plain text, and has no fields for {flags}. Records are read from "
                "files that end in .jsonl, .json, .csv, .tsv or .parquet."
            )


def _kinds_asked_for(settings: Settings) -> list[str]:
    if settings.reading_rules == 1:
        return []
    if settings.records != "auto":
        return [settings.records]
    renamed = [
        kind
        for kind, names in FIELD_SETTINGS.items()
        if any(getattr(settings, name) != getattr(Settings, name) for name in names)
    ]
    if len(renamed) > 1:
        raise UsageError(
            f"the settings name fields both for {renamed[0]} and for {renamed[1]}. Choose one "
            "with --task.records."
        )
    return renamed


def _first_record(files: list[Path], settings: Settings) -> Record:
    """Errors wait for the real reading, which can report all of them."""
    for file in files:
        with contextlib.suppress(UsageError):
            names = usual_names(settings)
            for _, record in stream_records(file, names, settings.encoding, lambda error: None):
                return record
    return {}


def _fields_of(kind: str, record: Record, settings: Settings) -> Fields:
    def split(names: str) -> tuple[str, ...]:
        if names in record or settings.reading_rules == 1:
            return (names,)
        return tuple(name.strip() for name in names.split(","))

    if kind == "text":
        return Fields(kind, split(settings.text_field))
    if kind == "pairs":
        prompt, text = split(settings.prompt_field), split(settings.completion_field)
        takes_input = settings.reading_rules > 2 and "fields" not in settings.as_is
        if prompt == ("instruction",) and takes_input:
            prompt += tuple(n for n in BESIDE_AN_INSTRUCTION if n in record and n not in text)
        return Fields(kind, text, prompt)
    name = settings.messages_field
    is_sharegpt = name == "messages" and name not in record and "conversations" in record
    return Fields(kind, split("conversations" if is_sharegpt else name))


def text_of(record: Record, names: tuple[str, ...], origin: str) -> str:
    """Several fields are joined by a blank line. Some of those may be empty or null."""
    optional = (*BESIDE_AN_INSTRUCTION, "system", "history") if len(names) > 1 else ()
    values = [record.get(n) if n in optional else _value_of(record, n, origin) for n in names]
    if len(names) > 1:
        values = list(map(_as_lines, values))
    texts = [_checked(value, name, origin) for name, value in zip(names, values, strict=True)]
    return "\n\n".join(text for text in texts if text)


def _as_lines(value: Any) -> Any:
    """A list of texts, such as choices, has a line for each."""
    if not isinstance(value, list):
        return "" if value is None else value
    parts = list(map(_as_lines, value))
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else value


def messages_of(record: Record, names: tuple[str, ...], rules: int, origin: str) -> list[Record]:
    """The turns of these fields, joined. Beside others, a field of plain text is one turn."""
    messages: list[Record] = []
    for name in names:
        value = _value_of(record, name, origin)
        if len(names) > 1 and isinstance(value, str) and not are_turns(value):
            value = {"role": "assistant" if name == names[-1] else "user", "content": value}
        for number, turn in enumerate(as_list(value), 1):
            message = read_turn(turn, f"{origin}, turn {number}")
            _checked(message["content"], "content", f"{origin}, turn {number}")
            if (name, number) == ("chosen", 1) and message["role"] != "assistant" and rules > 2:
                messages = []  # it repeats its prompt
            messages.append(message)
    if names[-1] == "chosen" and rules > 2:  # earlier answers are a part of its prompt
        asked = max((n for n, turn in enumerate(messages) if turn["role"] == "user"), default=0)
        messages[:asked] = [turn | {"weight": 0} for turn in messages[:asked]]
    return messages


def _value_of(record: Record, name: str, origin: str) -> Any:
    if name not in record:
        raise UsageError(
            f"{origin}: no field {name!r} among {list(record)}. Name yours in --task.text_field, "
            "in --task.prompt_field and --task.completion_field, or in --task.messages_field."
        )
    return record[name]


def _checked(text: object, name: str, origin: str) -> str:
    if not isinstance(text, str):
        may_be_a_chat = isinstance(text, list) and name != "content"
        advice = f" For a chat, use {flag('task.messages_field', name)}." if may_be_a_chat else ""
        raise UsageError(f"{origin}: {name!r} must be text, not {text!r:.60}.{advice}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UsageError(f"{origin}: {half} is only half of a character.") from error
    return text
