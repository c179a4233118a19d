"""Fine-tune a chat model, whole or with LoRA, and take it to transformers and peft."""

import json
import shutil
from signal import SIGKILL, SIGTERM

import pytest
import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from support.faults import in_update, send
from support.processes import start_training
from support.projects import (
    assert_same_run,
    meta,
    parameter_distance,
    rows,
    script,
    trainer,
    weights,
)
from support.texts import TINY_HF, chat, label_by_hand, unequal_chats, write_lines

CHATS = unequal_chats(24)
LORA = ["--task.lora_rank", 2, "--task.lora_dropout", 0.1, "--ema_decay", 0.5]
SGD = ["--optimizer.name", "sgd", "--optimizer.lr", 0.1]
pytestmark = pytest.mark.xdist_group("chat")


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    write_lines(folder / "train.jsonl", CHATS[:18])
    write_lines(folder / "val.jsonl", CHATS[18:])
    return folder


@pytest.fixture(scope="module")
def tune(text_project, chat_model, chats):
    def tune(run, *flags, ranks=None, before=()):
        shared = [*TINY_HF, "--task.model", chat_model, "--task.data", chats, "--output_dir", run]
        shared += ["--task.context_length", 128, "--steps", 6, "--eval_every", 3]
        return start_training(text_project, [*shared, *flags], ranks, before).wait()

    return tune


@pytest.fixture(scope="module")
def adapted(tune, tmp_path_factory):
    run = tmp_path_factory.mktemp("adapted") / "run"
    tune(run, *LORA, *SGD, "--eval_at_start").expect_clean()
    return run


def validation_loss(model, folder):
    """transformers' own, on labels that share no code with the project."""
    total, count = 0, 0
    for record in CHATS[18:]:
        ids, labels = label_by_hand(AutoTokenizer.from_pretrained(folder), record["messages"])
        trained = sum(label != -100 for label in labels)
        total += model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * trained
        count += trained
    return total / count


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_the_first_loss_is_that_of_transformers(adapted, chat_model):
    expected = validation_loss(load(chat_model), chat_model)
    assert rows(adapted)[0]["val/loss"] == pytest.approx(expected, abs=1e-5)
    assert rows(adapted)[-1]["val/loss"] < expected - 0.05
    report = (adapted / "data_report.txt").read_text()
    assert "<turn>assistant\n⟦" in report and "Share of real tokens, with packing" in report


