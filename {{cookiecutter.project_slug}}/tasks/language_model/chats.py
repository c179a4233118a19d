"""Put a chat through its template, and find the assistant's turns in the result.

A template needs no `generation` marks for that. It is rendered once more for each such turn, with
a placeholder for the content, and what stands around the placeholder shows where the turn lies.
"""

import datetime
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tasks.language_model.fields import Record
from tasks.language_model.passages import is_trained
from utils.errors import UsageError
from utils.reading.missing import missing_path
from utils.textfiles import read_blocks

PLAIN_TEMPLATE = Path(__file__).with_name("plain_chat.jinja")
PLACEHOLDER = "73055192468017"  # digits, which no filter of a template changes
# Some templates write today's date, and a run must get the same tokens on any day.
DATE = datetime.datetime(2025, 1, 1)
FILL_IN_THE_DATE = "".join(f"|replace('%{c}', '{DATE.strftime(f'%{c}')}')" for c in "aAbBdmyYHIMSp")
FIXED_CLOCK = "{% macro strftime_now(form) %}{{ form" + FILL_IN_THE_DATE + " }}{% endmacro %}"
WAY_FORWARD = "Give another in --task.chat_template: a .jinja file, or `plain`."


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
        added = [token for token in self.added_tokens if token.strip()]
        longest_first = sorted(added, key=len, reverse=True)
        self.closing = re.compile(rf"\s*({'|'.join(map(re.escape, longest_first))})")

    @cached_property
    def end_of_turn(self) -> int:
        """The id at which an answer stops."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}]
        _, _, after = self._render(chat).partition(PLACEHOLDER)
        return self.added_tokens[self._find_closing(after)[1]]

    def encode_question(self, text: str) -> list[int]:
        """A user's turn, and the opening of the answer."""
        prompt = self._render([{"role": "user", "content": text}], add_generation_prompt=True)
        return self.tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, messages: list[Record], tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids up to the end of the last trained turn, and for each whether it is trained."""
        end = self.tokenizer.convert_ids_to_tokens(self.end_of_turn)
        messages = [each | {"content": each["content"].removesuffix(end)} for each in messages]
        text = self._render(messages, tools)
        self._check_tools_are_written(text, messages, tools)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).T
        # A tokenizer may trim the span of a space to nothing, at the place after it.
        starts = np.minimum(starts, ends - 1)
        trained = np.zeros(len(starts), bool)
        for index, message in enumerate(messages):
            if is_trained(message):
                first, last = self._find_turn(text, messages, index, tools)
                trained |= (ends > first) & (starts < last)
        trained[0] = False  # nothing predicts it
        length = np.flatnonzero(trained)[-1] + 1
        return np.array(encoded["input_ids"][:length]), trained[:length]

    def _check_tools_are_written(self, text: str, messages: list[Record], tools: Any) -> None:
        """Or the model would learn to answer with nothing, or to call what it has not been told."""
        left_out = None
        if tools and text == self._render(messages):
            left_out = "the field 'tools'"
        has_calls = any(each.get("tool_calls") for each in messages)
        if has_calls and "tool_calls" not in self.tokenizer.get_chat_template(tools=tools):
            left_out = "a turn's 'tool_calls'"
        if left_out:
            raise UsageError(
                f"the chat template of {self.name} does not write {left_out}. Give one that does "
                "in --task.chat_template, or write that into the turns' content."
            )

    def _find_turn(
        self, text: str, messages: list[Record], index: int, tools: Any
    ) -> tuple[int, int]:
        """The characters of `text` that the assistant writes in this turn."""
        earlier, later = messages[:index], messages[index + 1 :]
        placeholder = {"role": "assistant", "content": PLACEHOLDER}
        if messages[index].get("tool_calls"):  # a template may refuse a result without its call
            later = []
        parts = self._render([*earlier, placeholder, *later], tools).split(PLACEHOLDER)
        if len(parts) != 2:
            raise self._refusal("it does not write each turn exactly once")
        before, after = parts

        # The model takes over where its prompt ends, which can be ahead of an empty <think>.
        prompt = ""
        if earlier and self._has_generation_prompt:
            prompt = self._render(earlier, tools, add_generation_prompt=True)
        if prompt and text.startswith(prompt):
            start = len(prompt)
        elif text.startswith(before):
            start = len(before.rstrip(" "))  # a space belongs to the word after it
        else:
            raise self._refusal("a turn changes what is written before it")

        if messages[index].get("tool_calls"):
            return start, self._find_end_of_call(text, start, after)
        if not text.endswith(after):
            raise self._refusal("a turn changes what is written after it")
        closing, eos = self._find_closing(after), self.tokenizer.eos_token or ""
        end = len(text) - len(after) + closing.end()
        if closing[1] != eos and text.startswith(eos, end):  # some close the answer, then the turn
            end += len(eos)
        return start, end

    def _find_end_of_call(self, text: str, start: int, after: str) -> int:
        """Only the template knows how it writes a call, so look for the turn's usual end."""
        closing = self._find_closing(after)[1]
        if (place := text.find(closing, start)) < 0:
            raise self._refusal(f"it does not end a call of a tool with {closing}")
        return place + len(closing)

    def _find_closing(self, after: str) -> re.Match[str]:
        closing = self.closing.match(after)
        if not closing or not closing[1]:
            raise self._refusal("no token of its own ends the assistant's turn")
        return closing

    @cached_property
    def _has_generation_prompt(self) -> bool:
        chat = [{"role": "user", "content": "Hello"}]
        return self._render(chat, add_generation_prompt=True) != self._render(chat)

    def _render(
        self, messages: list[Record], tools: Any = None, add_generation_prompt: bool = False
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=FIXED_CLOCK + self.tokenizer.get_chat_template(tools=tools),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"the chat template of {self.name} fails: {error}") from error

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"the turns cannot be told apart in the chat template of {self.name}, because "
            f"{reason}. {WAY_FORWARD}"
        )
