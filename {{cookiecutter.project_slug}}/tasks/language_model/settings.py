"""The settings of language modelling. Imports no torch."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tasks.settings import TaskSettings
from utils.errors import UsageError, missing_path
from utils.settings import BelowOne, Count, Index
from utils.textfiles import check_encoding


@dataclass
class Settings(TaskSettings):
    """Language modelling"""

    INHERITED = ("tokenizer", "alphabet")
    TRAINING_ONLY = ("activation_checkpointing", "sample_prompt", "sample_length")

    model: str = "gpt"
    """gpt, the compact model in network.py; or a Hugging Face causal model, by name or folder."""
    pretrained: bool | None = None
    """Start from the model's published weights. null: yes, unless the model is gpt."""
    model_args: dict[str, Any] = field(default_factory=dict)
    """For gpt, its size: '{layers: 4, width: 128, heads: 4}'. For a Hugging Face model, changes
    to its configuration."""
    context_length: Count = 128
    """The tokens that the model sees at once."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    tokenizer: str | None = None
    """bytes, characters, or a Hugging Face tokenizer by name or folder. null: bytes for gpt, else
    the model's own."""
    alphabet: str | None = None
    """For the tokenizer `characters`: all of them, in the order of their ids. null: the data's."""

    data: str | None = None
    """A text file, JSON Lines (.jsonl) or a folder of either, compressed or not. In a folder,
    files or folders called train, val and test are those splits. null: Python's help texts."""
    val_data: str | None = None
    """A file or folder to validate on. null: the data's val split, or else its end."""
    val_fraction: BelowOne = 0.1
    """Without validation data: the share at the end of the data that is held out."""
    max_val_tokens: Count = 1_000_000
    """The most that is held out, however large the data."""
    encoding: str | None = field(default=None, kw_only=True)
    """The files' encoding, such as cp1252 or shift_jis. null: UTF-8, UTF-16 or UTF-32."""
    text_field: str = "text"
    """The field of a JSON line that holds a document."""
    prompt_field: str = "prompt"
    """The field of a JSON line that holds a prompt, which does not count toward the loss."""
    completion_field: str = "completion"
    """The field that holds what follows the prompt."""
    data_dir: str = "data"
    """Where the tokenised data is kept."""

    sample_prompt: str | None = None
    """What the text generated after each evaluation starts from. null: the validation data."""
    sample_length: Index = 120
    """Its length in tokens. 0: none."""

    def check(self) -> None:
        if self.model == "gpt" and self.pretrained:
            raise UsageError(
                "gpt has no pretrained weights. Name a Hugging Face model in --task.model, or "
                "start from a run of your own with --init_from."
            )
        if self.val_fraction == 0:
            raise UsageError("task.val_fraction must be above 0: a run needs validation text.")
        check_encoding("task.encoding", self.encoding)
        self.data = self.data and _locate("task.data", self.data)
        self.val_data = self.val_data and _locate("task.val_data", self.val_data)
        if self.model != "gpt":
            self.model = _locate_if_local("task.model", self.model)
            if os.path.exists(f"{self.model}/checkpoints"):
                raise UsageError(f"{self.model} is a run. Give it as --init_from, with its model.")
        if self.tokenizer and self.tokenizer not in ("bytes", "characters"):
            self.tokenizer = _locate_if_local("task.tokenizer", self.tokenizer)


def _locate(key: str, text: str) -> str:
    """An absolute path, so that a resume works from any folder."""
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.exists(path):
        raise missing_path(key, Path(path))
    return path


def _locate_if_local(key: str, name: str) -> str:
    is_path = os.path.isdir(name) or name.startswith(("/", ".", "~")) or name.count("/") > 1
    return _locate(key, name) if is_path else name
