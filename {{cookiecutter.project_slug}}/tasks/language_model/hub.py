"""Export a Hugging Face model: as the hub has it, as an adapter for peft, or for tracing."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tasks.language_model import huggingface
from tasks.language_model.lora import import_peft, lora_configuration
from tasks.language_model.settings import Settings
from tasks.language_model.tokenizer import HuggingFace
from utils.errors import UsageError
from utils.modules import load_hf

log = logging.getLogger(__name__)


def save_model(model: Any, tokenizer: HuggingFace, settings: Settings, folder: Path) -> nn.Module:
    """With the base's settings for generation, which must stop where the run has learnt to."""
    try:
        model.generation_config = load_hf(type(model.generation_config), settings.model)
    except UsageError:
        log.warning("Found no generation config for %s, so writing a plain one.", settings.model)
    for configuration in (model.config.get_text_config(), model.generation_config):
        if settings.tokenizer not in (None, settings.model):  # the base's ids mean nothing then
            configuration.bos_token_id = tokenizer.inner.bos_token_id
            configuration.pad_token_id = tokenizer.inner.pad_token_id
            configuration.eos_token_id = tokenizer.end
        known = configuration.eos_token_id
        listed = [known] if isinstance(known, int) else known or []
        ids = list(dict.fromkeys([*listed, *tokenizer.ends]))
        configuration.eos_token_id = ids if ids[1:] or isinstance(known, list) else ids[0]
    model.save_pretrained(folder, max_shard_size=huggingface.LARGEST_FILE)
    tokenizer.inner.save_pretrained(folder)
    return huggingface.load_pretrained(str(folder))


def save_adapter(model: Any, tokenizer: HuggingFace, settings: Settings, folder: Path) -> nn.Module:
    if any("router" not in key for key in settings.model_args):  # those only train
        log.warning(
            "The adapter cannot hold task.model_args, and gives other results without them. "
            "Load its base with from_pretrained(%r, **%r), or export with --format hub.",
            *(settings.model, settings.model_args),
        )
    model.save_pretrained(folder, save_embedding_layers=False)
    tokenizer.inner.save_pretrained(folder)
    base = model.unload()
    vars(base).pop("peft_config", None)
    return import_peft().PeftModel.from_pretrained(base, folder)


def merge_adapters(model: Any, settings: Settings, configuration: Any) -> nn.Module:
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    if first.weight is last.weight and (hasattr(first, "lora_A") or hasattr(last, "lora_A")):
        raise UsageError(
            "the embedding and the output layer share one weight, so an adapter on either cannot "
            "be merged. Export with --format adapter."
        )
    return as_peft_model(model, settings, configuration).merge_and_unload()


def as_peft_model(model: Any, settings: Settings, configuration: Any) -> Any:
    """A copy in peft's own wrapper, which can save and merge the adapters.

    Both get 32 bits, in which a merge loses nothing and their logits can be compared.
    """
    model.float()
    size, plain = model.config.get_text_config().vocab_size, replace(settings, lora_rank=None)
    base = huggingface.load_model(plain, configuration, size, with_weights=True)
    adapted = import_peft().get_peft_model(base.float(), lora_configuration(settings, base))
    base.load_state_dict(model.state_dict(), strict=False)
    return adapted


class LogitsOnly(nn.Module):
    """From ids to logits, as the GPT goes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits
