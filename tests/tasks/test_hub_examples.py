"""The four examples that a `task` answer makes of a method, each against plain code."""

import functools
import math

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.projects import (
    TEMPLATE,
    assert_same_run,
    generate,
    logged,
    parameter_distance,
    rows,
    script,
    trainer,
    weights,
    write_images,
)
from support.texts import prose, write_lines
from utils.reading.records import hold_out
from utils.seeding import seed_device

WORDS = prose(4000).split()
SGD = [
    *("--optimizer.name", "sgd", "--optimizer.lr", 0.01, "--optimizer.weight_decay", 0),
    *("--clip.mode", "none", "--scheduler.name", "constant", "--scheduler.warmup_steps", 0),
    *("--device", "cpu", "--log_every", 1),
]


def text(number):
    return " ".join(WORDS[number : number + 1 + number % 4])


def records_of(count, **fields):
    return [{key: make(n) for key, make in fields.items()} for n in range(count)]


RECORDS = {
    "text_classification": records_of(60, text=lambda n: f"{n} {text(n)}", label=lambda n: n % 11),
    "seq2seq": records_of(60, source=lambda n: f"{n} {text(n)}", target=lambda n: text(n + 1)),
    "preference": records_of(60, prompt=str, chosen=text, rejected=lambda n: text(n + 2)),
}


