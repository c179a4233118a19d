"""A chat trains exactly what its record says, from any format and under any kind of template."""

import csv
import itertools
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support.texts import chat, tokens, write_lines
from tasks.language_model.answers import Chat
from tasks.language_model.chats import ChatTemplate
from tasks.language_model.messages import in_one_form, read_turn
from tasks.language_model.report import show_sample
from utils.errors import UsageError

QUIRKS = {
    "system": ["first", "before a last question", "never"],
    "thoughts": ["always", "after the last question", "cut from the content", "unknown"],
    "calls": ["as objects", "as text", "with short ids", "the first only"],
    "results": ["plain", "as JSON"],
    "call_end": ["<done>", "</s>"],
    "last_end": ["<done>", "</s>"],
}
TEMPLATE = """
{%- set last = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set last.text = m.content %}{% endfor %}
{%- if tools %}<turn>tools {{ tools | tojson }}<done>{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' %}
    {%- if system == 'first' %}<turn>system {{ m.content | trim }}<done>{% endif %}
  {%- elif m.role == 'user' %}
    {%- set last.question = m.content == last.text %}
    {{- '<turn>user ' }}
    {%- if system == 'before a last question' and loop.last and messages[0].role == 'system' %}
      {{- messages[0].content }}
    {%- endif %}
    {{- m.content }}<done>
  {%- elif m.role == 'tool' %}
    {{- '<turn>tool ' }}{{ m.content if results == 'plain' else m.content | tojson }}<done>
  {%- else %}
    {{- '<turn>assistant ' }}
    {%- if thoughts == 'always' or (thoughts == 'after the last question' and last.question) %}
      {{- '[' ~ m.reasoning_content ~ ']' }}
    {%- endif %}
    {{- m.content.split(CLOSING)[-1] if thoughts == 'cut from the content' else m.content }}
    {%- for call in (m.tool_calls or [])[:1 if calls == 'the first only' else 9] %}
      {%- if calls == 'with short ids' and call.id | length != 9 %}
        {{- raise_exception('bad id') }}
      {%- endif %}
      {%- set given = call.function.arguments %}
      {{- call.function.name + (given if calls == 'as text' else given | tojson) }}
    {%- endfor %}
    {{- call_end if m.tool_calls else last_end if loop.last else '<done>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<turn>assistant ' ~ ('<think>' if thoughts == 'cut from the content' else '') }}
{%- endif %}
"""


def write_template(quirks):
    closing = "'</think>'" if quirks["thoughts"] == "cut from the content" else "''"
    choices = "".join(f"{{%- set {name} = '{value}' %}}" for name, value in quirks.items())
    return choices + TEMPLATE.replace("CLOSING", closing)


