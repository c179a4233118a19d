"""Under FSDP2 a model is built empty, and its shards get the very weights of a plain start."""

import json
import shutil
from functools import partial

import pytest
import torch
from torch import nn

from support.faults import before_call
from support.processes import on_ranks
from support.projects import assert_same_run, meta, parameter_distance, rows, script, weights
from support.texts import TINY_GPT, TINY_HF, unequal_pairs, write_lines
from utils.distributed import gather_objects
from utils.fsdp.empty_models import empty_parameters
from utils.fsdp.first_weights import fill_shards
from utils.parallel import wrap_model
from utils.seeding import preserve_rng
from utils.sharding import whole_tensor

FSDP = ["--parallel", "fsdp", "--checkpoint_format", "sharded"]
SGD = ["--optimizer.name", "sgd", "--steps", 4, "--eval_every", 2, "--eval_at_start"]
OPTED_IN = "def can_start_sharded(self):\n    return True\n"


def _require_an_empty_model():
    import utils.fsdp.wrapping

    shard_model = utils.fsdp.wrapping.shard_model

    def checked(model, *arguments):
        assert all(parameter.is_meta for parameter in model.parameters())
        shard_model(model, *arguments)

    utils.fsdp.wrapping.shard_model = checked


def _fail():
    raise AssertionError("a resume needs no first weights")


EMPTY = [_require_an_empty_model]
NOT_FILLED = [*EMPTY, before_call("utils.fsdp.first_weights.fill_shards", 1, _fail)]


@pytest.mark.cross_product
@pytest.mark.parametrize("kind", ["gpt", "published", "from scratch", "lora", "packed"])
def test_it_is_the_run_of_ddp_and_resumes_exactly(train_text, hf_model, tmp_path, kind):
    hf = [*TINY_HF, "--task.model", hf_model]
    pairs = write_lines(tmp_path / "pairs.jsonl", unequal_pairs(60))
    flags = {
        "gpt": [*TINY_GPT, "--weight_init", "orthogonal", "--task.activation_checkpointing"],
        "published": [*hf, "--ema_decay", 0.9, "--task.activation_checkpointing"],
        "from scratch": [*hf, "--task.pretrained", "false"],
        "lora": [*hf, "--task.lora_rank", 2, "--ema_decay", 0.9],
        "packed": [*TINY_GPT, "--task.data", pairs, "--task.context_length", 64],
    }[kind] + SGD
    ddp, fsdp, resumed = tmp_path / "ddp", tmp_path / "fsdp", tmp_path / "resumed"
    train_text(ddp, *flags, ranks=2).expect()
    output = train_text(fsdp, *flags, *FSDP, ranks=3, before=EMPTY).expect().output
    assert "computed whole" not in output and "whole model" not in output
    assert rows(fsdp)[0]["val/loss"] == pytest.approx(rows(ddp)[0]["val/loss"], rel=1e-6)
    assert rows(fsdp)[-1]["val/loss"] == pytest.approx(rows(ddp)[-1]["val/loss"], rel=1e-5)
    assert parameter_distance(fsdp, ddp) < 1e-5
    assert meta(fsdp).get("base") == meta(ddp).get("base")
    assert "cannot keep records" not in output

    shutil.copytree(fsdp, resumed, symlinks=True)
    shutil.rmtree(resumed / "checkpoints/step_00000004")
    data = ["--task.data", pairs] if kind == "packed" else []
    train_text(resumed, *data, ranks=3, before=EMPTY if kind == "lora" else NOT_FILLED).expect()
    assert_same_run(resumed, fsdp)


ARCHITECTURES = {
    "gpt2": {},
    "gemma2": {"head_dim": 8},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "mixtral": {"num_local_experts": 3},  # whose published experts are joined as they are loaded
    "mamba": {},
}


def _compare_with_plain_models(world, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 1}
    tokens = torch.arange(12).view(2, 6)
    for name, options in ARCHITECTURES.items():
        configuration = AutoConfig.for_model(name, **sizes, **options)
        draw = partial(AutoModelForCausalLM.from_config, configuration, dtype=torch.float32)
        place = folder / name
        torch.manual_seed(1)
        draw().save_pretrained(place, max_shard_size="10KB")  # which only rank 0 does
        gather_objects(None)
        for build in (draw, partial(AutoModelForCausalLM.from_pretrained, place)):
            torch.manual_seed(0)
            plain, next_number = build().eval(), torch.rand(1)
            torch.manual_seed(0)
            with preserve_rng(), empty_parameters():
                model = draw().eval()
            fill_shards(wrap_model(model, "fsdp", device=world.device), build)
            assert torch.rand(1) == next_number
            state = {key: whole_tensor(value) for key, value in model.state_dict().items()}
            torch.testing.assert_close(state, dict(plain.state_dict()), rtol=0, atol=0)
            with torch.no_grad():
                assert torch.equal(model(tokens).logits, plain(tokens).logits), name


