"""The language-model task, through a generated project's train.py."""

import math
import shutil
import subprocess
import sys
from signal import SIGKILL, SIGTERM

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.faults import before_call, in_update, send
from support.processes import start_training
from support.projects import assert_same_run, parameter_distance, rows, weights
from support.texts import TINY_GPT, TINY_HF, prose, unequal_pairs, write_lines
from tasks.language_model.network import GPT
from tasks.language_model.settings import Settings
from utils.errors import UsageError

SGD = ["--optimizer.name", "sgd"]


@pytest.mark.slow
def test_with_no_data_it_learns_offline_and_without_transformers(text_project, run, tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError")

    def train(*flags):
        command = [sys.executable, "train.py", *map(str, flags), "--task.data_dir", tmp_path]
        environment = {"PYTHONPATH": tmp_path, "OMP_NUM_THREADS": "1"}
        return subprocess.run(
            command, cwd=text_project, env=environment, capture_output=True, text=True
        )

    result = train(*TINY_GPT, "--steps", 80, "--output_dir", run, "--eval_at_start")
    assert result.returncode == 0 and not result.stderr, result.stderr
    first, last = rows(run)[0], rows(run)[-1]
    assert first["step"] == 0 and last["val/loss"] < 0.75 * first["val/loss"]
    assert last["val/perplexity"] == pytest.approx(math.exp(last["val/loss"]))
    assert last["train/tokens_per_s"] == pytest.approx(16 * last["train/samples_per_s"])
    assert "sample at step 80:" in result.stdout
    assert EventAccumulator(str(run / "tensorboard")).Reload().Tensors("sample/text_summary")
    assert "pip install transformers" in train("--task.tokenizer", "gpt2").stderr


@pytest.mark.cross_product
@pytest.mark.parametrize("ranks", [None, 3])
def test_a_run_resumes_exactly(train_text, run, tmp_path, ranks):
    flags = [*TINY_GPT, "--dropout", 0.1, "--ema_decay", 0.9, "--num_workers", 1]
    flags += ["--task.tokenizer", "characters", "--eval_at_start"]
    train_text(tmp_path / "unbroken", *flags, ranks=ranks).expect()
    at_once = before_call("tasks.language_model.task.LanguageModel.evaluate", 1, send(SIGTERM))
    train_text(run, *flags, "--eval_batch_size", 4, ranks=ranks, before=[at_once]).expect(143)
    train_text(run, ranks=ranks, before=[in_update(13, send(SIGKILL))]).expect(-SIGKILL)
    train_text(run, "--num_workers", 0, ranks=ranks).expect()
    assert_same_run(run, tmp_path / "unbroken")
    train_text(run, "--steps", 30, "--task.context_length", 8).expect_mistake("context of 16")


def test_the_loss_is_weighted_by_real_tokens(train_text, tmp_path):
    pairs = unequal_pairs(12)
    data = write_lines(tmp_path / "pairs.jsonl", pairs)
    held = shutil.copy(data, tmp_path / "held.jsonl")
    flags = [*TINY_GPT, *SGD, "--task.data", data, "--task.val_data", held, "--log_every", 1]
    flags += ["--clip.mode", "none", "--eval_at_start", "--keep_checkpoints", 9]
    flags += ["--task.overlap", "keep"]
    train_text(tmp_path / "big", *flags, "--micro_batch_size", 12).expect()

    # The first step sees every pair, each worked out here alone and unpadded.
    model, losses = GPT(256, layers=2, width=16, heads=2), []
    model.load_state_dict(weights(tmp_path / "big", "step_00000000"))
    for pair in pairs:
        prompt = [*pair["prompt"].encode()] or [255]
        tokens = torch.tensor([*prompt, *pair["completion"].encode(), 255])
        each = F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none")
        losses.append(each[len(prompt) - 1 :])
    expected = torch.cat(losses).mean()
    assert abs(expected - torch.stack([each.mean() for each in losses]).mean()) > 0.01
    expected.backward()
    start, first = rows(tmp_path / "big")[:2]
    assert start["val/tokens"] == sum(map(len, losses))
    assert [start["val/loss"], first["train/loss"]] == pytest.approx(
        [expected.item()] * 2, abs=1e-5
    )
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert first["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)

    for ranks, micro, mode in [(None, 1, "auto"), (2, 4, "ddp"), (3, 3, "fsdp")]:
        run = tmp_path / mode
        train_text(
            run, *flags, "--micro_batch_size", micro, "--parallel", mode, ranks=ranks
        ).expect()
        assert parameter_distance(run, tmp_path / "big") < 1e-5
        for ours, big in zip(rows(run), rows(tmp_path / "big"), strict=True):
            for key in ("train/loss", "val/loss", "val/tokens"):
                assert ours.get(key) == pytest.approx(big.get(key), abs=1e-5)


def test_fine_tuning_starts_at_the_loss_of_transformers(train_text, hf_model, corpus, run):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    flags = [*TINY_HF, "--task.model", hf_model, "--eval_at_start", "--optimizer.lr", 3e-3]
    output = train_text(run, *flags, "--weight_init", "normal", ranks=2).expect_clean().output
    assert "sample at step 20" in output
    model = AutoModelForCausalLM.from_pretrained(hf_model, dtype=torch.float32)
    held = AutoTokenizer.from_pretrained(hf_model)(corpus.read_text()).input_ids[-200:]
    windows = [torch.tensor([held[start : start + 17]]) for start in range(0, 199, 16)]
    total = sum(model(w, labels=w).loss.item() * (w.numel() - 1) for w in windows)
    assert rows(run)[0]["val/loss"] == pytest.approx(total / 199, abs=1e-5)
    assert rows(run)[-1]["val/loss"] < rows(run)[0]["val/loss"] - 0.3
    model.load_state_dict(weights(run))
    assert {value.dtype for value in weights(run).values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt", "pretrained"])
def test_checkpointing_and_sharding_change_nothing(train_text, hf_model, tmp_path, kind):
    flags = [*TINY_GPT, "--dropout", 0.1] if kind == "gpt" else [*TINY_HF, "--task.model", hf_model]
    flags += [*SGD, "--ema_decay", 0.9, "--task.sample_prompt", "the cat"]
    train_text(tmp_path / "plain", *flags).expect()
    flags += ["--task.activation_checkpointing", "--parallel", "fsdp"]
    train_text(tmp_path / "lean", *flags, ranks=2).expect_clean()
    assert parameter_distance(tmp_path / "lean", tmp_path / "plain") < 1e-5
    lean, plain = (rows(tmp_path / name)[-1]["val/loss"] for name in ("lean", "plain"))
    assert lean == pytest.approx(plain, abs=1e-5)


def test_tokenizers_and_architectures_mix(train_text, hf_model, tmp_path):
    train_text(tmp_path / "gpt", *TINY_GPT, "--task.tokenizer", hf_model).expect()
    assert len(weights(tmp_path / "gpt")["embedding.weight"]) == 290
    flags = ["--task.model", hf_model, "--task.pretrained", "false", "--task.tokenizer", "bytes"]
    flags += ["--task.model_args", "{num_hidden_layers: 1}"]
    train_text(tmp_path / "llama", *TINY_HF, *flags).expect()
    fresh = weights(tmp_path / "llama")
    assert len(fresh["lm_head.weight"]) == 256 and not any("layers.1" in key for key in fresh)


def test_jobs_that_start_together_tokenise_once(text_project, tmp_path):
    (tmp_path / "text.txt").write_text(prose(300_000))
    flags = [*TINY_GPT, "--steps", 1, "--task.data", tmp_path / "text.txt"]
    flags += ["--task.data_dir", tmp_path / "cache"]
    jobs = [start_training(text_project, [*flags, "--output_dir", tmp_path / n], 2) for n in "ab"]
    for job in jobs:
        job.wait().expect()
    logs = "".join(file.read_text() for file in tmp_path.glob("?/logs/rank_?.log"))
    assert logs.count("Tokenising") == 1 and logs.count("Data: ") == 4
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_kill_while_tokenising_leaves_no_half_cache(train_text, run, tmp_path):
    flags = [*TINY_GPT, "--task.data_dir", tmp_path / "cache"]
    kill = before_call("os.fsync", 2, send(SIGKILL))
    train_text(run, *flags, before=[kill]).expect(-SIGKILL)
    assert list(tmp_path.glob("cache/tokens/*/.building-*/files/tokens"))
    assert "Tokenising" in train_text(run, *flags).expect().output


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pretrained": True}, "gpt has no pretrained weights"),
        ({"model_args": {"width": 30}}, "multiple of twice the 4 heads"),
        ({"model": "./nowhere"}, "does not exist"),
        ({"model": "HF", "context_length": 33}, "at most 32"),
        ({"model": "HF", "tokenizer": "bytes"}, "its own tokenizer"),
        ({"model": "HF", "model_args": {"hiden_size": 8}}, "'hidden_size'"),
        ({"model": "BERT"}, "no causal language model"),
        ({"tokenizer": "GPT2"}, "no tokenizer files"),
        ({"tokenizer": "characters", "sample_prompt": "Z"}, "'Z'"),
        ({"model": "HF", "lora_alpha": 8}, "needs --task.lora_rank"),
        ({"model": "HF", "lora_rank": 2, "pretrained": False}, "pretrained Hugging Face model"),
        ({"model": "HF", "lora_rank": 2, "lora_targets": ["q_proj", "v_prj"]}, "'v_proj'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(read_text, corpus, hf_model, tmp_path, settings, words):
    from transformers import BertConfig, GPT2Config

    BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "BERT")
    GPT2Config().save_pretrained(tmp_path / "GPT2")
    folders = {"HF": hf_model, "BERT": tmp_path / "BERT", "GPT2": tmp_path / "GPT2"}
    settings = settings | {k: str(folders[v]) for k, v in settings.items() if str(v) in folders}
    with pytest.raises(UsageError, match=words):
        Settings(**settings).check()
        read_text(corpus, **settings).build_model()


def test_a_mistake_gets_one_message_and_leaves_no_folder(train_text, run):
    train_text(run, *TINY_HF, "--task.model_args", "{depth: 3}").expect_mistake("'depth'")
    assert not run.exists()
