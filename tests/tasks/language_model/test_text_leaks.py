"""No held-out text is trained on, and no text that an answer needs goes unread."""

import shlex
import shutil
from functools import partial

import pytest

from support.projects import TEMPLATE, script
from support.texts import TINY_GPT, chat, prose, tokens, write_lines
from tasks.language_model.report import show_sample
from utils.errors import UsageError


def documents(numbers, **fields):
    return [{"text": f"Text number {n}.", **fields} for n in numbers]


def pairs(numbers, **fields):
    return [{"prompt": f"Double {n}.", "completion": f"{2 * n}", **fields} for n in numbers]


def texts(task, split):
    """Each record, as the model gets it."""
    data = task.splits[split]
    if data.corpus.kind == "text":
        return [part for part in bytes(data.read(0, 10**9).tolist()).split(b"\xff") if part]
    return [bytes(inputs.tolist()) for inputs, _ in data]


@pytest.fixture
def read(read_text):
    def read(data, **settings):
        task = read_text(data, **{"overlap": "auto", "context_length": 32, **settings})
        task.build_dataset("train")
        return task

    return read


def advice(error, words):
    """As settings."""
    line = next(line for line in str(error.value).splitlines()[1:] if words in line)
    words = shlex.split(line[line.index(": --task.") + 2 :])
    flags = zip((word.removeprefix("--task.") for word in words[::2]), words[1::2], strict=True)
    return {name: value.split(",") if name == "as_is" else value for name, value in flags}


@pytest.mark.parametrize("make", [documents, pairs])
@pytest.mark.parametrize("most", [10_000, 100])
def test_new_records_bring_no_old_one_into_validation(read, tmp_path, make, most):
    def split(records):
        task = read(write_lines(tmp_path / "a.jsonl", records), max_val_tokens=most)
        train, val = texts(task, "train"), texts(task, "val")
        assert len(train + val) == len(records) and not set(train) & set(val)
        assert 0 < len(val) < 0.2 * len(records) and len(b"".join(val)) <= most
        return set(train), set(val)

    trained, _ = split(make(range(200)))
    assert not trained & split(make([*range(200, 230), *reversed(range(200))]))[1]
    if most > 100:
        split(make([*range(100)] * 3))


def test_windows_leave_out_the_held_out_documents(read, tmp_path):
    task = read(write_lines(tmp_path / "a.jsonl", documents(range(200))))
    train, text = task.splits["train"], b"\xff".join(texts(task, "train"))
    for index in range(0, len(train) - 1, 7):
        assert bytes(train[index][0].tolist()) == text[index : index + 32]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_tiny_set_gets_a_validation_record(read, tmp_path, count):
    task = read(write_lines(tmp_path / "a.jsonl", pairs(range(count))))
    assert len(task.splits["train"]) and len(task.splits["val"])


def test_each_long_file_keeps_its_end(read, tmp_path):
    books = [prose(4000, seed).encode() for seed in range(3)]
    for number, book in enumerate(books):
        (tmp_path / f"{number}.txt").write_bytes(book)
    ends = texts(read(tmp_path), "val")
    assert all(book.endswith(end) for book, end in zip(books, ends, strict=True))
    assert [len(end) for end in ends] == pytest.approx([len(b) / 10 for b in books], abs=2)


@pytest.mark.parametrize("make", [documents, pairs])
def test_a_few_copies_are_left_out_and_many_stop_the_run(read, tmp_path, caplog, make):
    data = write_lines(tmp_path / "a.jsonl", make(range(100)))
    val = str(write_lines(tmp_path / "b.jsonl", make(range(98, 140))))
    assert len(texts(read(data, val_data=val), "train")) == 98 and "2 of the 42" in caplog.text
    write_lines(tmp_path / "b.jsonl", make(range(80, 120)))
    with pytest.raises(UsageError, match=r"20 of the 40 val records.*drop.*keep"):
        read(data, val_data=val)
    assert len(texts(read(data, val_data=val, overlap="drop"), "train")) == 80
    assert len(texts(read(data, val_data=val, overlap="keep"), "train")) == 100


def test_a_mixture_does_not_train_on_another_corpuss_val_data(read, tmp_path):
    first, second = (write_lines(tmp_path / f"{n}.jsonl", pairs(range(n, n + 50))) for n in (0, 50))
    mixture = {str(first): {"weight": 1, "val_data": str(second)}, str(second): 1}
    with pytest.raises(UsageError, match=r"val records of .*50\.jsonl have a copy"):
        read(None, mixture=mixture)


