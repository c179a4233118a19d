"""Write a trained model as the hub has it: whole, or as an adapter for peft."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from tasks.language_model.huggingface import load_generation_config, load_model, save_to_folder
from tasks.language_model.lora import import_peft, lora_configuration
from tasks.language_model.settings import Settings
from tasks.language_model.tokenizer import HuggingFace
from utils.errors import UsageError

log = logging.getLogger(__name__)


def save_model(model: Any, tokenizer: HuggingFace, settings: Settings, folder: Path) -> nn.Module:
    """With the base's settings for generation, which must stop where the run has learnt to."""
    generation = load_generation_config(settings.model)
    if generation is None:
        log.warning("Found no generation config for %s, so writing a plain one.", settings.model)
        generation = model.generation_config
    text = model.config.get_text_config()
    if settings.tokenizer not in (None, settings.model):  # the base's ids mean nothing then
        for configuration in (text, generation):
            configuration.bos_token_id = tokenizer.inner.bos_token_id
            configuration.pad_token_id = tokenizer.inner.pad_token_id
            configuration.eos_token_id = tokenizer.end
    for configuration in (text, generation):
        configuration.eos_token_id = _with_ends(configuration.eos_token_id, tokenizer.ends)
    model.generation_config = generation
    return save_to_folder(model, tokenizer.inner, folder)


def _with_ends(known: int | list[int] | None, ends: list[int]) -> int | list[int]:
    listed = [known] if isinstance(known, int) else known or []
    ids = list(dict.fromkeys([*listed, *ends]))
    return ids[0] if len(ids) == 1 and not isinstance(known, list) else ids


def as_peft_model(model: Any, settings: Settings, configuration: Any) -> Any:
    """A copy in peft's own wrapper, which can save and merge the adapters.

    Both get 32 bits, in which a merge loses nothing and their logits can be compared.
    """
    model.float()
    size = model.config.get_text_config().vocab_size
    base = load_model(replace(settings, lora_rank=None), configuration, size, with_weights=True)
    adapted = import_peft().get_peft_model(base.float(), lora_configuration(settings, base))
    base.load_state_dict(model.state_dict(), strict=False)
    return adapted


def merge_adapters(model: Any, settings: Settings, configuration: Any) -> nn.Module:
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    if first.weight is last.weight and (hasattr(first, "lora_A") or hasattr(last, "lora_A")):
        raise UsageError(
            "the embedding and the output layer share one weight, so an adapter on either cannot "
            "be merged. Export with --format adapter."
        )
    return as_peft_model(model, settings, configuration).merge_and_unload()


def save_adapter(adapted: Any, tokenizer: HuggingFace, folder: Path) -> nn.Module:
    adapted.save_pretrained(folder, save_embedding_layers=False)
    tokenizer.inner.save_pretrained(folder)
    base = adapted.unload()
    vars(base).pop("peft_config", None)
    return import_peft().PeftModel.from_pretrained(base, folder)