@pytest.mark.slow
def test_other_architectures_get_the_same_bits_drawn_or_published(tmp_path):
    on_ranks(3, _compare_with_plain_models, tmp_path)


def _measure_the_build(world):
    held = []

    def build():
        layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(20)))
        for layer in layers:
            nn.init.trunc_normal_(layer.weight)
            layer.weight.data[3].zero_()
            held.append(sum(p.untyped_storage().nbytes() for p in layers.parameters()))
        return layers

    with empty_parameters():
        model = build()
    held.clear()
    fill_shards(wrap_model(model, "fsdp", device=world.device), build)
    return max(held) / (64 * 64 * 4)


def test_only_one_matrix_is_whole_at_a_time():
    assert on_ranks(2, _measure_the_build) == [1, 1]


OWN_MODEL = """
def build_model(self):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 3))
    model[2].weight = model[1].weight
    model.register_buffer("drawn", torch.randn(3))
    with torch.no_grad():
        {}
    return model
"""


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("line", "needs_whole"),
    [
        ("nn.init.orthogonal_(model[0].weight); model[1].weight.mul_(0.5)", False),
        ("model[0].weight.is_meta or model[0].weight.detach().numpy().fill(0.1)", False),
        ("model[0].weight.div_(model[0].weight.norm())", True),
        ("model.drawn.copy_(model[0].weight.std()) if self.building != 'empty' else 0", True),
    ],
)
def test_an_own_task_opts_in_with_one_method(own_task, tmp_path, line, needs_whole):
    task = own_task(OPTED_IN + OWN_MODEL.format(line))
    task.train(tmp_path / "alone", *SGD).expect()
    output = task.train(tmp_path / "fsdp", *SGD, *FSDP, ranks=2, before=EMPTY).expect().output
    assert ("the whole model is built once" in output) == needs_whole
    assert parameter_distance(tmp_path / "fsdp", tmp_path / "alone") < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("model[3].noise = torch.randn(3)", "3.noise is random"),
        ("model.scale = 1 if self.building == 'empty' else 2", "model.scale has another value"),
        ("self.building == 'empty' or model.append(nn.Linear(3, 3))", "gives another 4.bias"),
    ],
)
def test_what_a_resume_would_get_wrong_is_refused(own_task, run, line, words):
    task = own_task(OPTED_IN + OWN_MODEL.format(line))
    task.train(run, *FSDP, ranks=2).expect_mistake(words, "--sharded_start false")
    task.train(run, *FSDP, "--sharded_start", "false", ranks=2).expect()


@pytest.mark.parametrize(
    "line", ["model[0].weight.std().item()", "model[0].weight.is_meta or model[0].weight.tolist()"]
)
def test_code_that_needs_values_is_told_the_way_out(own_task, run, line):
    task = own_task(OPTED_IN + OWN_MODEL.format(line))
    assert "--sharded_start false" in task.train(run, *FSDP, ranks=1).expect(1).output


def test_a_start_from_a_hub_folder_gets_the_weights_that_transformers_renames(
    train_text, hf_model, tmp_path
):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = shutil.copytree(hf_model, tmp_path / "mixtral")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 290}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    published = AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **sizes))
    published.save_pretrained(folder)
    flags = [*TINY_HF, "--task.model", folder, "--task.pretrained", "false", "--init_from", folder]
    flags += ["--optimizer.name", "sgd", "--optimizer.lr", 1e-20, "--steps", 1]
    train_text(tmp_path / "run", *flags, *FSDP, ranks=2, before=EMPTY).expect()
    torch.testing.assert_close(weights(tmp_path / "run"), dict(published.state_dict()))


def _export_in_small_parts():
    import tasks.language_model.huggingface

    tasks.language_model.huggingface.LARGEST_FILE = "10KB"


@pytest.mark.slow
def test_a_hub_export_comes_in_parts_and_starts_a_run(text_project, train_text, hf_model, tmp_path):
    from transformers import AutoModelForCausalLM

    run, folder = tmp_path / "run", tmp_path / "hub"
    flags = [*TINY_HF, "--task.model", hf_model, *SGD]
    train_text(run, *flags, *FSDP, ranks=2).expect()
    latest = run / "checkpoints/latest"
    export = [latest, "--format", "hub", "--output", folder]
    script(text_project, "export.py", *export, before=[_export_in_small_parts]).expect()
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hub", "run"]
    exported = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(dict(exported), weights(run), rtol=0, atol=0)

    last = pytest.approx(rows(run)[-1]["val/loss"], rel=1e-5)
    for name, source in [("from_hub", folder), ("from_shards", latest)]:
        start = [*flags, *FSDP, "--init_from", source, "--stop_at", 1]
        train_text(tmp_path / name, *start, ranks=3, before=EMPTY).expect()
        assert rows(tmp_path / name)[0]["val/loss"] == last
    scored = script(
        text_project, "evaluate.py", latest, "--parallel", "fsdp", ranks=3, before=EMPTY
    )
    assert json.loads(scored.expect().output.splitlines()[-1])["loss"] == last
