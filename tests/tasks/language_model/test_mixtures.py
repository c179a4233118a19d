"""Several corpora, each with its weight and its own validation loss."""

import json
import re
from collections import Counter
from signal import SIGKILL

import pytest
import torch

from support.faults import in_update, send
from support.processes import start_training
from support.projects import assert_same_run, parameter_distance, rows, script
from support.texts import TINY_GPT, prose, unequal_pairs, write_lines
from tasks.language_model.settings import Settings
from utils.errors import UsageError


@pytest.fixture
def mixture(tmp_path):
    (tmp_path / "book.txt").write_text(prose(300))
    write_lines(tmp_path / "pairs.jsonl", unequal_pairs(40))
    write_lines(tmp_path / "code.jsonl", [{"body": f"x = {n}"} for n in range(99)])
    return {
        str(tmp_path / "book.txt"): 3,
        str(tmp_path / "pairs.jsonl"): 2,
        str(tmp_path / "code.jsonl"): {"weight": 1, "text_field": "body", "name": "python"},
    }


def test_each_batch_has_the_shares_and_no_sample_comes_early(read_text, mixture):
    task = read_text(None, mixture=mixture)
    train = task.build_dataset("train")
    order = task.epoch_indices(train, torch.Generator().manual_seed(0))
    drawn = [train.locate(index) for index in order]
    for start in range(0, len(drawn) - 12, 12):
        counts = Counter(name for name, _ in drawn[start : start + 12])
        assert counts == pytest.approx({"book": 6, "pairs": 4, "python": 2}, abs=1)
    pairs = [index for name, index in drawn if name == "pairs"]
    count = len(train.parts["pairs"])
    first, second = pairs[:count], pairs[count : 2 * count]
    assert sorted(first) == sorted(second) == [*range(count)] and first != second
    assert len({index for name, index in drawn if name == "python"}) == (
        train.parts["python"].epoch_length
    )
    assert order[50:60] == [order[place] for place in reversed(range(50, 60))][::-1]


def test_a_validation_set_too_small_for_the_weights_is_reported(read_text, mixture, caplog):
    book, pairs, _ = mixture
    read_text(None, mixture={book: 1, pairs: 1}).build_dataset("val")
    assert "Too little is held out" not in caplog.text
    read_text(None, mixture={book: 1, pairs: 99}).build_dataset("val")
    assert re.search(r"book has a share of 0\.[1-5]\d in val/loss, not 0\.01", caplog.text)


def test_a_corpus_takes_several_fields_in_brackets(mixture):
    _, pairs, _ = mixture
    settings = Settings(mixture={pairs: {"weight": 1, "prompt_field": ["a", "b"]}})
    assert settings.corpora()["pairs"].prompt_field == "a,b"
    with pytest.raises(UsageError, match="go in brackets"):
        Settings(mixture={pairs: {"weight": 1, "prompt_field": "a", "b": None}}).check()


@pytest.mark.slow
def test_it_stays_exact_across_stops_and_process_counts(text_project, mixture, run, tmp_path):
    def train(run, *flags, ranks=None, before=()):
        return start_training(text_project, ["--output_dir", run, *flags], ranks, before).wait()

    flags = [*TINY_GPT, "--task.mixture", json.dumps(mixture), "--optimizer.name", "sgd"]
    flags += ["--save_every", 4, "--steps", 30, "--dropout", 0.1]
    unbroken = tmp_path / "unbroken"
    train(unbroken, *flags).expect()
    assert rows(unbroken)[-1]["epoch"] > 1
    for folder, ranks in [(run, None), (tmp_path / "moved", 3)]:
        train(folder, *flags, before=[in_update(11, send(SIGKILL))]).expect(-SIGKILL)
        train(folder, ranks=ranks).expect()
    assert_same_run(run, unbroken)
    assert parameter_distance(tmp_path / "moved", unbroken) < 1e-5

    book = next(iter(mixture))
    alone = [*TINY_GPT, "--task.data", book, "--init_from", run / "checkpoints/latest"]
    train(tmp_path / "alone", *alone, "--eval_at_start", "--steps", 1).expect()
    last = rows(run)[-1]
    assert last["val_book/loss"] == pytest.approx(rows(tmp_path / "alone")[0]["val/loss"], abs=1e-5)
    assert len({last[f"val_{name}/loss"] for name in ("book", "pairs", "python")}) == 3
    scored = script(text_project, "evaluate.py", run / "checkpoints/latest").expect().output
    assert json.loads(scored.splitlines()[-1])["loss"] == pytest.approx(last["val/loss"], abs=1e-5)

    other = json.dumps(mixture | {book: 4})
    train(run, "--steps", 40, "--task.mixture", other).expect_mistake("0.5 of")


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (0, "needs a weight above 0"),
        ("heavy", "needs a weight above 0"),
        ({"weight": 1, "text_feld": "a"}, "text_field"),
        ({"weight": 1, "name": "pairs"}, "two corpora called pairs"),
    ],
)
def test_a_mistake_in_the_map_is_named(mixture, entry, words):
    with pytest.raises(UsageError, match=words):
        Settings(mixture=mixture | {next(iter(mixture)): entry}).check()
