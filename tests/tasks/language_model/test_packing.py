"""Records that share a row give the loss and the gradients that they give alone."""

import logging
import random

import pytest
import torch
import torch.nn.functional as F
import transformers

from support.texts import unequal_pairs, write_lines
from tasks.language_model.packing import plan_rows, real_share
from tasks.language_model.task import LanguageModel

SMALL = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 2}
ATTENTION = {**SMALL, "num_attention_heads": 2, "intermediate_size": 32}
MODELS = {
    "gpt": (None, True),
    "llama": (ATTENTION, True),
    "gpt2": ({"n_embd": 16, "n_layer": 2, "n_head": 2}, True),
    "mistral": ({**ATTENTION, "num_key_value_heads": 1, "sliding_window": 3}, True),
    "mamba": (SMALL, False),
    "bloom": ({**SMALL, "n_head": 2}, False),
}


@pytest.mark.parametrize("name", MODELS)
def test_packing_changes_nothing_or_is_left_out(read_text, tmp_path, caplog, name):
    (options, can_pack), settings = MODELS[name], {"context_length": 16, "tokenizer": "bytes"}
    if options:
        transformers.AutoConfig.for_model(name, **options).save_pretrained(tmp_path / name)
        settings |= {"model": str(tmp_path / name), "pretrained": False}
    task = read_text(write_lines(tmp_path / "a.jsonl", unequal_pairs(20)), **settings)
    samples, model = list(task.splits["train"]), task.build_model().eval()
    assert bool(task.widest_row) == can_pack != ("cannot keep records" in caplog.text)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)

    together = task.loss(model, task.collate(samples), 0)[0]
    alone = sum(task.loss(model, task.collate([sample]), 0)[0] for sample in samples)
    torch.testing.assert_close(together, alone)
    gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss in (together, alone))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    padded_size = len(samples) * max(len(inputs) for inputs, _ in samples)
    assert (task.collate(samples)[0].numel() < padded_size / 2) == can_pack


def test_a_subclass_with_its_own_loss_gets_padded_batches(read_text, tmp_path):
    class Mine(LanguageModel):
        def loss(self, model, batch, step):
            inputs, targets = batch
            return F.cross_entropy(model(inputs).mT, targets, reduction="sum"), {}

    task = read_text(write_lines(tmp_path / "a.jsonl", unequal_pairs(20)), context_length=16)
    mine = Mine(task.settings)
    samples, _ = list(mine.splits["train"]), task.splits
    model, _ = task.build_model(), mine.build_model()
    torch.testing.assert_close(*(t.loss(model, t.collate(samples), 0) for t in (mine, task)))


@pytest.mark.parametrize("size", [2, 4, 8, 32, 128])
def test_nine_tokens_in_ten_are_real_on_lengths_like_alpacas(size):
    generator = random.Random(0)
    for _ in range(50):
        lengths = [min(int(generator.lognormvariate(4.4, 0.7)) + 1, 1024) for _ in range(size)]
        rows = plan_rows(lengths, 2048)
        assert sorted(index for row in rows for index in row) == [*range(size)]
        assert real_share(rows, lengths) > 0.9


def test_no_row_is_wider_than_the_model_allows():
    lengths = [30, 20, 9, 9, 2]
    assert max(sum(lengths[index] for index in row) for row in plan_rows(lengths, 32)) <= 32


def test_the_share_of_real_tokens_is_reported(read_text, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    data, shares = write_lines(tmp_path / "a.jsonl", unequal_pairs(99)), []
    for packing in (False, True):
        task = read_text(data, context_length=16, packing=packing)
        task.build_dataset("train")
        task.build_model()
        shares.append(caplog.records[-1].args[-1])
    assert shares[0] < 0.5 < 0.9 < shares[1]