def test_a_checkpoint_holds_only_what_trains(adapted):
    assert [key for key in weights(adapted) if "lora_" not in key] == ["frozen_base_digest"]
    assert trainer(adapted)["ema"].keys() == weights(adapted).keys()
    assert len(trainer(adapted)["optimizer"]["state"]) == len(weights(adapted)) - 1
    assert meta(adapted)["format_version"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_it_resumes_exactly_on_several_processes(tune, adapted, run, tmp_path, mode):
    flags = [*LORA, *SGD, "--eval_at_start", "--parallel", mode, "--task.activation_checkpointing"]
    tune(tmp_path / "unbroken", *flags, ranks=2).expect_clean()
    tune(run, *flags, ranks=2, before=[in_update(2, send(SIGTERM))]).expect(143)
    tune(run, ranks=2).expect()
    assert_same_run(run, tmp_path / "unbroken")
    assert parameter_distance(run, adapted) < 1e-5
    assert rows(run)[-1]["val/loss"] == pytest.approx(rows(adapted)[-1]["val/loss"], abs=1e-5)


@pytest.mark.slow
def test_the_base_may_stay_in_bf16_and_a_resume_notices_another(
    tune, adapted, chat_model, tmp_path
):
    base, run = shutil.copytree(chat_model, tmp_path / "base"), tmp_path / "run"
    flags = [*LORA, *SGD, "--task.model", base, "--task.base_dtype", "bf16", "--save_every", 2]
    tune(tmp_path / "unbroken", *flags).expect_clean()
    tune(run, *flags, before=[in_update(5, send(SIGKILL))]).expect(-SIGKILL)
    tune(run, *flags).expect()
    assert_same_run(run, tmp_path / "unbroken")
    assert {value.dtype for value in weights(run).values()} == {torch.float32, torch.uint8}
    assert rows(run)[-1]["val/loss"] == pytest.approx(rows(adapted)[-1]["val/loss"], abs=0.05)

    base = base.rename(tmp_path / "moved")
    flags += ["--task.model", base]
    tune(run, *flags, "--steps", 7).expect()
    changed = load(base)
    changed.model.norm.weight.data[0] += 1
    changed.save_pretrained(base)
    tune(run, *flags, "--steps", 8).expect_mistake("trained on another base")
    assert meta(run)["step"] == 7


def test_an_export_says_what_it_cannot_hold(tune, text_project, run, tmp_path):
    flags = ["--task.lora_targets", "lm_head", "--task.model_args", "{rms_norm_eps: 0.1}"]
    tune(run, *LORA, *flags, "--steps", 1).expect()
    export = [text_project, "export.py", run, "--output", tmp_path / "exported", "--format"]
    script(*export, "hub").expect_mistake("cannot be merged", "--format adapter")
    assert "**{'rms_norm_eps': 0.1}" in script(*export, "adapter").expect().output
    tune(tmp_path / "next", "--task.model", tmp_path / "exported").expect_mistake("only an adapter")


def test_adapters_alone_cannot_start_a_whole_model(tune, adapted, run):
    tune(run, "--init_from", adapted, "--task.lora_rank", "null").expect_mistake("--format hub")


@pytest.mark.parametrize("form", ["adapter", "hub"])
def test_an_export_gives_the_runs_own_loss_and_answer(
    text_project, adapted, chat_model, tmp_path, form
):
    latest, folder = adapted / "checkpoints/latest", tmp_path / "exported"
    script(text_project, "export.py", latest, "--format", form, "--output", folder).expect_clean()
    model = load(folder) if form == "hub" else PeftModel.from_pretrained(load(chat_model), folder)
    assert validation_loss(model, folder) == pytest.approx(rows(adapted)[-1]["val/loss"], abs=1e-5)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(
        chat("the cat"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    written = model.generate(**asked, max_new_tokens=8)[0, asked["input_ids"].shape[1] :]
    flags = [
        "the cat",
        "--chat",
        "--temperature",
        0,
        "--length",
        8,
        "--output",
        tmp_path / "a.jsonl",
    ]
    script(text_project, "predict.py", latest, *flags).expect()
    answer = json.loads((tmp_path / "a.jsonl").read_text())["completion"]
    assert answer == tokenizer.decode(written).strip() != ""


def test_a_new_run_starts_from_the_adapters(tune, adapted, run, tmp_path):
    start = ["--init_from", adapted / "checkpoints/latest", "--eval_at_start", "--steps", 1]
    tune(run, *start).expect_clean()
    assert rows(run)[0]["val/loss"] == pytest.approx(rows(adapted)[-1]["val/loss"], abs=1e-5)
    tune(tmp_path / "wider", *start, "--task.lora_rank", 4).expect_mistake("another rank")


def test_the_check_finds_nothing_wrong(tune, run):
    assert "<done>⟧" in tune(run, *LORA, "--check").expect_clean().output


def test_a_whole_model_learns_to_stop_and_its_export_stops_too(
    tune, text_project, chat_model, tmp_path
):
    base, run, folder = (
        shutil.copytree(chat_model, tmp_path / "base"),
        tmp_path / "run",
        tmp_path / "hub",
    )
    GenerationConfig(eos_token_id=0, do_sample=True, top_k=1).save_pretrained(base)
    data = write_lines(
        tmp_path / "a.jsonl", [{"messages": chat("hi", "a cat", "and", "a dog")}] * 20
    )
    tune(
        run,
        "--task.model",
        base,
        "--task.data",
        data,
        "--steps",
        40,
        "--optimizer.lr",
        0.03,
        "--eval_every",
        40,
        "--task.overlap=keep",
    ).expect()
    flags = ["hi", "--chat", "--temperature", 0, "--output", tmp_path / "answers.jsonl"]
    script(text_project, "predict.py", run, *flags).expect()
    assert json.loads((tmp_path / "answers.jsonl").read_text())["completion"] == "a cat"

    script(text_project, "export.py", run, "--format", "hub", "--output", folder).expect_clean()
    tokenizer, generation = (
        AutoTokenizer.from_pretrained(folder),
        GenerationConfig.from_pretrained(folder),
    )
    assert generation.top_k == 1 and tokenizer.eos_token_id in generation.eos_token_id
    written = transformers.pipeline("text-generation", str(folder))(chat("hi"), max_new_tokens=20)
    assert written[0]["generated_text"][-1]["content"] == "a cat"