@st.composite
def chats(draw):
    """Each piece of text has a mark of its own, which tells its role."""
    numbers, form = itertools.count(), draw(st.sampled_from([None, "inline", "reasoning"]))

    def piece(role):
        return f"{role}{next(numbers)}x" + draw(st.sampled_from(["", " \n", ' "naïve"\n鳥']))

    def answer(content, **more):
        if form == "inline":
            content = f"<think>{piece('THOUGHT')}</think>{content}"
        more |= {form: piece("THOUGHT")} if form == "reasoning" else {}
        return {"role": "assistant", "content": content, **more}

    turns = [{"role": "system", "content": piece("SYSTEM")}] * draw(st.booleans())
    for rounds in draw(st.lists(st.lists(st.integers(1, 2), max_size=2), min_size=1, max_size=3)):
        turns.append({"role": "user", "content": piece("USER")})
        for count in rounds:
            arguments = (json.dumps({"a": piece("CALL")}) for _ in range(count))
            calls = [
                {"id": f"call_{n}", "name": "f", "arguments": a} for n, a in enumerate(arguments)
            ]
            turns.append(answer("", tool_calls=calls))
            turns += [{"role": "tool", "content": piece("RESULT")} for _ in calls]
        turns.append(answer(piece("ANSWER")))
    return turns


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@settings(max_examples=300)
@given(chats(), st.fixed_dictionaries({k: st.sampled_from(v) for k, v in QUIRKS.items()}))
def test_each_piece_is_trained_in_its_role_or_reported(tokenizer, turns, quirks):
    tokenizer.chat_template, record = write_template(quirks), json.dumps(turns)
    messages, tools = in_one_form([read_turn(t, "") for t in turns], [{"name": "f"}], False, "")
    written = Chat(ChatTemplate(tokenizer, "it"), messages, tools)
    samples = written.encode(10_000)

    trained = "".join(tokenizer.decode(ids[mask]) for ids, mask in samples)
    assert not re.search("SYSTEM|USER|RESULT|<turn>", trained) and '\\"a' not in trained
    own = re.findall(r"(?:ANSWER|THOUGHT|CALL)\d+x", record)
    assert all(trained.count(mark) <= 1 for mark in own)
    whole = "".join(tokenizer.decode(ids) for ids, _ in samples)
    missing = {mark for mark in own if mark not in trained}
    missing |= {m for m in re.findall(r"(?:SYSTEM|USER|RESULT)\d+x", record) if m not in whole}
    names = {"SYSTEM": "the system text", "THOUGHT": "thoughts", "CALL": "a call"}
    assert written.losses == {names[mark.rstrip("0123456789x")] for mark in missing}

    can_lose = {"never": "the system text", "unknown": "thoughts", "the first only": "a call"}
    assert written.losses <= {can_lose.get(quirk) for quirk in quirks.values()}
    asked = "<turn>assistant " + "<think>" * (quirks["thoughts"] == "cut from the content")
    for text, spans in written.write(10_000):
        assert all(text[:start].endswith(asked) for start, _ in spans)
        assert all(text[:end].endswith(("<done>", "</s>")) for _, end in spans)
    if "SYSTEM" in record and quirks["system"] == "before a last question":
        assert "SYSTEM" in tokenizer.decode(samples[0][0])


PLAIN = write_template({name: values[0] for name, values in QUIRKS.items()})
ARGUMENTS = [("weigh", {"bin": 2}), ("move", {"shelf": "top", "by": 2}), ("move", {"by": 0.5})]


