"""Put each answer of a chat after the prompt that it would be asked with, and check the result.

An answer is what the template writes for the chat up to it, beyond that prompt. So nothing of
another role is trained. Answers share a sample as long as each prompt begins with the text so far.
"""

import itertools
import json
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tasks.language_model.chats import PLACEHOLDER, THINKING, ChatTemplate, Encoded
from tasks.language_model.messages import THOUGHT, THOUGHTS, has_thoughts, is_trained
from utils.errors import UsageError
from utils.files import short_hash
from utils.reading.records import Record

EMPTY_THOUGHT = re.compile(r"^\s*(<think>\s*)?(</think>)?\s*")
WORD = re.compile(r"(?<![/<\w])\w+")  # but no tag, and no switch such as /no_think
UNIT = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
OTHER_KEY = re.compile(r"\w*(thought|reasoning|analysis|calls|function|tools|kwargs)s?|refusal")
BEYOND_THE_CONTEXT = "answers that begin beyond task.context_length"
CONTENTS = {"user": "a user's turn", "tool": "a tool's result", "assistant": "an answer"}


def characters_kept(context: int) -> int:
    """Before and after the start of an answer. More would not fit, and is costly to tokenise."""
    return max(1 << 16, 32 * context)


@dataclass
class Chat:
    template: ChatTemplate
    messages: list[Record]
    tools: Any
    options: Record = field(default_factory=dict)
    """The record's own variables for the template."""
    losses: set[str] = field(default_factory=set)
    """What of the record is in no sample."""

    def __post_init__(self) -> None:
        self.variables = (THINKING if any(map(has_thoughts, self.messages)) else {}) | self.options

    def encode(self, context: int) -> list[Encoded]:
        try:
            texts = self.write(context)
        except UsageError as error:
            self.losses = {f"the whole chat ({error.__cause__ or error!s:.120})"}
            return []
        samples, room = [], characters_kept(context)
        for text, spans in texts:
            cut = max(0, spans[0][0] - room)
            spans = [(start - cut, end - cut) for start, end in spans]
            samples.append(self.template.encode(text[cut : cut + 2 * room], spans))
        return samples

    def write(self, context: int) -> list[tuple[str, list[tuple[int, int]]]]:
        """Each sample's text, and the spans of its answers."""
        messages = list(map(self._fit, self.messages))
        roles = [message["role"] for message in messages]
        first = roles.index("user") if "user" in roles else 0  # no prompt asks for a greeting
        texts: list[tuple[str, list[tuple[int, int]]]] = []
        beside = {"role": "", "tools": self.tools, "chat_template_kwargs": [*self.options.values()]}
        checked, sure_to_fit = 0, context
        for index in (i for i in range(first + 1, len(messages)) if is_trained(messages[i])):
            prompt = self._render(messages[:index], asks=True)
            if texts and len(prompt) > sure_to_fit:
                room = context - len(self.template.tokenize(prompt[: characters_kept(context)]))
                if room <= 0:
                    self.losses.add(BEYOND_THE_CONTEXT)
                    break
                sure_to_fit = len(prompt) + room
            answer = self._write_answer(prompt, messages[: index + 1])
            asked = [m for m in messages[checked:index] if m["role"] != "assistant"]
            self._check([*asked, beside], prompt)
            self._check([messages[index]], answer)
            checked = index

            spans = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
            texts.append((prompt + answer, [*spans, (len(prompt), len(prompt + answer))]))
        if not texts:
            raise UsageError("no answer follows a question")
        return texts

    def _render(self, messages: list[Record], asks: bool = False) -> str:
        return self.template.render(messages, self.tools, asks, **self.variables)

    def _fit(self, message: Record) -> Record:
        """In the form that this template takes."""
        template, message = self.template, self.template.without_end(message)
        thought = message.get(THOUGHTS[0])
        inline = message["role"] == "assistant" and THOUGHT.match(message["content"])
        if inline and not thought and template.takes_thoughts:
            thought, message["content"] = inline[1].strip(), message["content"][inline.end() :]
        if thought and not template.takes_thoughts and template.knows_think_tags:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
            del message[THOUGHTS[0]]
        elif thought:
            message |= dict.fromkeys(THOUGHTS, thought)

        if "tool_call_id" in message:
            message["tool_call_id"] = self._fit_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(self._fit_call, calls))
        return message

    def _fit_call(self, call: Record) -> Record:
        function = dict(call["function"])
        if self.template.wants_arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return call | {"id": self._fit_id(call["id"]), "function": function}

    def _fit_id(self, given: Any) -> Any:
        is_refused = self.template.wants_short_ids and len(str(given)) != 9
        return short_hash(given)[:9] if is_refused else given

    def _write_answer(self, prompt: str, messages: list[Record]) -> str:
        """For the last of the messages, through the token that ends it."""
        text, content = self._render(messages), messages[-1]["content"]
        goes_on = text.startswith(prompt)
        answer = text[len(prompt) :] if goes_on else self._find_answer(messages)

        # Some templates cut all thoughts, though their prompt opens one.
        inline, is_open = THOUGHT.match(content), prompt.rstrip().endswith("<think>")
        is_cut = inline and not _is_in(content, answer)
        if is_cut or (is_open and not goes_on and "</think>" not in answer):
            thought = inline[0] if inline else "\n</think>\n\n"
            if is_open and inline:
                thought = re.sub(r"^\s*<think>\s*", "", thought)
            answer = thought + EMPTY_THOUGHT.sub("", answer)

        answer = answer.removesuffix(self.template.trailer).rstrip()
        if not answer.endswith(self.template.endings):
            raise UsageError("no token of its own ends an answer")
        return answer

    def _find_answer(self, messages: list[Record]) -> str:
        """If the template writes the prompt in another way, compare what follows its last turn."""
        *earlier, last, answer = messages
        marked = [*earlier, last | {"content": last["content"] + PLACEHOLDER}]
        texts = self._render(marked, asks=True), self._render([*marked, answer])
        asked, answered = (UNIT.findall(text.rpartition(PLACEHOLDER)[2]) for text in texts)
        shared = sum(itertools.takewhile(bool, map(operator.eq, asked, answered)))
        only_asked = [unit for unit in asked[shared:] if unit[0] == "<"]
        opens_later = bool(only_asked) and only_asked[-1] in answered[shared:]
        if opens_later or any(PLACEHOLDER not in text for text in texts):
            raise UsageError("an answer does not follow its prompt")
        return "".join(answered[shared:])

    def _check(self, messages: list[Record], text: str) -> None:
        for message in messages:
            self.losses |= {name for name, piece in _pieces(message) if not _is_in(piece, text)}


def _pieces(message: Record) -> Iterator[tuple[str, str]]:
    content, thought = message.get("content") or "", message.get(THOUGHTS[0])
    yield CONTENTS.get(message["role"], "the system text"), content
    if thought:  # with what follows, as a short one may recur there
        yield "thoughts", f"{thought} {content}"
    for call in message.get("tool_calls", []):
        function = call["function"]
        yield from (("a call", leaf) for leaf in _leaves([function["name"], function["arguments"]]))
    yield from (("the tools", tool["function"]["name"]) for tool in message.get("tools") or [])
    for key in filter(OTHER_KEY.fullmatch, message.keys() - {*THOUGHTS, "tool_calls", "tools"}):
        yield from ((repr(key), leaf) for leaf in _leaves(message[key]))


def _leaves(value: Any) -> Iterator[str]:
    """Templates spell true and null in their own ways."""
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif not isinstance(value, bool | None):
        yield str(value)


def _is_in(piece: str, text: str) -> bool:
    """A template may trim or escape it, so it is enough if its words are there in order."""
    if piece in text or json.dumps(piece)[1:-1] in text:
        return True
    place = 0
    for word in WORD.finditer(piece):
        if (place := text.find(word[0], place)) < 0:
            return False
        place += len(word[0])
    return True
