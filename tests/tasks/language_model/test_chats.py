"""What of a chat is trained, under templates of every usual shape."""

import logging
from functools import partial

import pytest

from support.texts import CHAT_TEMPLATE, chat, label_by_hand, tokens, unequal_chats, write_lines
from tasks.language_model.chats import ChatTemplate
from tasks.language_model.report import show_sample
from utils.errors import UsageError

TWO_ANSWERS = chat("hi", "one", "and", "two")
LOOP = "{% for turn in messages %}BODY{% endfor %}"
ASK = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"


@pytest.fixture
def read_chats(read_text, chat_model, tmp_path):
    def read_chats(*records, **settings):
        data = write_lines(tmp_path / "chats.jsonl", records * 10)
        return read_text(data, **{"model": str(chat_model), "context_length": 128, **settings})

    return read_chats


def shown(task, number=0):
    return show_sample(task.splits["train"][number], task.tokenizer)


def test_each_answer_counts_with_its_end_and_nothing_else(read_chats):
    records = [*unequal_chats(5), {"messages": chat("assistant\n", "", "a <turn>", "naïve 鳥")}]
    task = read_chats(*records)
    train = task.splits["train"]
    for number, (inputs, targets) in zip(train.records.numbers[:6], train, strict=False):
        ids, labels = label_by_hand(task.tokenizer.inner, records[number % 6]["messages"])
        assert inputs.tolist() == ids[:-2] and targets.tolist() == labels[1:-1]


TEMPLATES = {
    "with marks": (
        LOOP.replace(
            "BODY",
            "{% if turn.role == 'user' %}Q:{{ turn.content }}A:{% else %}"
            "{% generation %}{{ turn.content }}</s>{% endgeneration %}{% endif %}",
        ),
        "Q:hiA:⟦one</s>⟧Q:andA:⟦two</s>⟧",
    ),
    "no header for the answer": (
        LOOP.replace(
            "BODY",
            "{% if turn.role == 'user' %}[{{ turn.content }}]"
            "{% else %} {{ turn.content | trim }} </s>{% endif %}",
        ),
        "[hi]⟦ one </s>⟧[and]⟦ two </s>⟧",
    ),
    "thoughts in the last turn only": (
        LOOP.replace(
            "BODY",
            "<turn>{{ turn.role }}:{% if loop.last and turn.role == 'assistant' %}(hm){% endif %}"
            "{{ turn.content }}<done>",
        )
        + ASK,
        "<turn>user:hi<done><turn>assistant:⟦(hm)one<done>⟧",
    ),
    "today's date": (
        "{{ strftime_now('%d %b %Y') }}" + LOOP.replace("BODY", "|{{ turn.content }}<done>"),
        "01 Jan 2025|hi<done>⟦|one<done>⟧|and<done>⟦|two<done>⟧",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_turns_are_found_in_any_template(read_chats, name):
    template, expected = TEMPLATES[name]
    assert shown(read_chats({"messages": TWO_ANSWERS}, chat_template=template)) == expected


def test_a_template_that_ends_no_answer_is_refused(read_chats):
    template = LOOP.replace("BODY", "{{ turn.content }}\n")
    with pytest.raises(UsageError, match=r"told apart .* task\.chat_template, .*no token of its"):
        shown(read_chats({"messages": TWO_ANSWERS}, chat_template=template))


def test_without_a_template_there_is_a_way_forward(read_chats, hf_model, tmp_path):
    record, base = {"messages": chat("hi", "one")}, {"model": str(hf_model), "context_length": 32}
    with pytest.raises(UsageError, match=r"has none.*--task\.chat_template plain"):
        shown(read_chats(record, **base))
    with pytest.raises(UsageError, match=r"bytes and characters have none.*--task\.model"):
        shown(read_chats(record, model="gpt"))
    plain = shown(read_chats(record, chat_template="plain", **base))
    assert plain == "<s>User:\nhi\n\nAssistant:\n⟦one</s>⟧"
    (file := tmp_path / "mine.jinja").write_text(CHAT_TEMPLATE)
    assert read_chats(record, chat_template=str(file)).settings.chat_template == CHAT_TEMPLATE


def test_every_way_to_write_a_chat_gives_the_same_tokens(read_chats):
    expected = tokens(read_chats({"messages": chat("hi", "one")}))
    sharegpt = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "one"}]
    assert tokens(read_chats({"conversations": sharegpt})) == expected
    in_parts = chat([{"type": "text", "text": "hi"}], "one<done>", "unanswered")
    assert tokens(read_chats({"talk": in_parts}, messages_field="talk")) == expected
    pair = {"prompt": "hi", "completion": "one"}
    assert tokens(read_chats(pair, pairs_as_chats=True)) == expected


def test_a_turn_of_weight_zero_is_not_trained(read_chats):
    messages = chat("hi", "one", "and", "two")
    messages[1]["weight"] = 0
    text = shown(read_chats({"messages": messages}))
    assert text.count("⟦") == 1 and text.endswith("⟦two<done>⟧")


