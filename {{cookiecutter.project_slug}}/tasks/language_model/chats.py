"""A tokenizer's chat template: render chats with it, and find out by trial what it takes."""

import contextlib
import datetime
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tasks.language_model.messages import THOUGHTS
from utils.errors import UsageError
from utils.reading.missing import missing_path
from utils.reading.records import Record
from utils.textfiles import read_blocks

PLAIN_TEMPLATE = Path(__file__).with_name("plain_chat.jinja")
PLACEHOLDER = "73055192468017"  # digits, which no filter of a template changes
# Some templates write today's date, and a run must get the same tokens on any day.
DATE = datetime.datetime(2025, 1, 1)
FILL_IN_THE_DATE = "".join(f"|replace('%{c}', '{DATE.strftime(f'%{c}')}')" for c in "aAbBdmyYHIMSp")
FIXED_CLOCK = "{% macro strftime_now(form) %}{{ form" + FILL_IN_THE_DATE + " }}{% endmacro %}"
THINKING: Record = {"enable_thinking": True, "thinking": True}  # the switch has two usual names
QUESTION = {"role": "user", "content": "Hello"}

Encoded = tuple[np.ndarray, np.ndarray]
"""Ids, and for each whether it is trained."""


def read_template(source: str) -> str:
    """From `plain`, a file, or the template's own text, which is what a run saves."""
    if "{{" in source or "{%" in source:
        return source
    file = PLAIN_TEMPLATE if source == "plain" else Path(source).expanduser()
    if not file.is_file():
        raise missing_path("task.chat_template", file)
    return "".join(read_blocks(file))


class ChatTemplate:
    def __init__(self, tokenizer: Any, name: str) -> None:
        """`tokenizer` is one of transformers."""
        if not tokenizer.chat_template:
            raise UsageError(
                f"chats need a chat template, and the tokenizer {name} has none. Take the model's "
                "chat or instruct version, or add --task.chat_template plain, or a .jinja file."
            )
        if not tokenizer.is_fast:
            raise UsageError(f"chats need a tokenizer with a tokenizer.json, and {name} has none.")
        self.tokenizer, self.name = tokenizer, name
        self.identity = [tokenizer.chat_template, tokenizer.special_tokens_map]
        self.added_tokens = tokenizer.get_added_vocab()
        self.endings = tuple(token for token in self.added_tokens if token.strip())
        longest_first = sorted(self.endings, key=len, reverse=True)
        self.closing = re.compile(rf"\s*({'|'.join(map(re.escape, longest_first))})")
        self.knows_think_tags = "</think>" in str(tokenizer.chat_template)

    @cached_property
    def end_of_turn(self) -> int:
        """The id at which an answer stops."""
        return self.added_tokens[self.find_closing(self._after_an_answer)[1]]

    @cached_property
    def ends(self) -> list[int]:
        """Also that at which a call stops, which may be another."""
        call = self._try(_call({})).removesuffix(self.trailer).rstrip()
        of_a_call = [self.added_tokens[token] for token in self.endings if call.endswith(token)]
        return [self.end_of_turn, *of_a_call]

    @cached_property
    def trailer(self) -> str:
        """What follows the last answer's end, and is not the model's to write."""
        rest = self._after_an_answer[self.find_closing(self._after_an_answer).end() :]
        # Some close the answer, and then the turn.
        return rest.removeprefix(self.tokenizer.eos_token or "")

    @cached_property
    def _after_an_answer(self) -> str:
        answer = {"role": "assistant", "content": PLACEHOLDER}
        return self.render([QUESTION, answer]).partition(PLACEHOLDER)[2]

    @cached_property
    def takes_thoughts(self) -> bool:
        """In a field of their own."""
        return PLACEHOLDER in self._try({"content": "Hi"} | dict.fromkeys(THOUGHTS, PLACEHOLDER))

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Some fail on an object, or would write it as Python does."""
        as_object, as_text = self._try(_call({"a": 1})), self._try(_call('{"a": 1}'))
        return '{"a": 1}' in as_text and (not as_object or "{'a': 1}" in as_object)

    @cached_property
    def wants_short_ids(self) -> bool:
        """Some demand nine digits or letters for a call."""
        return bool(self._try(_call({}))) and not self._try(_call({}, "call_1"))

    def _try(self, answer: Record) -> str:
        """Empty if the template refuses it."""
        with contextlib.suppress(UsageError):
            return self.render([QUESTION, {"role": "assistant", **answer}], **THINKING)
        return ""

    def encode_question(self, text: str, thinks: bool = False) -> list[int]:
        """A user's turn, and the opening of the answer."""
        question = [{"role": "user", "content": text}]
        return self.tokenize(self.render(question, asks=True, **(THINKING if thinks else {})))

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, text: str, spans: list[tuple[int, int]]) -> Encoded:
        """The ids up to the last span's end, and for each whether it lies in a span."""
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).T
        # A tokenizer may trim the span of a space to nothing, at the place after it.
        starts = np.minimum(starts, ends - 1)
        trained = np.zeros(len(starts), bool)
        for first, last in spans:
            trained |= (ends > first) & (starts < last)
        trained[0] = False  # nothing predicts it
        length = np.flatnonzero(trained)[-1] + 1
        return np.array(encoded["input_ids"][:length]), trained[:length]

    def without_end(self, message: Record) -> Record:
        """Some data has the token that ends a turn in its content."""
        end = self.tokenizer.convert_ids_to_tokens(self.end_of_turn)
        return message | {"content": message["content"].removesuffix(end)}

    def find_closing(self, after: str) -> re.Match[str]:
        closing = self.closing.match(after)
        if not closing or not closing[1]:
            raise self.refusal("no token of its own ends the assistant's turn")
        return closing

    def render(
        self, messages: list[Record], tools: Any = None, asks: bool = False, **options: Any
    ) -> str:
        """`asks` adds the generation prompt. `options` are variables for the template."""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=asks,
                chat_template=FIXED_CLOCK + self.tokenizer.get_chat_template(tools=tools),
                **options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"the chat template of {self.name} fails: {error}") from error

    def refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"the turns cannot be told apart in the chat template of {self.name}, because "
            f"{reason}. Give another in --task.chat_template: a .jinja file, or `plain`."
        )


def _call(arguments: Record | str, identifier: str = "000000001") -> Record:
    function = {"name": "f", "arguments": arguments}
    call = {"id": identifier, "type": "function", "function": function}
    return {"content": "", "tool_calls": [call]}
