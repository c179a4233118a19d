"""The settings of language modelling. Imports no torch."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from tasks.settings import TaskSettings
from utils.errors import UsageError, check_choice
from utils.reading.listing import existing_path
from utils.reading.tables import check_encoding
from utils.settings import BelowOne, Bounds, Count, Index, Positive

FIELD_SETTINGS = {
    "pairs": ("prompt_field", "completion_field"),
    "text": ("text_field",),
    "chats": ("messages_field",),
}
"""For each kind of record, the settings that name its fields."""
SETTINGS_OF_A_CORPUS = (
    *("val_data", "files", "encoding", "records", "split_field", "label_field"),
    *("text_field", "prompt_field", "completion_field", "messages_field"),
)


@dataclass
class Settings(TaskSettings):
    """Language modelling"""

    INHERITED = (
        *("tokenizer", "alphabet", "chat_template"),
        *("lora_rank", "lora_alpha", "lora_targets", "lora_tokens", "base_dtype"),
    )
    FIXED = (
        *("model", "tokenizer", "val_fraction", "reading_rules"),
        *("lora_rank", "lora_alpha", "lora_targets", "lora_experts", "lora_tokens", "base_dtype"),
    )
    TRAINING_ONLY = (
        *("activation_checkpointing", "balancing_loss", "lora_dropout"),
        *("sample_prompt", "sample_length"),
    )
    BEFORE_THEY_EXISTED: ClassVar[tuple[tuple[str, Any], ...]] = (
        *(("reading_rules", 1), ("packing", False), ("balancing_loss", False)),
        *(("lora_experts", False), ("lora_tokens", [])),
    )

    model: str = "gpt"
    """gpt, the compact model in network.py; or a Hugging Face causal model, by name or folder."""
    pretrained: bool | None = None
    """Fine-tune the published weights. null: yes, unless the model is gpt. false trains from
    scratch, with the tokenizer's vocabulary size."""
    model_args: dict[str, Any] = field(default_factory=dict)
    """For gpt, its size: '{layers: 4, width: 128, heads: 4}'. For a Hugging Face model, overrides
    of its config.json."""
    context_length: Count = 128
    """The maximum sequence length (block size), in tokens."""
    activation_checkpointing: bool = False
    """Gradient checkpointing: recompute each layer in the backward pass, to save memory."""
    balancing_loss: bool = True
    """Add the auxiliary load-balancing loss of a mixture of experts (MoE), if its config has
    output_router_logits. Turn that on with --task.model_args '{output_router_logits: true}'."""
    packing: bool = True
    """Sequence packing of pairs and chats, in place of padding. None attends to another."""
    tokenizer: str | None = None
    """bytes, characters, or a Hugging Face tokenizer by name or folder. null: bytes for gpt, else
    the model's own."""
    alphabet: str | None = None
    """The vocabulary of the tokenizer `characters`, in the order of the ids. null: the data's."""
    chat_template: str | None = None
    """A .jinja file, or `plain` for "User: ..." and "Assistant: ...". null: the tokenizer's."""

    lora_rank: Count | None = None
    """Freeze the model, and train LoRA adapters of this rank, such as 16. null: train it all."""
    lora_alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. null: twice the rank."""
    lora_dropout: BelowOne = 0.0
    """Dropout on the adapters' inputs."""
    lora_targets: list[str] | None = None
    """LoRA's target modules, such as q_proj,v_proj. null: all linear layers but the LM head."""
    lora_experts: bool = True
    """Without lora_targets, the experts of a mixture of experts get adapters too."""
    lora_tokens: list[Index] | None = None
    """Token ids whose embeddings train with LoRA. null: added tokens, and special tokens in the
    data that the base model never learnt."""
    base_dtype: Literal["fp32", "bf16"] | None = None
    """The dtype of LoRA's frozen base model. bf16 takes half the memory. null: fp32."""

    data: str | None = None
    """A file or folder: plain text, JSON Lines, JSON, CSV or Parquet, or tokens in .bin or .npy.
    In a folder, files or folders called train, val and test are those splits. null: Python's help
    texts."""
    mixture: dict[str, Any] = field(default_factory=dict)
    """In place of task.data, several corpora with their weights: '{wiki/: 3, code.jsonl: 1}'. A
    corpus may have its own name, val_data and fields: '{code/: {weight: 1, text_field: body}}'."""
    val_data: str | None = None
    """A file or folder to validate on. null: the data's val split, or else a part of it."""
    val_fraction: BelowOne = 0.1
    """Without validation data, hold out about this fraction of the records, or of a text's end."""
    max_val_tokens: Count = 1_000_000
    """The largest validation split that is held out, in tokens."""
    split_field: str = "split"
    """The field that says train, val or test, if records have it. none: train on all."""
    label_field: str | None = None
    """Train only on records in which this field is true, as in KTO data. none: on all."""
    lossy_chats: Literal["stop", "drop", "keep"] = "stop"
    """If the chat template leaves out a part of a chat, such as reasoning or tool calls: stop the
    run, drop that chat, or keep what the template writes."""
    overlap: Literal["auto", "drop", "keep"] = "auto"
    """Data leakage: duplicates of validation or test records in the training data. auto: drop a
    few, and stop for many. drop: drop all. keep: train on them."""
    as_is: list[Literal["fields", "file_names", "dropped", "loss"]] = field(default_factory=list)
    """Checks to skip, if one stops a run on data or a model that you know to be right."""
    files: str | None = None
    """A glob pattern for the files of a folder, such as '*.txt'. null: those of its main format."""
    encoding: str | None = None
    """The files' encoding, such as cp1252 or shift_jis. null: UTF-8, UTF-16 or UTF-32."""
    records: Literal["auto", "text", "pairs", "chats"] = "auto"
    """The data set's format: documents, prompt-completion pairs, or conversations. auto: by the
    fields that you name, or else by the first record."""
    text_field: str = "text"
    """The field (column) with a document's text."""
    prompt_field: str = "prompt"
    """The field with the prompt, which is masked out of the loss. Several, as in
    instruction,input, are joined by a blank line."""
    completion_field: str = "completion"
    """The field with the completion (response)."""
    messages_field: str = "messages"
    """The field with a chat's messages, or several. ShareGPT's `conversations` is found too."""
    pairs_as_chats: bool = False
    """Apply the chat template to pairs, as a user message and an assistant message."""
    bin_dtype: Literal["uint16", "uint32"] | None = None
    """The dtype of the token ids in a .bin file. null: uint16, unless the vocabulary needs more."""
    reading_rules: Annotated[int, Bounds(1, 3, "1, 2 or 3")] = 3
    """The version of the preprocessing, from files to tokens. A run keeps the one it began with."""
    data_dir: str = "data"
    """The cache folder for tokenized data."""

    sample_prompt: str | None = None
    """The prompt for the text that is generated after each evaluation. null: validation data."""
    sample_length: Index = 120
    """The most new tokens in that text. 0: generate none."""

    def __post_init__(self) -> None:
        self.names_fields = False
        """Whether this very command does, and not only the run that it reads."""
        self.weight = 1.0
        """Of one corpus in a mixture."""

    @property
    def is_pretrained(self) -> bool:
        return self.model != "gpt" and self.pretrained is not False

    @property
    def cache_folder(self) -> Path:
        return Path(self.data_dir).expanduser().absolute()

    def inherit(self, theirs: Mapping[str, Any], given: Collection[str], weights: Path) -> None:
        super().inherit(theirs, given, weights)
        if self.has_data_of(theirs) and "reading_rules" not in given:
            self.reading_rules = theirs.get("reading_rules", 1)  # others would hold out other text
        if theirs.get("lora_rank") and not self.lora_rank:
            raise UsageError(
                f"{weights} holds only LoRA adapters. To train its whole model, export it with "
                "--format hub, and give that folder as --task.model."
            )

    def has_data_of(self, theirs: Mapping[str, Any]) -> bool:
        return (theirs.get("data", ""), theirs.get("mixture", {})) == (self.data, self.mixture)

    def places(self) -> tuple[str, ...]:
        """LoRA's base may move too, as its digest shows whether it is the same."""
        return (*self.PLACES, "model") if self.lora_rank else self.PLACES

    def follow_flags(self, given: Collection[str]) -> None:
        kinds = [kind for kind, names in FIELD_SETTINGS.items() if set(names) & set(given)]
        self.names_fields = bool(kinds)
        if len(kinds) == 1 and "records" not in given and self.reading_rules > 1:
            self.records = kinds[0]  # type: ignore[assignment]
        # Either one replaces the other, as --steps does --epochs.
        if self.mixture and "mixture" in given and "data" not in given:
            self.data = None
        if self.data and "data" in given and "mixture" not in given:
            self.mixture = {}

    def check(self) -> None:
        if self.model == "gpt" and self.pretrained:
            raise UsageError(
                "gpt has no pretrained weights. Name a Hugging Face model in --task.model, or "
                "start from a run of your own with --init_from."
            )
        if self.val_fraction == 0:
            raise UsageError("task.val_fraction must be above 0: a run needs validation text.")
        check_encoding("task.encoding", self.encoding)
        self.data = self.data and existing_path("task.data", self.data)
        self.val_data = self.val_data and existing_path("task.val_data", self.val_data)
        if self.mixture:
            self._check_mixture()
        if self.model != "gpt":
            self.model = _locate_if_local("task.model", self.model)
            is_adapter = os.path.exists(f"{self.model}/adapter_config.json")
            if is_adapter and not os.path.exists(f"{self.model}/config.json"):
                raise UsageError(
                    f"{self.model} holds only an adapter. Give its run as --init_from, or the "
                    "merged model of export.py --format hub as --task.model."
                )
            if os.path.exists(f"{self.model}/checkpoints"):
                raise UsageError(f"{self.model} is a run. Give it as --init_from, with its model.")
        if self.tokenizer and self.tokenizer not in ("bytes", "characters"):
            self.tokenizer = _locate_if_local("task.tokenizer", self.tokenizer)

    def check_lora(self) -> None:
        """Apart from `check`, because the rank may come later, with the weights of --init_from."""
        if self.lora_rank is None:
            for name in ("lora_alpha", "lora_dropout", "lora_targets", "lora_tokens", "base_dtype"):
                if getattr(self, name):
                    raise UsageError(f"task.{name} is for LoRA, which needs --task.lora_rank.")
        elif not self.is_pretrained:
            raise UsageError(
                "LoRA adapts published weights, so name a pretrained Hugging Face model in "
                "--task.model."
            )

    def _check_mixture(self) -> None:
        if self.data or self.val_data:
            raise UsageError(
                "task.mixture stands in place of task.data and task.val_data, so set those to "
                "null. A corpus takes its own: '{wiki/: {weight: 3, val_data: held_out.txt}}'."
            )
        located = {}
        for path, entry in self.mixture.items():
            if isinstance(entry, dict) and entry.get("val_data"):
                entry = entry | {"val_data": existing_path("task.mixture", str(entry["val_data"]))}
            located[existing_path("task.mixture", str(path))] = entry
        if len(located) < len(self.mixture):
            raise UsageError("task.mixture names one corpus twice.")
        self.mixture = located
        self.corpora()

    def corpora(self) -> dict[str, "Settings"]:
        """The settings of each, sorted by name, so that the map's own order means nothing."""
        corpora = {}
        for path, entry in self.mixture.items():
            options = dict(entry) if isinstance(entry, dict) else {"weight": entry}
            name = re.sub(r"\W", "_", str(options.pop("name", Path(path).name.partition(".")[0])))
            if name in corpora:
                raise UsageError(
                    f"task.mixture has two corpora called {name}. Give one another name, as in "
                    f"'{{{path}: {{weight: 1, name: other}}}}'."
                )
            corpora[name] = self._for_corpus(path, options)
        return dict(sorted(corpora.items())) or {"": self}

    def _for_corpus(self, path: str, options: dict[str, Any]) -> "Settings":
        weight = options.pop("weight", None)
        given: dict[str, Any] = {}
        if type(weight) not in (int, float) or not 0 < weight < float("inf"):
            raise UsageError(f"in task.mixture, {path} needs a weight above 0, not {weight!r}.")
        for key, value in options.items():
            if value is None and key not in SETTINGS_OF_A_CORPUS:
                raise UsageError(
                    f"in task.mixture, {key!r} has no value. Several fields go in brackets, as in "
                    "prompt_field: [instruction, input]."
                )
            known = ["weight", "name", *SETTINGS_OF_A_CORPUS]
            check_choice(f"key for {path} in task.mixture", key, known)
            if value is not None:
                given[key] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        own = replace(self, data=path, mixture={}, **given)
        own.is_new_run, own.weight = self.is_new_run, weight
        own.follow_flags(given)
        check_choice("records in task.mixture", own.records, ["auto", *FIELD_SETTINGS])
        check_encoding("encoding in task.mixture", own.encoding)
        return own


def _locate_if_local(key: str, name: str) -> str:
    is_path = os.path.isdir(name) or name.startswith(("/", ".", "~")) or name.count("/") > 1
    return existing_path(key, name) if is_path else name