def test_a_running_text_that_repeats_itself(read, tmp_path):
    (file := tmp_path / "a.txt").write_text(prose(2000) * 2)
    with pytest.raises(UsageError, match="100% of the val passages"):
        read(file)
    file.write_text("".join(prose(60) + prose(200, seed) for seed in range(1, 21)))
    read(file)


def test_a_split_field_is_followed(read, tmp_path):
    records = pairs(range(30), Split="train") + pairs([30], Split="dev") + pairs([31], Split="test")
    data = write_lines(tmp_path / "a.jsonl", records)
    assert [texts(read(data), s) for s in ("val", "test")] == [[b"Double 30.60"], [b"Double 31.62"]]
    assert "test" not in read(data, split_field="none").splits


@pytest.mark.parametrize(
    ("name", "values"), [("partition", ("train", "eval")), ("is_valid", (False, True))]
)
def test_a_split_field_of_another_name(read, tmp_path, name, values):
    records = pairs(range(30), **{name: values[0]}) + pairs([30], **{name: values[1]})
    data = write_lines(tmp_path / "a.jsonl", records)
    with pytest.raises(UsageError, match="looks like a split") as error:
        read(data)
    assert texts(read(data, **advice(error, "follow")), "val") == [b"Double 30.60"]
    assert len(texts(read(data, **advice(error, "as it is")), "val")) > 1
    with pytest.raises(UsageError, match=r"no record .* has the field 'part'"):
        read(data, split_field="part")
    with pytest.raises(UsageError, match="make each value train, val or test"):
        read(write_lines(data, pairs(range(9), split=0) + pairs([9], split=1)))


@pytest.mark.parametrize(
    ("names", "data"),
    [
        (["wiki_train_set.jsonl", "wiki_validation_set.jsonl"], ""),
        (["wiki.jsonl", "wiki_validation_set.jsonl"], ""),
        (["trainset.jsonl", "devset.jsonl"], ""),
        (["train.jsonl", "eval.jsonl"], "train.jsonl"),
        (["training-1.jsonl", "news.heldout-1.jsonl"], ""),
        (["wiki.train.jsonl", "wiki.valid.jsonl"], "wiki.train.jsonl"),
    ],
)
def test_a_file_that_is_named_for_validation_is_held_out(read, tmp_path, names, data):
    for name in names:
        write_lines(tmp_path / name, [{"text": f"{name} {n}"} for n in range(5)])
    task = read(tmp_path / data)
    assert names[1].encode() not in bytes(tokens(task)) and len(texts(task, "val")) == 5


def test_a_folder_of_nothing_but_held_out_files(read, tmp_path):
    write_lines(tmp_path / "test.jsonl", pairs(range(20)))
    with pytest.raises(UsageError, match="by its name is to be held out") as error:
        read(tmp_path)
    assert len(read(tmp_path, **advice(error, "as it is")).splits["train"]) > 10


def test_stray_metadata_does_not_replace_a_folder_of_texts(read, tmp_path):
    for name in [*map(str, range(30)), "Turing_test"]:
        (tmp_path / f"{name}.txt").write_text(f"The story of {name}.")
    assert len(read(tmp_path).splits["train"].corpus.files) == 31
    write_lines(tmp_path / "metadata.jsonl", documents(range(50)))
    with pytest.raises(UsageError, match="two kinds of files") as error:
        read(tmp_path)
    assert b"The story" in bytes(tokens(read(tmp_path, **advice(error, "31 like"))))
    assert b"Text number" in bytes(tokens(read(tmp_path, **advice(error, "metadata"))))


@pytest.mark.parametrize(
    "named", [{}, {"prompt_field": "instruction", "completion_field": "output"}]
)
def test_alpacas_input_is_in_the_prompt(read, tmp_path, named):
    records = [{"instruction": "Double.", "input": f"{n} ", "output": f"{2 * n}"} for n in range(9)]
    data = write_lines(tmp_path / "a.jsonl", [*records, {"instruction": "Greet.", "output": "Hi"}])
    task = read(data, **named)
    assert {b"Double.\n\n4 8", b"Greet.Hi"} < {*texts(task, "train"), *texts(task, "val")}
    assert b"4 8" not in bytes(tokens(read(data, as_is=["fields"], **named)))


