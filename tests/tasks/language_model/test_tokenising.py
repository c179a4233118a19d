"""Tokenising shares the work among the cores, and does none of it twice."""

import itertools
import multiprocessing
import os
import signal
from types import SimpleNamespace

import pytest

from support.texts import TINY_GPT, prose, tokens, write_lines
from tasks.language_model import pieces
from tasks.language_model.encoding import Encoder
from utils.errors import UsageError


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "SMALLEST_PIECE", 1024)
    monkeypatch.setattr(pieces, "LARGEST_PIECE", 2048)


@pytest.fixture
def encoded(monkeypatch, tmp_path_factory):
    """Gives the process and the origin of each passage that was tokenised since the last call."""
    record, encode = tmp_path_factory.mktemp("record") / "encoded", Encoder.encode

    def encode_and_note(self, passages):
        piece = encode(self, passages)
        with record.open("a") as file:
            file.write("".join(f"{os.getpid()} {each.origin}\n" for each in passages))
        return piece

    def take():
        lines = record.read_text().splitlines()
        record.write_text("")
        return [line.split(" ", 1) for line in lines]

    monkeypatch.setattr(Encoder, "encode", encode_and_note)
    return take


def write_documents(path, seeds):
    return write_lines(path, [{"text": prose(40, seed)} for seed in seeds])


def bytes_of(seeds):
    return b"\xff".join(prose(40, seed).encode() for seed in seeds)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_each_core_works_and_the_order_stays(read_text, tmp_path, monkeypatch, encoded):
    monkeypatch.setattr(pieces, "BYTES_FOR_A_WORKER", 1024)
    monkeypatch.setattr(pieces, "cpus_per_process", lambda launcher: 3)
    data = write_documents(tmp_path / "a.jsonl", range(100))
    assert bytes(tokens(read_text(data))) == bytes_of(range(100))
    assert len({process for process, _ in encoded()}) == 3

    alphabet, others = "".join(set(prose(400))), multiprocessing.active_children()
    write_lines(data, [{"text": prose(40)}] * 70 + [{"text": "Z"}])
    with pytest.raises(UsageError, match=r"^\S*a\.jsonl, line 71: the text has 'Z'"):
        tokens(read_text(data, tokenizer="characters", alphabet=alphabet))
    assert multiprocessing.active_children() == others


def test_only_a_new_or_changed_file_is_tokenised(read_text, tmp_path, encoded):
    def files_read():
        return {os.path.basename(origin.partition(",")[0]) for _, origin in encoded()}

    write_documents(tmp_path / "a.jsonl", range(30))
    write_documents(tmp_path / "c.jsonl", range(60, 90))
    tokens(read_text(tmp_path))
    assert files_read() == {"a.jsonl", "c.jsonl"}
    write_documents(tmp_path / "b.jsonl", range(30, 60))
    assert bytes(tokens(task := read_text(tmp_path))) == bytes_of(range(90))
    assert files_read() == {"b.jsonl"} and task.splits["train"].corpus.notes.records == 90
    write_documents(tmp_path / "c.jsonl", range(60, 70))
    next(tmp_path.glob(".cache/pieces/*/a.jsonl*/*/1.npz")).unlink()  # as a cluster purges
    assert bytes(tokens(read_text(tmp_path))) == bytes_of(range(70))
    assert files_read() == {"a.jsonl", "c.jsonl"}


def test_an_interruption_loses_no_finished_piece(read_text, tmp_path, monkeypatch, encoded):
    data, encode = write_documents(tmp_path / "a.jsonl", range(100)), Encoder.encode

    def stop_half_way(self, passages):
        if any(each.origin.endswith("line 60") for each in passages):
            raise KeyboardInterrupt
        return encode(self, passages)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Encoder, "encode", stop_half_way)
        tokens(read_text(data))
    before = len(encoded())
    assert bytes(tokens(read_text(data))) == bytes_of(range(100))
    assert before > 50 and before + len(encoded()) == 100
    assert not list(tmp_path.glob(".cache/pieces/**/*.npz"))  # one file cannot be added to


def test_the_fingerprint_does_not_depend_on_the_pieces(read_text, tmp_path, monkeypatch):
    pairs = [{"prompt": prose(9, seed), "completion": prose(5, seed)} for seed in range(99)]
    task = read_text(write_lines(tmp_path / "a.jsonl", pairs))
    in_small_pieces = task.fingerprint(task.splits["train"])
    monkeypatch.undo()
    task = read_text(write_lines(tmp_path / "b.jsonl", pairs))
    assert task.fingerprint(task.splits["train"]) == in_small_pieces


def _signal_during_a_long_reading():
    from tasks.language_model import progress

    clock, encode = itertools.count(), Encoder.encode
    progress.time = SimpleNamespace(monotonic=lambda: next(clock))

    def encode_and_signal(self, passages):
        os.kill(os.getpid(), signal.SIGTERM)
        return encode(self, passages)

    Encoder.encode = encode_and_signal


def test_a_signal_ends_it_and_the_next_start_goes_on(train_text, run, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": prose(2000, seed)} for seed in range(100)])
    flags = [*TINY_GPT, "--task.data", data, "--steps", 1]
    stopped = train_text(run, *flags, before=[_signal_during_a_long_reading]).expect(143)
    assert "Stopped before the first step" in stopped.output and "Data:" not in stopped.output
    assert "have their tokens already" in train_text(run, *flags).expect().output