def test_a_call_of_a_tool_is_trained_and_its_result_is_not(read_chats):
    body = (
        "<turn>{{ turn.role }}:{{ turn.content }}"
        "{% for call in turn.tool_calls or [] %}{{ call.function.name }}(){% endfor %}<done>"
    )
    template = "{{ tools[0].function.name if tools }}" + LOOP.replace("BODY", body) + ASK
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "three"},
    ]
    task = read_chats({"messages": messages, "tools": [{"name": "add"}]}, chat_template=template)
    assert shown(task) == (
        "add<turn>user:hi<done><turn>assistant:⟦add()<done>⟧"
        "<turn>tool:3<done><turn>assistant:⟦three<done>⟧"
    )


CALL = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": "seven"}}]}


@pytest.mark.parametrize(
    ("lost", "record"),
    [
        ("the tools", {"messages": chat("x", "y"), "tools": [{"name": "add"}]}),
        ("a call", {"messages": [*chat("x"), CALL]}),
        ("thoughts", {"messages": [*chat("x"), {**chat("", "y")[1], "thinking": "y"}]}),
        ("the system text", {"messages": chat("x", "y"), "system": "Be brief."}),
    ],
)
def test_what_the_template_would_lose_stops_the_run(read_chats, lost, record):
    template = CHAT_TEMPLATE.replace("in messages", "in messages if turn.role != 'system'")
    read = partial(read_chats, {"messages": TWO_ANSWERS}, record, chat_template=template)
    with pytest.raises(UsageError, match=rf"(?s)of 20 chats.*{lost} in 10, .*line 2.*drop.*keep"):
        shown(read())
    for choice, count in {"drop": 10, "keep": 20}.items():
        assert sum(map(len, read(lossy_chats=choice).splits.values())) == count


def test_a_new_run_is_warned_off_the_first_rules(read_chats):
    with pytest.raises(UsageError, match=r"--task\.reading_rules 3"):
        shown(read_chats({"messages": [*chat("x"), CALL]}, reading_rules=2))


def test_a_prompt_and_a_completion_of_turns_are_one_chat(read_chats):
    expected = tokens(read_chats({"messages": TWO_ANSWERS}))
    assert (
        tokens(read_chats({"prompt": TWO_ANSWERS[:3], "completion": TWO_ANSWERS[3:]})) == expected
    )


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ("hello", "must be a list of turns"),
        ([{"role": "robot", "content": "a"}], "turn 1: the role 'robot'"),
        (chat("a", None), "turn 2: 'content' must be text"),
        (chat([{"type": "image"}], "a"), "turn 1: 'content' must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_named_with_its_line(read_chats, messages, words):
    with pytest.raises(UsageError, match=rf"chats\.jsonl, line 2.*{words}"):
        shown(read_chats({"messages": TWO_ANSWERS}, {"messages": messages}))


def test_a_chat_that_the_template_rejects_is_named_with_its_line(read_chats):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    system = [{"role": "system", "content": "a"}, *TWO_ANSWERS]
    records = {"messages": TWO_ANSWERS}, {"messages": system}
    with pytest.raises(UsageError, match=r"\(no system\) in 10, .*chats\.jsonl, line 2"):
        shown(read_chats(*records, chat_template=strict + CHAT_TEMPLATE))


def test_what_is_dropped_or_cut_is_counted(read_chats, caplog):
    caplog.set_level(logging.INFO)
    long = chat("the cat " * 40, "a dog " * 40)
    records = {"messages": long}, {"messages": chat("hi")}
    with pytest.raises(UsageError, match=r"(?s)10 of 20 chats have no turn.*as_is dropped"):
        shown(read_chats(*records))
    task = read_chats(*records, context_length=32, as_is=["dropped"])
    inputs, targets = task.splits["train"][0]
    assert len(inputs) == 32 and (targets != -100).sum() == 9
    length = len(label_by_hand(task.tokenizer.inner, long)[0]) - 1
    assert (
        f"9 of 9 train chats are cut to fit task.context_length 32, and lose {9 * (length - 33)}"
        in caplog.text
    )
    assert "20 record(s) of chats, 10 dropped" in caplog.text
    assert "chats.jsonl, line 2" in caplog.text


def test_the_cost_of_a_chat_follows_what_is_kept(read_chats, monkeypatch, caplog):
    sizes, render = [], ChatTemplate.render

    def counting(self, messages, *arguments, **options):
        sizes.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    short, long = (shown(read_chats({"messages": chat(*"ab" * n)})) for n in (20, 2000))
    assert short == long and max(sizes) < 20
    assert "Left out of 10 chat(s): answers that begin beyond" in caplog.text


@pytest.mark.parametrize("as_chats", [False, True])
def test_of_a_huge_prompt_only_the_end_is_tokenised(read_chats, as_chats):
    tasks = [
        read_chats({"prompt": "the cat " * n, "completion": "a dog"}, pairs_as_chats=as_chats)
        for n in (200, 100_000)
    ]
    assert shown(tasks[0]) == shown(tasks[1]) and len(tokens(tasks[1])) < 10 * 70_000