def test_another_field_that_an_answer_may_need_stops_the_run(read, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", pairs(range(20), passage="Of cats."))
    with pytest.raises(UsageError, match="'passage' in 20 would be unread") as error:
        read(data)
    assert b"Of cats." in bytes(tokens(read(data, **advice(error, "in the prompt"))))
    assert b"Of cats." not in bytes(tokens(read(data, **advice(error, "as it is"))))


ABOUT = {"id": "chat_7", "source": "Stack Exchange dump", "url": "a.org/b", "tags": ["x"], "n": 3}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: documents([n], title="On cats", summary=prose(99))[0],
        lambda n: pairs([n], rejected=prose(99), text=f"Q: Double {n}.\nA: {2 * n}")[0],
        lambda n: {"messages": chat(f"Double {n}.", f"{2 * n}"), "prompt": f"Double {n}."},
    ],
    ids=["documents", "pairs", "chats"],
)
def test_clean_records_start_without_a_warning(read, chat_model, tmp_path, caplog, make):
    write_lines(tmp_path / "data.jsonl", [make(n) | ABOUT for n in range(40)])
    for name in ("README.md", "LICENSE", "prepare.py", "dataset_infos.json"):
        (tmp_path / name).write_text(prose(2000))
    task = read(tmp_path, tokenizer=str(chat_model), context_length=16)
    assert task.splits["train"].corpus.notes.records == 40 and "WARNING" not in caplog.text


def test_a_system_field_is_the_chats_first_turn(read, chat_model, tmp_path):
    records = [{"system": "Be brief.", "messages": chat(f"{n}?", "Yes")} for n in range(9)]
    task = read(
        write_lines(tmp_path / "a.jsonl", records), model=str(chat_model), context_length=64
    )
    assert "system\nBe brief." in show_sample(task.splits["train"][0], task.tokenizer)


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.replace(",", ";"),
        lambda text: "Exported on Monday, by me\n\n" + text.replace(",", ";"),
        lambda text: text.replace("prompt,completion", " Prompt ,COMPLETION"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: "sep=,\n" + text.replace("\nDouble 5", "\nprompt,completion\nDouble 5"),
    ],
    ids=["semicolons", "a title", "other case", "empty columns", "two headers"],
)
def test_a_table_as_a_spreadsheet_saves_it(read, tmp_path, form):
    clean = "prompt,completion\n" + "".join(f"Double {n}.,{2 * n}\n" for n in range(20))
    (tmp_path / "a.csv").write_text(clean)
    (tmp_path / "b.csv").write_text(form(clean))
    assert tokens(read(tmp_path / "b.csv")) == tokens(read(tmp_path / "a.csv"))


def test_no_script_scores_what_the_weights_were_trained_on(text_project, train_text, tmp_path):
    data, run = write_lines(tmp_path / "a.jsonl", pairs(range(100))), tmp_path / "run"
    train = partial(train_text, tmp_path / "child", *TINY_GPT, "--steps", 1, "--task.data", data)
    train_text(run, *TINY_GPT, "--steps", 1, "--task.data", data).expect()
    write_lines(data, pairs(range(110)))
    trained_on = "the weights were trained on"
    other = write_lines(tmp_path / "b.jsonl", pairs(range(50)))
    script(text_project, "evaluate.py", run, "--task.data", other).expect_mistake(trained_on)
    more = ["--task.val_fraction", 0.5, "--task.max_val_tokens", 9999]
    train("--init_from", run, *more).expect_mistake(trained_on)
    train("--init_from", run).expect_clean()


def test_the_weights_of_a_released_run_keep_their_hold_out(train_text, run, tmp_path):
    stored = TEMPLATE / "tests/fixtures/release_1"
    data = shutil.copy(stored / "prose.txt", tmp_path)
    flags = ["--config", stored / "language_model/finished/config.yaml", "--task.data", data]
    flags += ["--init_from", stored / "language_model/finished", "--task.reading_rules", 3]
    more = ["--task.val_fraction", 0.5, "--task.max_val_tokens", 9999]
    train_text(run, *flags, *more).expect_mistake("was validated on other samples")
    train_text(run, *flags).expect()


def test_the_advice_for_a_system_text_and_a_history_works(read, tmp_path):
    more = {"system": "Be brief.", "history": [["Hi.", "Hello."]], "input": ""}
    records = [{"instruction": f"Say {n}.", "output": f"{n}", **more} for n in range(9)]
    with pytest.raises(UsageError, match="would be unread") as error:
        read(data := write_lines(tmp_path / "a.jsonl", records))
    task = read(data, **advice(error, "in the prompt"))
    assert b"Be brief.\n\nHi.\nHello.\n\nSay 3.3" in bytes(tokens(task))
