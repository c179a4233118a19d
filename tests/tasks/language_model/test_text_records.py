"""Records as they are published: their formats and fields, and the report on what was read."""

import csv
import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from support.texts import prose, tokens, write_lines
from tasks.language_model.report import show_sample
from tasks.language_model.settings import Settings
from utils.errors import UsageError

DOCUMENTS = [{"text": text, "id": "7"} for text in ['a, "b"\nc', "007", "naïve 鳥", prose(30)]]
ALPACA = [
    {"instruction": "Add.", "input": "1 2", "output": "3"},
    {"instruction": "Greet.", "input": "", "output": "Hi"},
] * 5


def write_table(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0], delimiter="\t" if "tsv" in path.name else ",")
        writer.writeheader()
        writer.writerows(records)


WRITERS = {
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=2)),
    "lines.json": write_lines,
    "a.json.gz": lambda path, all: path.write_bytes(gzip.compress(json.dumps(all).encode())),
    "a.csv": write_table,
    "a.tsv": write_table,
    "a.parquet": lambda path, records: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(records), path, row_group_size=3
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_tokens(read_text, tmp_path, monkeypatch, name):
    monkeypatch.setattr("utils.textfiles.BLOCK_BYTES", 7)
    WRITERS[name](tmp_path / name, DOCUMENTS)
    expected = b"\xff".join(record["text"].encode() for record in DOCUMENTS)
    assert bytes(tokens(read_text(tmp_path / name))) == expected


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n7\n]', r"line 3 .*record 2.* must be an object"),
        ("a.json", '[{"text": "a"}, {"body": "b"}]', r"line 1 .*record 2.* no field 'text'"),
        ("a.json", '[{"text": "a"}] x', "line 1: not valid JSON"),
        pytest.param("a.json", "[" * 30_000, "record 1: nested more than 100", id="deep"),
        pytest.param("a.json", "[" * 102 + "]" * 102, "record 1: nested more", id="too deep"),
        ("a.csv", 'text\n"a\nb"\nc,d\n', "line 4: more cells than columns"),
        ("a.csv", 'text\na\n"b\n', "line 3: not valid CSV"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n', "line 2: a cell starts with a quote"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns have the same name"),
    ],
)
def test_a_bad_record_is_named_with_its_line(read_text, tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=f"{name}, {words}"):
        tokens(read_text(tmp_path / name))


def test_empty_rows_and_spaces_in_the_header_of_a_table_mean_nothing(read_text, tmp_path):
    (tmp_path / "a.csv").write_text("prompt, completion\na,b\n,\n  \nc,d\n")
    assert bytes(tokens(read_text(tmp_path / "a.csv"))) == b"ab\xffcd\xff"


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("a.jsonl", {"prompt_field": "question"}, "no field 'completion'"),
        ("a.jsonl", {"prompt_field": "prompt"}, "no field 'completion'"),
        ("a.jsonl", {"prompt_field": "qestion", "completion_field": "text"}, "no field 'qestion'"),
        ("a.jsonl", {"messages_field": "turns"}, "no field 'turns'"),
        ("a.jsonl", {"text_field": "question", "prompt_field": "text"}, "both for"),
        ("a.txt", {"prompt_field": "question"}, "is plain text"),
        ("a.txt", {"text_field": "question"}, "is plain text"),
    ],
)
def test_a_field_flag_never_falls_back(read_text, chat_model, tmp_path, name, flags, words):
    data = write_lines(tmp_path / name, [{"text": "some text", "question": "why"}] * 20)
    task = read_text(data, tokenizer=str(chat_model), **flags)
    task.settings.follow_flags(flags)
    with pytest.raises(UsageError, match=words):
        tokens(task)


@pytest.mark.parametrize(
    ("bare", "marked"),
    [
        ({"text": "the cat"}, {"text": "<s>the cat</s>"}),
        ({"prompt": "the", "completion": " cat"}, {"prompt": "<s>the", "completion": " cat</s>"}),
    ],
    ids=["text", "pairs"],
)
def test_start_and_end_tokens_are_not_doubled(read_text, hf_model, tmp_path, bare, marked):
    for name, record in [("bare", bare), ("marked", marked)]:
        data = write_lines(tmp_path / f"{name}.jsonl", [record] * 20)
        task = read_text(data, tokenizer=str(hf_model))
        assert task.tokenizer.show(tokens(task)).startswith("<s>the cat</s>" * 19 + "<s>the cat")


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As Llama 2's, it puts a space before whatever it is given."""
    from tokenizers import SentencePieceBPETokenizer
    from transformers import PreTrainedTokenizerFast

    inner = SentencePieceBPETokenizer()
    inner.train_from_iterator([prose(500), "Q:"], 60, 1, ["<unk>", "</s>"], show_progress=False)
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("prompt", "completion"), [("Q:", "cat"), ("Q:", " cat"), ("Q:\n", "a cat"), ("the c", "at")]
)
def test_a_pair_gains_no_space_at_its_join(read_text, sentencepiece, tmp_path, prompt, completion):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": completion}] * 20)
    task = read_text(data, tokenizer=sentencepiece, context_length=16)
    sample = task.splits["train"][0]
    assert show_sample(sample, task.tokenizer) == f"{prompt}⟦{completion}</s>⟧"
    asked = task.encode_prompt(prompt)
    assert sample[0][: len(asked)].tolist() == asked