@pytest.fixture(scope="module")
def example(tmp_path_factory, hf_model):
    """A project, a tiny model without dropout, and the flags for that and for a user's data."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        project, model = generate(folder, task=name), folder / "model"
        if name == "diffusion":
            data = write_images(folder / "pictures", {"a": 30, "b": 30}, size=(12, 9))
            return project, None, ["--task.data", data, "--task.size", 8, "--task.width", 4]
        tokenizer = transformers.AutoTokenizer.from_pretrained(hf_model, pad_token="</s>")
        tokenizer.save_pretrained(model)
        torch.manual_seed(0)
        tiny_model(name, len(tokenizer)).save_pretrained(model)
        data = write_lines(folder / "data.jsonl", RECORDS[name])
        return project, model, ["--task.model", model, "--task.data", data, "--task.max_length", 24]

    return make


def tiny_model(name, vocabulary):
    if name == "seq2seq":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        ids = {"pad_token_id": 1, "decoder_start_token_id": 0, "eos_token_id": 1}
        config = transformers.T5Config(vocab_size=vocabulary, dropout_rate=0.0, **sizes, **ids)
        config.initializer_factor = 3.0  # or it would only repeat its first token
        return transformers.T5ForConditionalGeneration(config)
    if name == "preference":  # with dropout, which the task must switch off
        config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=16, n_layer=1, n_head=2)
        config.bos_token_id, config.eos_token_id = 0, 1
        return transformers.GPT2LMHeadModel(config)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=vocabulary, num_labels=11, **sizes, **off)
    return transformers.BertForSequenceClassification(config)


def train(project, run, *flags, ranks=None):
    return script(project, "train.py", "--output_dir", run, *SGD, *flags, ranks=ranks).expect()


def assert_two_plain_steps(run, model, loss_of_all):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for row in [row for row in rows(run) if "train/loss" in row]:
        loss = loss_of_all()
        assert row["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert row["step"] == 2
    torch.testing.assert_close(weights(run), model.state_dict(), rtol=0, atol=1e-4)


def whole_steps(records):
    return ["--steps", 2, "--batch_size", len(records), "--accumulation_steps", len(records)]


def export(project, run, folder):
    script(project, "export.py", run, "--format", "hub", "--output", folder).expect()
    return folder


def test_text_classification_is_plain_transformers(example, run, tmp_path):
    project, folder, flags = example("text_classification")
    splits = hold_out(RECORDS["text_classification"], "text")
    train(project, run, *flags, *whole_steps(splits["train"]), "--eval_every", 2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts, labels = ([record[key] for record in splits["train"]] for key in ("text", "label"))
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    assert_two_plain_steps(run, model, lambda: model(**inputs, labels=torch.tensor(labels)).loss)

    classify = transformers.pipeline(
        "text-classification", str(export(project, run, tmp_path / "hub"))
    )
    hits = [classify(each["text"])[0]["label"] == str(each["label"]) for each in splits["val"]]
    assert rows(run)[-1]["val/accuracy"] == pytest.approx(sum(hits) / len(hits))
    predicted = script(project, "predict.py", run, "some words").expect().output
    predicted = next(line for line in predicted.splitlines() if line.startswith("some words,"))
    (expected,) = classify("some words")
    assert predicted.split(",")[1] == expected["label"]
    assert float(predicted.split(",")[2]) == pytest.approx(expected["score"], abs=1e-4)


def test_seq2seq_is_plain_transformers(example, run, tmp_path):
    project, folder, flags = example("seq2seq")
    splits = hold_out(RECORDS["seq2seq"], "source")
    budget = ["--task.max_tokens", 100, "--task.micro_batches", 99]
    train(project, run, *flags, *budget, "--epochs", 2)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"padding": True, "truncation": True, "max_length": 24, "return_tensors": "pt"}
    inputs, targets = (
        tokenizer([each[key] for each in splits["train"]], **options)
        for key in ("source", "target")
    )
    labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
    assert_two_plain_steps(run, model, lambda: model(**inputs, labels=labels).loss)

    hub = export(project, run, tmp_path / "hub")
    best = transformers.AutoModelForSeq2SeqLM.from_pretrained(hub)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub)
    ids = [
        best.generate(**tokenizer([r["source"]], **options), max_length=24) for r in splits["val"]
    ]
    written = [tokenizer.decode(each[0], skip_special_tokens=True) for each in ids]
    chrf = sacrebleu.corpus_chrf(written, [[each["target"] for each in splits["val"]]]).score
    assert max(row["val/chrf"] for row in rows(run)) == pytest.approx(chrf) != 0


def test_preference_begins_at_ln_2_and_is_plain_dpo(example, run, tmp_path):
    project, folder, flags = example("preference")
    torch.manual_seed(1)
    tiny_model("preference", 290).save_pretrained(tuned := tmp_path / "tuned")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    records = hold_out(
        [{**r, "prompt": tokenizer.encode(r["prompt"])} for r in RECORDS["preference"]], "prompt"
    )["train"]
    flags = [*flags, "--init_from", tuned, "--task.beta", 2, "--optimizer.lr", 0.01]
    train(project, run, *flags, *whole_steps(records), "--stop_at", 1)
    train(project, run)
    assert rows(run)[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-7)
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(tuned) for _ in "12")

    def gain(prompt, answer):
        ids = (prompt + tokenizer.encode(answer, add_special_tokens=False) + [1])[:24]
        labels = torch.tensor([[-100] * len(prompt) + ids[len(prompt) :]])
        own, first = (each(torch.tensor([ids]), labels=labels).loss for each in (model, reference))
        return (first.detach() - own) * (len(ids) - len(prompt))

    def dpo():
        margins = [
            gain(r["prompt"], r["chosen"]) - gain(r["prompt"], r["rejected"]) for r in records
        ]
        return -F.logsigmoid(2 * torch.stack(margins)).mean()

    assert_two_plain_steps(run, model, dpo)


def test_diffusion_is_plain_flow_matching_with_an_average_and_pictures(example, run, monkeypatch):
    project, _, flags = example("diffusion")
    train(project, run, *flags, "--steps", 2, "--save_every", 1, "--eval_every", 2)
    first, second = weights(run, "step_00000001"), weights(run)
    average = {key: (0.99 * first[key] + second[key]) / 1.99 for key in first}
    torch.testing.assert_close(trainer(run)["ema"], average)

    monkeypatch.syspath_prepend(TEMPLATE / "examples")
    from diffusion.settings import Settings
    from diffusion.task import Diffusion

    task = Diffusion(Settings(data=flags[1], size=8, width=4))
    model, pictures = task.build_model(), task.build_dataset("val").tensors[0] / 127.5 - 1
    model.load_state_dict(average)
    seed_device(torch.device("cpu"), "evaluate", 0)
    noise, t = torch.randn_like(pictures), torch.rand(len(pictures), 1, 1, 1)
    errors = model((1 - t) * noise + t * pictures, t.flatten()) - (pictures - noise)
    assert rows(run)[-1]["val/loss"] == pytest.approx(errors.square().mean().item(), rel=1e-5)
    (shown,) = EventAccumulator(str(run / "tensorboard")).Reload().Images("samples")
    assert (shown.width, shown.height) == (64, 16)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RECORDS, "diffusion"])
def test_it_is_short_passes_the_check_and_is_one_run_across_a_stop(example, tmp_path, run, name):
    assert (
        sum(len(f.read_text().splitlines()) for f in TEMPLATE.glob(f"examples/{name}/*.py")) < 150
    )
    project, _, flags = example(name)
    flags = [*flags, "--steps", 4, "--batch_size", 12, "--micro_batch_size", 4, "--eval_every", 2]
    flags += ["--eval_batch_size", 2, *["--task.max_tokens", 60] * (name == "seq2seq")]
    assert "Note:" not in train(project, run, *flags, "--check").output
    train(project, tmp_path / "alone", *flags)
    train(project, tmp_path / "unbroken", *flags, "--parallel", "fsdp", ranks=2)
    train(project, run, *flags, "--parallel", "fsdp", "--stop_at", 3, ranks=2)
    train(project, run, ranks=2)
    assert_same_run(run, tmp_path / "unbroken")
    assert parameter_distance(run, tmp_path / "alone") < 1e-5
    assert logged(run) == [pytest.approx(r, rel=1e-3, abs=1e-5) for r in logged(tmp_path / "alone")]


def test_a_record_that_lacks_a_field_is_named(example, run, tmp_path):
    project, _, flags = example("preference")
    data = write_lines(
        tmp_path / "data.jsonl", [*RECORDS["preference"], {"prompt": "a", "chosen": "b"}]
    )
    result = script(project, "train.py", "--output_dir", run, *flags, "--task.data", data)
    result.expect_mistake("line 61", "`rejected`")


def test_two_spellings_of_a_label_are_no_two_classes(example, run, tmp_path):
    project, _, flags = example("text_classification")
    records = records_of(60, text=str, label=lambda n: ["good", "bad", " Good."][n % 3])
    flags = [*flags, "--task.data", write_lines(tmp_path / "data.jsonl", records)]
    script(project, "train.py", "--output_dir", run, *flags).expect_mistake("' Good.' and 'good'")
