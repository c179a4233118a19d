"""Hugging Face models and tokenizers. transformers is imported only when one is asked for."""

import contextlib
import copy
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tasks.language_model.experts import autocast_experts
from tasks.language_model.lora import add_adapters
from tasks.language_model.settings import Settings
from utils.errors import UsageError, unknown
from utils.modules import load_hf
from utils.reading.caching import publish
from utils.reading.missing import import_optional
from utils.storage.open_checkpoint import HUB_FILES, HUB_INDEX
from utils.storage.shared_disks import private_folder

LARGEST_FILE = "2GB"  # a larger model is exported in parts


def load_tokenizer(name: str, data_dir: str) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would hang a forked worker
    auto = _transformers().AutoTokenizer

    class WithVocabulary:
        """Given a model's configuration but no tokenizer files, transformers makes an empty one."""

        @staticmethod
        def from_pretrained(name: str, **options: Any) -> Any:
            try:
                tokenizer = auto.from_pretrained(name, **options)
            except ValueError as error:
                raise OSError(error) from error
            if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
                raise OSError("it has no tokenizer files")
            return tokenizer

    return _load_and_keep(WithVocabulary, name, "tokenizer", data_dir)


def _load_and_keep(cls: Any, name: str, kind: str, data_dir: str) -> Any:
    """Keep a copy of these small files, so that a run outlives the hub's cache on offline nodes."""
    if os.path.isdir(name):
        return load_hf(cls, name)
    kept = Path(data_dir, "hub", name.replace("/", "--"), kind).expanduser()
    try:
        loaded = load_hf(cls, name)
    except UsageError:
        if not kept.is_dir():
            raise
        return load_hf(cls, str(kept))
    if not kept.is_dir():
        with contextlib.suppress(OSError), private_folder(kept.parent) as private:
            loaded.save_pretrained(private)
            publish(private, kept)
    return loaded


def load_configuration(settings: Settings) -> Any:
    """Checked against the settings, before any time goes into the data or the weights."""
    transformers, name = _transformers(), settings.model
    if os.path.isabs(name) and not os.path.isdir(name):
        raise UsageError(
            f"the run's base model {name} is not here. Give its place in --task.model."
        )
    try:
        configuration = _load_and_keep(transformers.AutoConfig, name, "model", settings.data_dir)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"transformers cannot read task.model {name}: {error}") from error
    classes = configuration.architectures or []
    # transformers would also load BERT as a causal model, one that sees the token it predicts.
    if (
        type(configuration) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or configuration.is_encoder_decoder
        or (
            not getattr(configuration, "is_decoder", True)
            and any("Causal" not in kind and "LMHead" not in kind for kind in classes)
        )
    ):
        kind = ", ".join(classes) or configuration.model_type
        raise UsageError(f"task.model {name} is no causal language model, but a {kind}.")
    for key, value in settings.model_args.items():
        if not hasattr(configuration, key):
            raise unknown("key in task.model_args", key, configuration.to_dict())
        setattr(configuration, key, value)
    limit = position_limit(configuration)
    if limit and limit < settings.context_length:
        raise UsageError(f"{name} takes a task.context_length of at most {limit}.")
    return configuration


def load_model(
    settings: Settings, configuration: Any, vocabulary: int, with_weights: bool
) -> nn.Module:
    configuration = copy.deepcopy(configuration)
    text = configuration.get_text_config()
    if not with_weights:
        text.vocab_size = max(text.vocab_size, vocabulary)
    if settings.pretrained is False:
        text.vocab_size = vocabulary
        for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            if isinstance(token := getattr(text, name, None), int) and token >= vocabulary:
                setattr(text, name, None)
    # Published weights often have 16 bits, in which small updates round to nothing.
    dtype = torch.bfloat16 if settings.base_dtype == "bf16" else torch.float32
    if with_weights:
        # Its threads would read all weights ahead, while a sharded start keeps only some rows.
        with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
            model = load_pretrained(settings.model, config=configuration, dtype=dtype)
        if vocabulary > (before := text.vocab_size):
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
            for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
                layer.weight.data[before:] = _row_for_an_added_token(layer.weight.data[:before])
    else:
        model = _transformers().AutoModelForCausalLM.from_config(configuration, dtype=dtype)
    autocast_experts()
    if settings.lora_rank:
        add_adapters(model, settings)
    if settings.activation_checkpointing:
        # Newer versions of transformers have the first name, and older ones the second.
        enable = getattr(model, "activation_checkpointing_enable", None)
        try:
            (enable or model.gradient_checkpointing_enable)()
        except ValueError as error:
            raise UsageError(f"no task.activation_checkpointing: {error}") from error
    return model


def _row_for_an_added_token(rows: Tensor) -> Tensor:
    """As the mean of the others, it hardly changes the model's output."""
    return rows.mean(0, dtype=torch.float64).to(rows.dtype)


def with_rows_for_added_tokens(
    model: nn.Module, weights: dict[str, Tensor], added: Sequence[int]
) -> dict[str, Tensor]:
    """For --init_from, if the tokenizer has added tokens since."""
    for name, own in model.state_dict().items():
        old = weights.get(name, own)
        is_shorter = old.ndim == 2 and old.shape[1:] == own.shape[1:] and len(old) < len(own)
        if is_shorter and set(range(len(old), len(own))) <= set(added):
            new = _row_for_an_added_token(old).expand(len(own) - len(old), -1)
            weights[name] = torch.cat([old, new])
    return weights


def load_output_rows(name: str, configuration: Any) -> Tensor:
    """The output layer's weight, without the memory that the whole model would take."""
    configuration, logs = copy.deepcopy(configuration), _transformers().logging
    configuration.get_text_config().num_hidden_layers = 1
    verbosity = logs.get_verbosity()
    logs.set_verbosity_error()  # it would list the other layers as unexpected
    try:
        return load_pretrained(name, config=configuration).get_output_embeddings().weight.data
    finally:
        logs.set_verbosity(verbosity)


def load_pretrained(name: str, **options: Any) -> Any:
    """On CUDA, `model.train()` would fetch kernels from the hub, which an offline node cannot."""
    return load_hf(_transformers().AutoModelForCausalLM, name, use_kernels=False, **options)


def read_as_transformers_does(file: Path, configuration: Any) -> dict[str, Tensor] | None:
    """It renames some weights of a hub folder, and joins experts. None: no folder of this kind."""
    saved = file.with_name("config.json")
    if file.name not in (*HUB_FILES, HUB_INDEX) or not saved.is_file():
        return None
    if json.loads(saved.read_bytes()).get("model_type") != configuration.model_type:
        return None
    model, report = load_pretrained(str(file.parent), output_loading_info=True)
    return {k: v for k, v in model.state_dict().items() if k not in report["missing_keys"]}


def position_limit(configuration: Any) -> int | None:
    limit = getattr(configuration.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def _transformers() -> Any:
    transformers = import_optional("transformers", "for Hugging Face models and tokenizers")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
