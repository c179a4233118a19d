"""Let a model write."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tasks.language_model.huggingface import position_limit

# Not cuDNN's, which would make a slow plan for each new length, and so for each token.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
GREEDY = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1, "min_length": 0}
"""In place of the base's own settings for generation."""


@torch.no_grad()
@sdpa_kernel(ATTENTION)
def generate(
    model: Any, prompt: Tensor, length: int, context: int, ends: list[int], temperature: float
) -> list[int]:
    """Up to `length` ids after a (1, time) prompt, until an end. Temperature 0 is greedy."""
    if hasattr(model, "generate"):
        written = _with_transformers(model, prompt, length, ends, temperature)
    else:
        tokens = prompt
        for _ in range(length):  # past an end too: under FSDP2 all ranks must make equal passes
            logits = model(tokens[:, -context:])[:, -1].float().nan_to_num()
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            noise = -torch.empty_like(logits).exponential_().log()
            tokens = torch.cat([tokens, (logits + temperature * noise).argmax(1, True)], dim=1)
        written = tokens[0, prompt.shape[1] :].tolist()
    return list(itertools.takewhile(lambda token: token not in ends, written))


def _with_transformers(
    model: Any, prompt: Tensor, length: int, ends: list[int], temperature: float
) -> list[int]:
    """Its own loop keeps keys and values, which a large model needs to be quick."""
    if limit := position_limit(model.config):
        prompt = prompt[:, -max(limit - length, limit // 2) :]
        length = min(length, limit - prompt.shape[1])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=length,
        eos_token_id=ends,
        pad_token_id=ends[0],
        remove_invalid_values=True,  # a run that has diverged says so itself
        do_sample=temperature > 0,
        **({"temperature": temperature} if temperature else GREEDY),
    )
    return output[0, prompt.shape[1] :].tolist()
