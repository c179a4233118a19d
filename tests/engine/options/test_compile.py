"""`--compile` makes one graph of the model and the loss, and makes it once."""

import os
import re
import shutil
import tempfile
from functools import partial
from signal import SIGUSR1

import pytest
import torch

from engine.options.compiling import compile_loss
from support.faults import in_update, send
from support.projects import EVERYTHING, TINY, assert_same_run, logged, rows, weights
from support.texts import TINY_GPT, TINY_HF
from utils.errors import UsageError


def _compile_without_a_c_compiler(fullgraph=False):
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs):
        print("compiled a graph", flush=True)
        return aot_eager(graph, inputs)

    compile = torch.compile
    torch.compile = lambda function, mode=None: compile(
        function, backend=backend, fullgraph=fullgraph
    )


IN_ONE_GRAPH = [partial(_compile_without_a_c_compiler, fullgraph=True)]
SHORT = ["--steps", 6, "--eval_every", 2, "--log_every", 1, "--optimizer.name", "sgd"]


def assert_same_numbers(run, reference):
    assert logged(run) == [pytest.approx(row, rel=1e-4) for row in logged(reference)]


@pytest.mark.cross_product
@pytest.mark.parametrize("ranks", [None, 2])
def test_images_need_one_graph_also_with_a_short_last_batch(train, run, tmp_path, ranks):
    train(tmp_path / "plain", *TINY, *SHORT).expect()
    flags = [*TINY, *SHORT, "--compile"]
    output = train(run, *flags, ranks=ranks, before=IN_ONE_GRAPH).expect_clean().output
    assert output.count("compiled a graph") == (ranks or 1) and rows(run)[-1]["val/samples"] % 4
    assert_same_numbers(run, tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt", "pretrained"])
def test_text_needs_one_graph_and_one_for_a_chunks_loss(train_text, hf_model, run, tmp_path, kind):
    flags = [*TINY_GPT, *SHORT]
    if kind == "pretrained":
        flags = [*TINY_HF, *SHORT, "--task.model", hf_model]
        flags += ["--task.model_args", "{attention_dropout: 0.0}"]
    train_text(tmp_path / "plain", *flags).expect()
    output = (
        train_text(run, *flags, "--compile", ranks=1, before=IN_ONE_GRAPH).expect_clean().output
    )
    assert output.count("compiled a graph") == 2
    assert_same_numbers(run, tmp_path / "plain")


def test_a_loss_may_follow_the_step_and_be_a_mean(own_task, run, tmp_path):
    task = own_task(
        """
        def loss(self, model, batch, step):
            return Mean((model(batch[0]) * (1 + step / 10)).square().mean()), {}
        """
    )
    task.train(tmp_path / "plain", *SHORT).expect()
    output = task.train(run, *SHORT, "--compile", before=IN_ONE_GRAPH).expect().output
    assert output.count("compiled a graph") == 1
    assert_same_numbers(run, tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_compiled_run_resumes_exactly(train, resume, run, tmp_path, parallel):
    flags = [*EVERYTHING, "--compile", "--steps", 8, "--parallel", parallel]
    quick = [_compile_without_a_c_compiler]
    output = train(tmp_path / "unbroken", *flags, ranks=2, before=quick).expect().output
    assert "compiled a graph" in output
    train(run, *flags, ranks=2, before=[*quick, in_update(3, send(SIGUSR1))]).expect(75)
    resume(run, ranks=2, before=quick).expect()
    assert_same_run(run, tmp_path / "unbroken")
    assert "stem.0.weight" in weights(run)


@pytest.mark.slow
def test_empty_recomputed_blocks_in_bf16_are_compiled_once(train_text, run, tmp_path):
    flags = [*TINY_GPT, "--parallel", "fsdp", "--precision", "bf16", "--steps", 3]
    flags += ["--task.activation_checkpointing", "--checkpoint_format", "sharded"]
    flags += ["--task.model_args", "{layers: 3, width: 16, heads: 1}", "--task.sample_length", 0]
    train_text(tmp_path / "plain", *flags, ranks=2).expect()
    quick = [_compile_without_a_c_compiler]
    output = train_text(run, *flags, "--compile", ranks=2, before=quick).expect().output
    graphs = output.count("compiled a graph")
    flags += ["--task.model_args", "{layers: 1, width: 16, heads: 1}", "--compile"]
    output = train_text(tmp_path / "one", *flags, ranks=2, before=quick).expect().output
    assert 0 < graphs == output.count("compiled a graph")
    loss = rows(run)[-1]["val/loss"]
    assert loss == pytest.approx(rows(tmp_path / "plain")[-1]["val/loss"], rel=1e-3)


def _print_cache_use():
    from torch._dynamo.utils import counters

    print("cache:", counters["inductor"]["fxgraph_cache_miss"], "missed")


def _move_to(folder):
    os.environ["TMPDIR"], tempfile.tempdir = str(folder), None
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_start_on_another_node_finds_what_was_compiled(own_task, run, tmp_path):
    task, misses = own_task(), []
    for node, last_step in [("first", 2), ("second", 4)]:
        (tmp_path / node).mkdir()
        before = [partial(_move_to, tmp_path / node), in_update(2, _print_cache_use)]
        flags = ["--compile", "--compile_mode", "reduce-overhead", "--stop_at", last_step]
        output = task.train(run, *flags, before=before).expect().output
        misses += re.findall(r"cache: (\d+) missed", output)
    assert misses == ["2", "0"]  # the forward and the backward graph


def test_a_mode_that_cannot_be_followed_is_refused(train, run):
    flags = [*TINY, "--compile_mode", "reduce-overhead"]
    train(run, *flags).expect_mistake("needs --compile")
    for parallel, words in [("fsdp", "CUDA graphs"), ("dp", "DataParallel")]:
        with pytest.raises(UsageError, match=words):
            compile_loss(None, None, None, "reduce-overhead", parallel)
