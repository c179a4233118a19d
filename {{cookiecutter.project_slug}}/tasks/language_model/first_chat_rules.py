"""How runs of reading rules 1 and 2 find the assistant's turns. New runs use answers.py."""

from typing import Any

from tasks.language_model.chats import PLACEHOLDER, QUESTION, ChatTemplate, Encoded
from tasks.language_model.messages import is_trained
from utils.reading.records import Record


def encode_whole_chat(template: ChatTemplate, messages: list[Record], tools: Any) -> Encoded:
    messages = list(map(template.without_end, messages))
    text = template.render(messages, tools)
    answers = [index for index, message in enumerate(messages) if is_trained(message)]
    return template.encode(text, [_find_turn(template, text, messages, i, tools) for i in answers])


def _find_turn(
    template: ChatTemplate, text: str, messages: list[Record], index: int, tools: Any
) -> tuple[int, int]:
    """By what stands around a placeholder for its content."""
    earlier, is_a_call = messages[:index], messages[index].get("tool_calls")
    later = [] if is_a_call else messages[index + 1 :]
    placeholder = {"role": "assistant", "content": PLACEHOLDER}
    before, _, after = template.render([*earlier, placeholder, *later], tools).partition(
        PLACEHOLDER
    )
    can_ask = earlier and template.render([QUESTION], asks=True) != template.render([QUESTION])
    prompt = template.render(earlier, tools, asks=True) if can_ask else ""
    start = len(prompt if prompt and text.startswith(prompt) else before.rstrip(" "))

    closing, eos = template.find_closing(after), template.tokenizer.eos_token or ""
    if not (closing[1] in text[start:] if is_a_call else text.endswith(after)):
        raise template.refusal("a turn changes what is written after it")
    if is_a_call:
        return start, text.index(closing[1], start) + len(closing[1])
    end = len(text) - len(after) + closing.end()
    return start, end + len(eos) * (closing[1] != eos and text.startswith(eos, end))
