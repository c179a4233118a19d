"""From files to samples, and the model that reads them."""

import bz2
import gzip
import logging
import lzma
import os
import pickle
import shutil

import pyarrow
import pytest
import torch
from torch import nn

from support.texts import prose, tokens, write_lines
from tasks.language_model.generation import generate
from tasks.language_model.network import GPT, rotate, rotations
from tasks.language_model.settings import Settings
from utils.errors import UsageError

TEXT = "First line,\n  naïve 鳥 🐦 Привет\u2028नमस्ते\n" * 20


FORMS = {
    "utf-8": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 BE, no BOM": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "gzipped Notepad": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_tokens(read_text, tmp_path, monkeypatch, form):
    monkeypatch.setattr("utils.textfiles.BLOCK_BYTES", 7)  # which cuts characters and line ends
    (tmp_path / "a.txt").write_bytes(FORMS[form](TEXT))
    assert tokens(read_text(tmp_path / "a.txt")) == [*TEXT.encode()]
    lines = write_lines(
        tmp_path / "a.jsonl", [{"text": TEXT}, {"text": ""}, {"text": "b", "id": 1}]
    )
    lines.write_bytes(FORMS[form]("\n" + lines.read_text().replace("\n", "\n \n").rstrip()))
    assert tokens(read_text(lines)) == [*TEXT.encode(), 255, *b"b"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"one\ntwo\ncaf\xe9\n", r"a\.txt, line 3: this is not UTF-8"),
        ("a.txt", b"too short", r"a\.txt gives 8 train token.*shorter than one window"),
        ("a.txt", b"", "shorter than one window"),
        ("a.out", b"ELF\1\0\0\0\0", "not a text file"),
        ("a.parquet", b"PAR1\0", r"cannot read .*a\.parquet as Parquet"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], r"cannot read .*a\.txt\.gz"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: no field 'text' among \['body'\]"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "line 2: 'text' must be text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ("a.jsonl", b'{"prompt": "", "completion": ""}\n{"text": ""}', "line 2: no field 'compl"),
        ("a.jsonl", b'{"prompt": "a", "completion": "b"}', "too few pairs"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1: each line must hold one object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(read_text, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=words):
        read_text(tmp_path / name).build_dataset("train")


def test_a_named_encoding_is_used_and_has_its_own_cache(read_text, tmp_path):
    (tmp_path / "a.txt").write_bytes("Привет, мир".encode("cp1251") * 9)
    with pytest.raises(UsageError, match=r"--task\.encoding"):
        tokens(read_text(tmp_path / "a.txt"))
    assert bytes(tokens(read_text(tmp_path / "a.txt", encoding="koi8-r"))).decode()[:6] != "Привет"
    assert bytes(tokens(read_text(tmp_path / "a.txt", encoding="cp1251"))).decode()[:6] == "Привет"
    with pytest.raises(UsageError, match="'rot13' is no encoding"):
        Settings(encoding="rot13").check()


def test_a_line_has_a_limit_and_plain_text_has_none(read_text, tmp_path):
    for name in ("a.jsonl.gz", "a.txt.gz"):
        (tmp_path / name).write_bytes(gzip.compress(b"\n" + b"[" * 33_000_000, 1))
    with pytest.raises(UsageError, match="line 2: longer than 32,000,000 bytes"):
        read_text(tmp_path / "a.jsonl.gz").build_dataset("train")
    assert len(read_text(tmp_path / "a.txt.gz").splits["train"].corpus.tokens) == 33_000_001
    (tmp_path / "a.jsonl").write_text("[" * 100_000)
    with pytest.raises(UsageError, match=r"line 1: .*nesting too deep"):
        read_text(tmp_path / "a.jsonl").build_dataset("train")


def test_a_folder_is_read_in_order_and_without_its_litter(read_text, tmp_path):
    for name in ["b.txt", "a/z.md", "train-robbery.txt", "text.txt", ".DS_Store", "Thumbs.db"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert bytes(tokens(read_text(tmp_path))) == b"a/z.md\xffb.txt\xfftext.txt\xfftrain-robbery.txt"


@pytest.mark.parametrize(
    "names",
    [
        ("train/a.jsonl", "Validation/a.jsonl", "test/a.jsonl"),
        ("wiki.train.jsonl", "wiki.valid.jsonl", "wiki.test.jsonl"),
        ("train-00000-of-00001.jsonl", "dev.jsonl", "test_0.jsonl"),
    ],
)
def test_a_folder_may_hold_the_splits(read_text, tmp_path, caplog, names):
    for name in (*names, "README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / name, [{"body": name}])
    task = read_text(tmp_path, text_field="body")
    assert tuple(bytes(tokens(task, s)).decode() for s in ("train", "val", "test")) == names
    assert "README.md" in caplog.text


@pytest.mark.parametrize(("most", "held"), [(1000, 100), (30, 30)])
def test_the_end_is_held_out_and_each_token_counts_once(read_text, tmp_path, most, held):
    text = "".join(map(chr, range(0x100, 0x100 + 1000)))
    (tmp_path / "a.txt").write_text(text)
    task = read_text(tmp_path / "a.txt", tokenizer="characters", max_val_tokens=most)
    assert task.settings.alphabet == text and task.tokenizer.decode([5, 7]) == text[5] + text[7]
    train, val = task.build_dataset("train"), task.build_dataset("val")
    assert torch.cat([targets for _, targets in val]).tolist() == [*range(1001 - held, 1000)]
    firsts = set()
    for seed in range(9):
        order = task.epoch_indices(train, torch.Generator().manual_seed(seed))
        seen = torch.stack([train[index][1] for index in order]).flatten().sort().values
        assert (seen.diff() == 1).all() and seen[-1] < 1000 - held < len(seen) + 17
        firsts.add(int(seen[0]))
    assert len(firsts) > 3


@pytest.mark.parametrize(
    ("prompt", "completion", "inputs", "targets"),
    [
        ("ab", "cd", b"abcd", b"cd\xff"),
        ("", "c", b"\xffc", b"c\xff"),
        ("0123456789", "cd", b"456789cd", b"cd\xff"),
        ("0123", "abcdefghijk", b"23abcdef", b"abcdefg"),
    ],
)
def test_only_the_completion_counts(
    read_text, tmp_path, caplog, prompt, completion, inputs, targets
):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": completion}] * 20)
    task = read_text(data)
    assert [len(task.splits[split]) for split in ("train", "val")] == [18, 2]
    given, wanted = task.build_dataset("train")[3]
    assert given.tolist() == [*inputs]
    assert wanted.tolist() == [-100] * (len(inputs) - len(targets)) + [*targets]
    assert ("18 of 18 train pairs are cut" in caplog.text) == (len(prompt + completion) > 8)


def test_streaming_gives_the_tokens_of_the_whole_text(read_text, hf_model, tmp_path, monkeypatch):
    monkeypatch.setattr("utils.textfiles.BLOCK_BYTES", 100)
    (tmp_path / "a.txt").write_text(text := prose(3000, seed=5))
    task = read_text(tmp_path / "a.txt", tokenizer=str(hf_model))
    assert tokens(task) == task.tokenizer.inner(text).input_ids


def test_the_cache_follows_its_source(read_text, tmp_path, caplog):
    def fingerprint(path, tokenised):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            task = read_text(path)
            assert tokens(task) == [*path.read_bytes()]
        assert ("Tokenising" in caplog.text) == tokenised
        return task.fingerprint(task.build_dataset("train"))

    (file := tmp_path / "a.txt").write_text("a" * 100)
    first, before = fingerprint(file, tokenised=True), file.stat()
    assert fingerprint(file, tokenised=False) == first
    (cached,) = tmp_path.glob(".cache/tokens/*/*/tokens")
    cached.write_bytes(b"purged")
    assert fingerprint(file, tokenised=True) == first
    copy = shutil.copy(file, tmp_path / "b.txt")
    file.write_text("b" * 100)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` leaves it
    assert fingerprint(file, tokenised=True) != first and not cached.exists()
    assert fingerprint(copy, tokenised=True) == first


def test_a_spawned_worker_gets_a_path_and_no_copy(read_text, tmp_path):
    (tmp_path / "a.txt").write_text(prose(20_000))
    dataset = read_text(tmp_path / "a.txt").build_dataset("train")
    sent = pickle.dumps(dataset)
    assert len(sent) < 2000
    torch.testing.assert_close(pickle.loads(sent)[500], dataset[500])


def test_the_default_gpt_is_small_and_causal():
    model, ids = GPT(256), torch.randint(256, (1, 10))
    assert sum(p.numel() for p in model.parameters()) <= 850_000
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    changed = ids.clone()
    changed[0, 6] = (ids[0, 6] + 1) % 256
    assert (model(ids) != model(changed)).any(2)[0].tolist() == [False] * 6 + [True] * 4


def test_rotary_scores_depend_on_the_distance_alone():
    query, key = (rotate(x, *rotations(9, 8, torch.device("cpu"))) for x in torch.randn(2, 1, 8))
    scores = query @ key.T
    torch.testing.assert_close(scores[3:, 3:], scores[:-3, :-3])
    assert scores[0].std() > 0.1


@pytest.mark.parametrize("kind", ["gpt", "pretrained"])
def test_activation_checkpointing_keeps_less(read_text, corpus, hf_model, kind):
    def kept(switch):
        model = "gpt" if kind == "gpt" else str(hf_model)
        task, sizes = read_text(corpus, model=model, activation_checkpointing=switch), []
        batch, model = task.collate([task.build_dataset("val")[0]] * 4), task.build_model().train()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
            task.loss(model, batch, 0)
        return sum(sizes)

    assert kept(True) < 0.6 * kept(False)


def test_generation_draws_from_the_softmax_and_stops_at_the_end():
    def model(ids):
        assert ids.shape[1] <= 4
        return torch.tensor([0.1, 0.3, 0.6]).log().expand(*ids.shape, 3)

    prompt = torch.tensor([[1]])
    written = generate(model, prompt, 2000, context=4, ends=[9], temperature=1)
    assert [written.count(n) / 2000 for n in range(3)] == pytest.approx([0.1, 0.3, 0.6], abs=0.03)
    assert generate(model, prompt, 3, context=4, ends=[9], temperature=0) == [2, 2, 2]
    assert generate(model, prompt, 3, context=4, ends=[2], temperature=0) == []
