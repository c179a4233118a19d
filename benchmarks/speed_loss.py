"""The language model's loss in chunks, beside the same loss on whole logits."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from generated import generate_project, write_tokenizer
from timing import Bench, Clock, enter, print_table

VOCABULARY, CONTEXT, WIDTH = 50_257, 256, 256
FEW_TOKENS, MANY_TOKENS = 1024, 4096


def passes(
    project: Path, model_name: str, tokens: int, is_training: bool, is_whole: bool, clock: Clock
) -> None:
    enter(project)
    from tasks.language_model.settings import Settings
    from tasks.language_model.task import LanguageModel
    from utils.distributed import init_training

    device = init_training(clock.device).device
    sizes = {"layers": 1, "width": WIDTH} if model_name == "gpt" else {}
    task = LanguageModel(
        Settings(model=model_name, pretrained=False, model_args=sizes, tokenizer="tokenizer")
    )
    model: Any = task.build_model().to(device)
    model.takes_targets = model.takes_targets and not is_whole
    batch = tuple(torch.randint(VOCABULARY, (2, tokens // CONTEXT, CONTEXT), device=device))
    while True:
        with torch.set_grad_enabled(is_training):
            loss, _ = task.loss(model, batch, 0)
        if is_training:
            loss.backward()
        clock.tick()


def loss(bench: Bench) -> None:
    """With one narrow layer, so that nearly all of the time and the memory are the loss's."""
    from transformers import Gemma2Config, LlamaConfig

    project = generate_project(bench.folder, task="language_model")
    write_tokenizer(project / "tokenizer", VOCABULARY)
    sizes: dict[str, Any] = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    LlamaConfig(**sizes).save_pretrained(project / "llama")
    Gemma2Config(**sizes).save_pretrained(project / "gemma2")
    for name, is_training in [("gpt", True), ("gpt", False), ("llama", True), ("gemma2", True)]:
        few, many = (
            bench.time_turns(
                1,
                {
                    kind: partial(passes, project, name, tokens, is_training, kind == "whole")
                    for kind in ("in chunks", "whole")
                },
            )
            for tokens in (FEW_TOKENS, MANY_TOKENS)
        )
        title = f"{name}, {'training' if is_training else 'evaluating'} {MANY_TOKENS} tokens"
        print_table(title, "ms", {kind: timing.milliseconds for kind, timing in many.items()})
        for kind in many:
            growth = many[kind].peak_bytes - few[kind].peak_bytes
            print(f"  {kind}: {growth / (MANY_TOKENS - FEW_TOKENS) / VOCABULARY:.2f} bytes a logit")
