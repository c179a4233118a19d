"""Experts, added tokens and tokens that a base never learnt: all train, and all are exported."""

import json
import shutil
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, Qwen3MoeConfig

from support.gpus import see_gpus, two_gpus
from support.processes import start_training
from support.projects import parameter_distance, rows, script, weights
from support.texts import TINY_HF, chat, label_by_hand, unequal_chats, write_lines
from utils.errors import UsageError

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 5.0}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("chats") / "a.jsonl", unequal_chats(40))


@pytest.fixture(scope="module")
def experts(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    (tokenizer := AutoTokenizer.from_pretrained(chat_model)).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 16)
    sizes |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2)
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.3}
    configuration = Qwen3MoeConfig(vocab_size=len(tokenizer), **sizes)
    AutoModelForCausalLM.from_config(configuration).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tune(text_project, data):
    def tune(run, model, *flags, ranks=None, before=()):
        shared = [*TINY_HF, "--task.model", model, "--task.data", data, "--output_dir", run]
        shared += ["--task.context_length", 128, "--steps", 3, "--task.overlap", "keep"]
        return start_training(text_project, [*shared, *flags], ranks, before).wait()

    return tune


@pytest.mark.parametrize("packing", [False, True])
def test_the_loss_and_gradient_of_experts_are_those_of_transformers(
    read_text, experts, data, packing
):
    task = read_text(
        data, model=str(experts), model_args=BALANCED, context_length=128, packing=packing
    )
    train = task.build_dataset("train")
    samples, model = [train[n] for n in range(8)], task.build_model()
    batch = task.collate(samples)
    loss, terms = task.loss(model, batch, 0)
    (loss / task.count(batch)).backward()

    task.widest_row, plain = None, load(experts, **BALANCED)
    inputs, targets = task.collate(samples)
    mask = torch.arange(inputs.shape[1]) < torch.tensor([[len(each)] for each, _ in samples])
    output = plain(inputs, attention_mask=mask, labels=targets, shift_labels=targets)
    output.loss.backward()
    ours = [loss, terms["balancing_loss"], task.evaluate(model, batch)["loss"]]
    theirs = [output.loss, 5 * output.aux_loss, output.loss - 5 * output.aux_loss]
    torch.testing.assert_close([each / task.count(batch) for each in ours], theirs)
    for own, other in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, atol=1e-5, rtol=1e-4)


def test_a_model_with_a_loss_of_its_own_stops_the_run(read_text, experts, data, monkeypatch):
    monkeypatch.setattr("tasks.language_model.task.balancing_weight", lambda configuration: 0)
    options = {"model": str(experts), "model_args": BALANCED}
    with pytest.raises(UsageError, match=r"(?s)has a loss of.*--task\.as_is loss"):
        read_text(data, **options).build_model()
    read_text(data, as_is=["loss"], **options).build_model()


def test_adapted_experts_are_refused_under_data_parallel(read_text, experts, data):
    task = read_text(data, model=str(experts), lora_rank=2)
    batch = task.collate([task.build_dataset("train")[0]])
    with pytest.raises(UsageError, match="under DataParallel"):
        task.loss(torch.nn.DataParallel(task.build_model()), batch, 0)


def assert_exports_give_the_runs_logits(project, run, base, folder):
    tokens = torch.arange(280, len(AutoTokenizer.from_pretrained(base)))[None]
    for form in ("hub", "adapter"):  # export.py compares each with the run
        script(project, "export.py", run, "--format", form, "--output", folder / form).expect()
    merged, plain = load(folder / "hub"), load(base)
    plain.resize_token_embeddings(len(AutoTokenizer.from_pretrained(folder / "adapter")))
    adapted = PeftModel.from_pretrained(plain, folder / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=1e-4)
    return merged


def test_lora_trains_the_experts(tune, text_project, experts, run, tmp_path):
    flags = ["--task.lora_rank", 2, "--task.model_args", json.dumps(BALANCED), "--log_every", 1]
    tune(run, experts, *flags).expect_clean()
    assert 5 < rows(run)[0]["train/balancing_loss"] < rows(run)[0]["train/loss"]
    merged = assert_exports_give_the_runs_logits(text_project, run, experts, tmp_path).state_dict()
    joined = {k: v for k, v in load(experts).state_dict().items() if v.ndim == 3}
    assert len(joined) == 4 and not any(torch.equal(merged[k], v) for k, v in joined.items())