def test_a_released_run_keeps_the_first_rules(read_text, sentencepiece, hf_model, tmp_path):
    assert dict(Settings.BEFORE_THEY_EXISTED)["reading_rules"] == 1
    pairs = write_lines(tmp_path / "a.jsonl", [{"prompt": "Q:", "completion": "cat"}] * 20)
    task = read_text(pairs, tokenizer=sentencepiece, reading_rules=1)
    assert task.tokenizer.show(tokens(task)).startswith("Q: cat</s>")
    marked = write_lines(tmp_path / "b.jsonl", [{"text": "<s>the cat</s>"}] * 20)
    task = read_text(marked, tokenizer=str(hf_model), reading_rules=1, prompt_field="question")
    assert task.tokenizer.show(tokens(task)).startswith("<s><s>the cat</s></s><s><s>")
    write_table(table := tmp_path / "a.csv", DOCUMENTS)
    assert bytes(tokens(read_text(table, reading_rules=1))).startswith(b"text,id\n")


IDS = np.arange(1000) * 7 % 251
LLM_C_HEADER = np.array([20240520, 1, len(IDS), *[0] * 253], np.int32).tobytes()


@pytest.mark.parametrize("form", ["nanoGPT", "llm.c", "uint32", "npy", "shards"])
def test_token_files_are_read_in_place(read_text, tmp_path, form):
    (folder := tmp_path / "ids").mkdir()
    (folder / "meta.pkl").write_bytes(b"\x80")
    for split in ("train", "val"):
        if form == "npy":
            np.save(folder / f"{split}.npy", IDS.astype(np.int32))
        elif form == "shards":
            for number, part in enumerate(np.split(IDS.astype(np.uint16), [5, 500])):
                np.save(folder / f"web_{split}_{number:06}.npy", part)
        else:
            ids = IDS.astype(np.uint32 if form == "uint32" else np.uint16).tobytes()
            (folder / f"{split}.bin").write_bytes(LLM_C_HEADER * (form == "llm.c") + ids)
    task = read_text(folder, bin_dtype="uint32" if form == "uint32" else None)
    assert tokens(task) == tokens(task, "val") == IDS.tolist()
    assert task.splits["train"][2][1].tolist() == IDS[3:11].tolist()
    assert max(f.stat().st_size for f in tmp_path.glob(".cache/**/*") if f.is_file()) < len(IDS)


@pytest.mark.parametrize(
    ("name", "ids", "words"),
    [
        ("a.bin", np.array([1, 2, 300] * 9, np.uint16), "token 3: the id 300 is not among"),
        ("a.bin", IDS.astype(np.uint32), "bin_dtype uint32"),
        ("a.bin", IDS.astype(np.uint8)[:999], "cannot read"),
        ("a.npy", IDS / 2, "whole numbers in one dimension"),
        ("a.npy", np.array([{}]), "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_token_file_that_would_be_misread_is_refused(read_text, tmp_path, name, ids, words):
    np.save(tmp_path / name, ids) if name == "a.npy" else ids.tofile(tmp_path / name)
    with pytest.raises(UsageError, match=words):
        tokens(read_text(tmp_path / name))


def test_plain_text_may_stand_beside_records_with_named_fields(read_text, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", ALPACA)
    (book := tmp_path / "book.txt").write_text(prose(99))
    task = read_text(
        data, val_data=str(book), prompt_field="instruction", completion_field="output"
    )
    assert bytes(tokens(task, "val")) == book.read_bytes()
    mixed = read_text(None, mixture={str(data): 1, str(book): 1}, text_field="instruction")
    assert list(mixed.splits["train"].parts) == ["a", "book"]
    mixture = {str(data): 1, str(book): {"weight": 1, "text_field": "body"}}
    with pytest.raises(UsageError, match=r"book\.txt is plain text"):
        read_text(None, mixture=mixture, text_field="instruction").build_dataset("train")


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_csv_file_may_have_another_delimiter(read_text, tmp_path, delimiter):
    lines = ["id,text", *(f"{number},word number {number}" for number in range(40))]
    (tmp_path / "commas.csv").write_text("\n".join(lines))
    (tmp_path / "other.csv").write_text("\n".join(lines).replace(",", delimiter))
    assert tokens(read_text(tmp_path / "other.csv")) == tokens(read_text(tmp_path / "commas.csv"))
