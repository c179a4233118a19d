"""Predict the next token: with a compact GPT from scratch, or any Hugging Face causal model."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tasks.base import Export, Recipe, Request, Task, pick_split, pick_split_to_score
from tasks.language_model.audit import audit_texts
from tasks.language_model.corpus import Corpus, find_alphabet
from tasks.language_model.datasets import (
    IGNORED,
    Pairs,
    Sample,
    SlidingWindows,
    Windows,
    make_splits,
    whole,
)
from tasks.language_model.generation import generate
from tasks.language_model.huggingface import (
    LogitsOnly,
    load_configuration,
    load_model,
    save_to_folder,
)
from tasks.language_model.network import GPT
from tasks.language_model.settings import Settings
from tasks.language_model.sources import find_files, read_passages
from tasks.language_model.tokenizer import Bytes, Characters, HuggingFace, Tokenizer
from utils.data import Shuffled
from utils.errors import UsageError


class LanguageModel(Task):
    unit, console_format = "tokens", ".txt"
    settings: Settings

    def __init__(self, settings: Settings) -> None:
        self.settings, self.device = settings, torch.device("cpu")
        self.is_gpt, self.is_reopened = settings.model == "gpt", False
        self.configuration: Any = None if self.is_gpt else load_configuration(settings)
        self.tokenizer_name = settings.tokenizer or ("bytes" if self.is_gpt else settings.model)
        self.tokenizer = self.choose_tokenizer()
        self.sample_prompt = self.encode_prompt(settings.sample_prompt or "")

    def choose_tokenizer(self) -> Tokenizer:
        settings, name = self.settings, self.tokenizer_name
        if name not in ("bytes", "characters"):
            return HuggingFace(name, settings.data_dir)
        if self.is_pretrained:
            raise UsageError(f"{settings.model} was trained with its own tokenizer, not {name}.")
        if name == "bytes":
            return Bytes()
        if settings.alphabet is None:  # the run keeps it, as its weights mean nothing without
            alphabets = [find_alphabet(files, settings) for files in find_files(settings).values()]
            settings.alphabet = "".join(sorted(set("".join(alphabets))))
        return Characters(settings.alphabet)

    @property
    def is_pretrained(self) -> bool:
        return not self.is_gpt and self.settings.pretrained is not False

    @cached_property
    def corpora(self) -> dict[str, Corpus]:
        files = find_files(self.settings)
        return {split: Corpus(files[split], self.settings, self.tokenizer) for split in files}

    @cached_property
    def splits(self) -> dict[str, Windows | Pairs]:
        return make_splits(self.corpora, self.settings)

    def setup(self, device: torch.device) -> None:
        self.device = device

    def build_model(self) -> nn.Module:
        if not self.is_gpt:
            with_weights = self.is_pretrained and not (self.is_reopened or self.is_restoring)
            return load_model(self.settings, self.configuration, self.tokenizer.size, with_weights)
        try:
            model = GPT(self.tokenizer.size, **self.settings.model_args)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UsageError(
                f"gpt takes layers, width, heads and dropout in task.model_args: {error}."
            ) from error
        model.activation_checkpointing = self.settings.activation_checkpointing
        return model

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        if self.is_pretrained:
            return Recipe(lr={"adamw": 5e-5, "sgd": 1e-3}[optimizer], untrained_parts=[])
        lr = 6e-4
        if isinstance(model, GPT):  # a wider model needs a lower rate
            lr = round(3e-3 * math.sqrt(128 / model.embedding.embedding_dim), 5)
        return Recipe(lr={"adamw": lr, "sgd": 0.1}[optimizer], muon_factor=2)

    def build_dataset(self, split: str) -> Windows | Pairs:
        return pick_split(self.splits, split)

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        return audit_texts(settings)

    def fingerprint(self, dataset: Windows | Pairs) -> str:
        return f"{dataset.describe()} in a context of {dataset.context}, {dataset.corpus.digest}"

    def locate_samples(self, dataset: Windows | Pairs, indices: list[int]) -> list[str]:
        if isinstance(dataset, Pairs):
            origins = [self.origins_of_pairs[dataset.span[index]] for index in indices]
            return [f"{file}, line {line}" for file, line in origins]
        starts = [self.tokenizer.decode(dataset[index][0][:40].tolist()) for index in indices]
        return [f"the text that begins with {start!r}" for start in starts]

    @cached_property
    def origins_of_pairs(self) -> list[Any]:
        """The cache of tokens does not know them, so the training files are read again."""
        files = self.corpora["train"].files
        return [passage.origin for passage in read_passages(files, self.settings, "Looking into")]

    def epoch_indices(
        self, dataset: Windows | Pairs, generator: torch.Generator
    ) -> Tensor | Shuffled:
        if isinstance(dataset, SlidingWindows):
            return dataset.draw_epoch(generator)
        return torch.randperm(len(dataset), generator=generator)

    def collate(self, samples: list[Sample]) -> Sample:
        """Padding goes on the right, where no real token looks, so attention needs no mask."""
        inputs, targets = (list(part) for part in zip(*samples, strict=True))
        return (
            pad_sequence(inputs, batch_first=True, padding_value=self.tokenizer.end),
            pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        )

    def count(self, batch: Sample) -> int:
        return int((batch[1] != IGNORED).sum())

    def example_input(self) -> Tensor | None:
        length = self.settings.context_length
        return torch.zeros(1, length, dtype=torch.long) if self.is_gpt else None

    def loss(self, model: nn.Module, batch: Sample, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, targets = batch
        logits = model(inputs) if self.is_gpt else model(inputs, use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.sum(), {}

    def evaluate(self, model: nn.Module, batch: Sample) -> dict[str, Tensor]:
        return {"loss": self.loss(model, batch, 0)[0]}

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        loss = totals["loss"].double() / totals["count"]
        return {
            "loss": float(loss),
            "perplexity": float(loss.exp()),
            "tokens": int(totals["count"]),
        }

    def directions(self) -> dict[str, str]:
        return {"loss": "min", "perplexity": "min"}

    def encode_prompt(self, text: str) -> list[int]:
        return [*self.tokenizer.start, *self.tokenizer.encode([text])[0].tolist()]

    def complete(self, model: nn.Module, prompt: list[int], length: int, temperature: float) -> str:
        """What the model writes after the prompt."""
        end, context = self.tokenizer.end, self.settings.context_length
        tokens = torch.tensor([prompt or [end]], device=self.device)
        written = generate(model, tokens, length, context, end, temperature)
        # Decoded together, as some tokenizers drop a space at the start.
        prompt = [token for token in prompt if token != end]
        return self.tokenizer.decode(prompt + written)[len(self.tokenizer.decode(prompt)) :]

    def preview(self, model: nn.Module) -> dict[str, str]:
        if not self.settings.sample_length:
            return {}
        prompt = self.sample_prompt
        if self.settings.sample_prompt is None:
            inputs, targets = self.splits["val"][0]
            is_pair = isinstance(self.splits["val"], Pairs)
            prompt = inputs[: int((targets == IGNORED).sum()) + 1 if is_pair else 16].tolist()
        start = self.tokenizer.decode([token for token in prompt if token != self.tokenizer.end])
        return {"sample": start + self.complete(model, prompt, self.settings.sample_length, 0.8)}

    # ---- After training ----

    def reopen(self, state: dict[str, Any]) -> None:
        self.is_reopened = True

    def build_other_dataset(self) -> Windows | Pairs:
        return whole(pick_split_to_score(self.corpora), self.settings)

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        for text in request.inputs:
            try:
                prompt = self.encode_prompt(text)
            except (UsageError, UnicodeError) as error:
                yield UsageError(f"the prompt {text!r:.40}: {error}")
            else:
                completion = self.complete(model, prompt, request.length, request.temperature)
                yield {"prompt": text, "completion": completion}

    def describe_export(self, model: nn.Module) -> Export:
        def make_batch(size: int) -> Tensor:
            length = min(size + 4, self.settings.context_length)  # so that the check varies it too
            return torch.randint(self.tokenizer.size, (size, length))

        kept = ("model", "model_args", "context_length", "alphabet")
        facts = {name: getattr(self.settings, name) for name in kept}
        facts |= {
            "tokenizer": self.tokenizer_name,
            "start": self.tokenizer.start,
            "end": self.tokenizer.end,
        }
        return Export(model if self.is_gpt else LogitsOnly(model).eval(), make_batch, facts, (0, 1))

    def save_for_hub(self, model: nn.Module, folder: Path) -> nn.Module:
        if self.is_gpt or not isinstance(self.tokenizer, HuggingFace):
            raise UsageError(
                "--format hub needs a model and a tokenizer that transformers knows, not "
                f"{self.settings.model} on {self.tokenizer_name}. Use pt2 or onnx."
            )
        return save_to_folder(model, self.tokenizer.inner, folder)