def with_new_tokens(chat_model, folder, is_tied):
    """Its end of a turn was never trained, and it has no row for one more token."""
    model, tokenizer = load(chat_model), AutoTokenizer.from_pretrained(chat_model)
    model.config.tie_word_embeddings = is_tied
    if not is_tied:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[-2:] = model.lm_head.weight.data.mean(0)
    tokenizer.add_tokens(["<sum>"], special_tokens=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_lora_learns_tokens_that_its_base_has_not(
    tune, text_project, chat_model, tmp_path, is_tied
):
    base, run = with_new_tokens(chat_model, tmp_path / "base", is_tied), tmp_path / "run"
    data = write_lines(tmp_path / "a.jsonl", [{"messages": chat("hi", "a <sum> cat")}] * 20)
    flags = ["--task.lora_rank", 4, "--task.data", data, "--optimizer.lr", 0.05, "--steps", 40]
    result = tune(run, base, *flags, "--eval_every", 40).expect_clean()
    assert "beside the adapters: <turn><done><sum>" in result.output
    assert max(value.numel() for value in weights(run).values()) < 16 * 16
    merged = assert_exports_give_the_runs_logits(text_project, run, base, tmp_path)
    ids, _ = label_by_hand(AutoTokenizer.from_pretrained(base), chat("hi", "a <sum> cat"))
    chances = merged(torch.tensor([ids[:-2]])).logits[0, -1].softmax(0)
    assert chances.argmax() == ids[-2] and chances[ids[-2]] > 2 * chances[ids[1]]  # their rows


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["experts", "tokens", "tokens without LoRA"])
def test_they_train_alike_under_fsdp(tune, experts, chat_model, run, tmp_path, kind):
    base = experts if kind == "experts" else with_new_tokens(chat_model, tmp_path / "base", True)
    flags = ["--optimizer.name", "sgd", "--optimizer.lr", 0.1]
    flags += ["--task.lora_rank", 2] * ("without" not in kind)
    flags += ["--task.model_args", json.dumps(BALANCED)] * (kind == "experts")
    tune(tmp_path / "alone", base, *flags).expect_clean()
    tune(run, base, *flags, "--parallel", "fsdp", "--stop_at", 2, ranks=2).expect()
    tune(run, base, ranks=2).expect()
    assert parameter_distance(run, tmp_path / "alone") < 1e-5


def test_the_scripts_remember_the_form(tune, text_project, chat_model, run, tmp_path):
    base = shutil.copytree(chat_model, tmp_path / "base")
    GenerationConfig(repetition_penalty=100.0).save_pretrained(base)
    data = write_lines(tmp_path / "a.jsonl", [{"messages": chat("cat", "cat cat cat")}] * 20)
    flags = ["--task.data", data, "--optimizer.lr", 0.03, "--steps", 40, "--eval_every", 40]
    tune(run, base, *flags).expect()
    predict = [text_project, "predict.py", run, "cat", "--temperature", 0, "--length", 20]
    assert "cat\ncat cat cat\n" in script(*predict).expect().output
    assert "cat\ncat cat cat\n" not in script(*predict, "--no-chat").expect().output

    text = shutil.copy(data, tmp_path / "chats.txt")
    flags = ["--task.data", text, "--task.messages_field", "messages"]
    script(text_project, "evaluate.py", run, *flags).expect_mistake("is plain text")

    write_lines(data, [{"prompt": f"{n}", "completion": "cat"} for n in range(20)])
    tune(tmp_path / "pairs", base, "--task.data", data).expect()
    script(text_project, "predict.py", tmp_path / "pairs", "a", "--chat").expect_mistake(
        "leave out"
    )


@pytest.mark.gpu
@two_gpus
def test_adapted_experts_train_on_gpus(tune, experts, run):
    flags = ["--task.lora_rank", 2, "--task.model_args", json.dumps(BALANCED), "--log_every", 1]
    flags += ["--device", "cuda", "--num_workers", 0, "--micro_batch_size", 6]
    start = partial(tune, run, experts, *flags, before=[see_gpus(2)])
    start().expect_mistake("under DataParallel", "torchrun.sh")
    start(ranks=2).expect()
    assert 5 < rows(run)[0]["train/balancing_loss"] < 20
    assert all(value.any() for key, value in weights(run).items() if "experts" in key)
