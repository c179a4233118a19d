"""The arithmetic of training a transformer, as PaLM's paper and nanoGPT count it."""

import statistics
from typing import Any

from tasks.language_model.network import GPT
from utils.frozen_base import frozen_base


def count_flops(model: Any, lengths: list[int]) -> float | None:
    """The mean for samples of these lengths.

    None for a mixture of experts, a model without attention, a network of your own, and parts that
    `--freeze` has frozen.
    """
    base = frozen_base(model)
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    if frozen - (base.keys if base else frozenset()):
        return None
    if isinstance(model, GPT):
        layers, width = len(model.blocks), model.embedding.embedding_dim
        only_looked_up = None
    elif not hasattr(model, "get_input_embeddings"):  # as transformers' models have
        return None
    else:
        text = model.config.get_text_config()
        has_experts = any("expert" in name for name, _ in model.named_parameters())
        if has_experts or not getattr(text, "num_attention_heads", None):
            return None
        layers, width = text.num_hidden_layers, text.hidden_size
        embedding = model.get_input_embeddings().weight
        only_looked_up = None if embedding is model.get_output_embeddings().weight else embedding
    # A weight is in one product forward and two backward, or in one backward if it is frozen.
    weights = [weight for weight in model.parameters() if weight is not only_looked_up]
    a_token = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)
    return statistics.fmean(n * (a_token + 12 * layers * width * n) for n in lengths)