def tool(name, arguments):
    properties = {key: {"type": "number"} for key in arguments}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def as_transformers(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [*chat("Do it."), {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": '{"ok": 1}'}, {"role": "assistant", "content": "Done."}]
    return {"messages": turns, "tools": [{"type": "function", "function": tool(name, arguments)}]}


def as_openai(name, arguments):
    record = as_transformers(name, arguments)
    ask, call, result, answer = record["messages"]
    call["content"], result["content"] = None, {"ok": 1}
    call["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)
    ask["content"], answer["content"] = ["Do it."], [{"type": "output_text", "value": "Done."}]
    return record


def as_sharegpt(name, arguments):
    values = ["Do it.", json.dumps({"name": name, "arguments": arguments}), '{"ok": 1}', "Done."]
    turns = zip(["human", "function_call", "observation", "gpt"], values, strict=True)
    conversations = [{"from": role, "value": value} for role, value in turns]
    return {"conversations": conversations, "tools": json.dumps([tool(name, arguments)])}


def write_cells(file, records, write=json.dumps):
    with file.open("w", newline="") as opened:
        rows = [[write(value) for value in record.values()] for record in records]
        csv.writer(opened).writerows([records[0].keys(), *rows])


def through_parquet(records):
    return pa.Table.from_pylist(records)


FORMS = {
    "OpenAI.jsonl": (as_openai, write_lines),
    "ShareGPT.json": (as_sharegpt, lambda file, all: file.write_text(json.dumps(all, indent=1))),
    "cells.csv": (as_transformers, write_cells),
    "pandas.csv": (as_transformers, lambda file, all: write_cells(file, all, repr)),
    "padded.parquet": (
        as_transformers,
        lambda file, all: pq.write_table(through_parquet(all), file),
    ),
    "converted.jsonl": (
        as_transformers,
        lambda file, all: write_lines(file, through_parquet(all).to_pylist()),
    ),
}


@pytest.fixture
def read(read_text, chat_model):
    return lambda file, **more: read_text(
        file, tokenizer=str(chat_model), chat_template=PLAIN, context_length=512, **more
    )


@pytest.mark.parametrize("name", FORMS)
def test_a_chat_has_the_same_tokens_from_every_format(read, tmp_path, name):
    form, write = FORMS[name]
    write(tmp_path / name, [form(*each) for each in ARGUMENTS])
    clean = read(write_lines(tmp_path / "a.jsonl", [as_transformers(*each) for each in ARGUMENTS]))
    assert tokens(read(tmp_path / name)) == tokens(clean)
    text = show_sample(clean.splits["train"][0], clean.tokenizer)
    assert re.findall("⟦(.*?)⟧", text) == ['[]weigh{"bin": 2}<done>', "[]Done.<done>"]


def test_a_null_that_a_call_really_has_is_kept(read, tmp_path):
    task = read(write_lines(tmp_path / "a.jsonl", [as_transformers("f", {"a": None})] * 3))
    assert 'f{"a": null}' in task.tokenizer.show(tokens(task))


GOOD, BAD = (chat("Ask.", answer) for answer in ("good", "bad"))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Ask.", "chosen": "good", "rejected": "bad"},
        {"prompt": "Ask.", "chosen": GOOD, "rejected": BAD},
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"messages": GOOD[:1], "chosen": GOOD[1], "rejected": BAD[1]},
        {"messages": GOOD, "chosen": GOOD, "rejected": BAD},
        {"chosen": GOOD, "rejected": BAD},
        {"prompt": chat("Hi", "earlier", "Ask."), "chosen": GOOD[1:], "rejected": BAD[1:]},
    ],
)
def test_of_preference_pairs_only_the_chosen_answer_is_trained(read, tmp_path, caplog, record):
    task = read(write_lines(tmp_path / "a.jsonl", [record] * 3))
    text = show_sample(task.splits["train"][0], task.tokenizer)
    assert (
        re.fullmatch(r"[^⟦]*Ask\.[^⟦]*⟦(\[\])?good(<done>|</s>)⟧", text) and text.count("Ask") == 1
    )
    assert "`preference` example" in caplog.text


@pytest.mark.parametrize("marks", [(True, False), (1, 0), ("TRUE", "FALSE")])
def test_answers_that_are_marked_false_stop_the_run(read, tmp_path, marks):
    records = [{"messages": GOOD, "label": marks[0]}, {"messages": BAD, "label": marks[1]}] * 3
    file = write_lines(tmp_path / "a.jsonl", records)
    with pytest.raises(UsageError, match=r"(?s)3 records.*`preference`.*label_field label.*none"):
        tokens(read(file))
    for field, trains_bad in {"label": False, "none": True}.items():
        task = read(file, label_field=field)
        assert ("bad" in task.tokenizer.show(tokens(task))) == trains_bad
    tokens(read(write_lines(file, [*records, {"messages": GOOD, "label": 2}])))  # so it is a class


def test_a_records_own_keys_are_followed_or_stop_the_run(read_text, chat_model, tmp_path):
    def read(**record):
        template = "{{ persona }}" + PLAIN
        data = write_lines(tmp_path / "a.jsonl", [record] * 3)
        task = read_text(data, model=str(chat_model), chat_template=template, context_length=128)
        return show_sample(task.splits["train"][0], task.tokenizer)

    assert read(messages=GOOD, chat_template_kwargs={"persona": "Pirate"}).startswith("Pirate")
    assert read(messages=[BAD[0], BAD[1] | {"train": False, "id": "x1"}, *GOOD]).count("⟦") == 1
    with pytest.raises(UsageError, match="'chat_template_kwargs' in 3"):
        read(messages=GOOD, chat_template_kwargs={"style": "Pirate"})
    with pytest.raises(UsageError, match="'function_calls' in 3"):
        read(messages=[GOOD[0], {"role": "assistant", "content": None, "function_calls": "go()"}])


def test_generation_stops_at_the_end_of_a_call(tokenizer):
    quirks = {name: values[0] for name, values in QUIRKS.items()} | {"call_end": "</s>"}
    tokenizer.chat_template = write_template(quirks)
    assert tokenizer.convert_ids_to_tokens(ChatTemplate(tokenizer, "it").ends) == ["<done>", "</s>"]
