"""The language model's loss in chunks, beside the same loss on whole logits."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from generated import generate_project, write_tokenizer
from timing import Bench, Clock, enter, print_table

CONTEXT, WIDTH = 256, 256
FEW_WORDS, MANY_WORDS = 257, 50_257
FEW_TOKENS, MANY_TOKENS = 1024, 4096


def passes(
    project: Path,
    model_name: str,
    vocabulary: int,
    tokens: int,
    is_training: bool,
    is_whole: bool,
    clock: Clock,
) -> None:
    enter(project)
    from tasks.language_model.settings import Settings
    from tasks.language_model.task import LanguageModel
    from utils.distributed import init_training

    device = init_training(clock.device).device
    sizes = {"layers": 1, "width": WIDTH} if model_name == "gpt" else {}
    task = LanguageModel(
        Settings(model=model_name, pretrained=False, model_args=sizes, tokenizer=f"{vocabulary}")
    )
    model: Any = task.build_model().to(device)
    model.takes_targets = model.takes_targets and not is_whole
    batch = tuple(torch.randint(vocabulary, (2, tokens // CONTEXT, CONTEXT), device=device))
    while True:
        with torch.set_grad_enabled(is_training):
            loss, _ = task.loss(model, batch, 0)
        if is_training:
            loss.backward()
        clock.tick()


def compare(bench: Bench, project: Path, name: str, is_training: bool) -> None:
    timings = {}
    for size in itertools.product((FEW_WORDS, MANY_WORDS), (FEW_TOKENS, MANY_TOKENS)):
        work = partial(passes, project, name, *size, is_training)
        turns = bench.repeats if size == (MANY_WORDS, MANY_TOKENS) else 1
        contenders = {"in chunks": partial(work, False), "whole": partial(work, True)}
        timings[size] = replace(bench, repeats=turns).time_turns(1, contenders)

    title = f"{name}, {'training' if is_training else 'evaluating'} {MANY_TOKENS} tokens"
    largest = timings[MANY_WORDS, MANY_TOKENS]
    print_table(title, "ms", {kind: timing.milliseconds for kind, timing in largest.items()})
    for kind in largest:
        # With few words, the memory grows by the layer's activations alone.
        of_the_layer, of_all = (
            timings[words, MANY_TOKENS][kind].peak_bytes
            - timings[words, FEW_TOKENS][kind].peak_bytes
            for words in (FEW_WORDS, MANY_WORDS)
        )
        logits = (MANY_TOKENS - FEW_TOKENS) * (MANY_WORDS - FEW_WORDS)
        own, with_layer = (of_all - of_the_layer) / logits, of_all / logits
        print(f"  {kind}: {own:.2f} bytes a logit; {with_layer:.2f} with the layer's", flush=True)


def loss(bench: Bench) -> None:
    """With one narrow layer, so that nearly all of the time is the loss's."""
    from transformers import Gemma2Config, LlamaConfig

    project = generate_project(bench.folder, task="language_model")
    for vocabulary in (FEW_WORDS, MANY_WORDS):
        write_tokenizer(project / f"{vocabulary}", vocabulary)
    sizes: dict[str, Any] = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    LlamaConfig(**sizes).save_pretrained(project / "llama")
    Gemma2Config(**sizes).save_pretrained(project / "gemma2")
    for name, is_training in [("gpt", True), ("gpt", False), ("llama", True), ("gemma2", True)]:
        compare(bench, project, name, is_training)
