"""Predict the next token: with a compact GPT from scratch, or any Hugging Face causal model."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tasks.base import Recipe, Task
from tasks.language_model.audit import audit_texts
from tasks.language_model.corpus import Corpus, find_alphabet
from tasks.language_model.datasets import (
    IGNORED,
    Pairs,
    Sample,
    SlidingWindows,
    Windows,
    make_splits,
)
from tasks.language_model.generation import generate
from tasks.language_model.huggingface import load_configuration, load_model
from tasks.language_model.network import GPT
from tasks.language_model.settings import Settings
from tasks.language_model.sources import find_files
from tasks.language_model.tokenizer import Bytes, Characters, HuggingFace, Tokenizer
from utils.data import Shuffled
from utils.errors import UsageError, check_choice


class LanguageModel(Task):
    unit = "tokens"
    settings: Settings

    def __init__(self, settings: Settings) -> None:
        self.settings, self.device = settings, torch.device("cpu")
        self.is_gpt = settings.model == "gpt"
        self.configuration: Any = None if self.is_gpt else load_configuration(settings)
        self.tokenizer = self.choose_tokenizer()
        self.sample_prompt = self.encode_prompt(settings.sample_prompt or "")

    def choose_tokenizer(self) -> Tokenizer:
        settings = self.settings
        name = settings.tokenizer or ("bytes" if self.is_gpt else settings.model)
        if name not in ("bytes", "characters"):
            return HuggingFace(name)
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
    def splits(self) -> dict[str, Windows | Pairs]:
        files = find_files(self.settings)
        corpora = {split: Corpus(files[split], self.settings, self.tokenizer) for split in files}
        return make_splits(corpora, self.settings)

    def setup(self, device: torch.device) -> None:
        self.device = device

    def build_model(self) -> nn.Module:
        if not self.is_gpt:
            return load_model(
                self.settings, self.configuration, self.tokenizer.size, self.is_pretrained
            )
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
        return Recipe(lr={"adamw": lr, "sgd": 0.1}[optimizer])

    def build_dataset(self, split: str) -> Windows | Pairs:
        check_choice("split", split, self.splits)
        return self.splits[split]

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        return audit_texts(settings)

    def fingerprint(self, dataset: Windows | Pairs) -> str:
        return f"{dataset.describe()} in a context of {dataset.context}, {dataset.corpus.digest}"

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
        """The prompt, and what the model writes after it."""
        end, context = self.tokenizer.end, self.settings.context_length
        tokens = torch.tensor([prompt or [end]], device=self.device)
        written = generate(model, tokens, length, context, end, temperature)
        return self.tokenizer.decode([token for token in prompt if token != end] + written)

    def preview(self, model: nn.Module) -> dict[str, str]:
        if not self.settings.sample_length:
            return {}
        prompt = self.sample_prompt
        if self.settings.sample_prompt is None:
            inputs, targets = self.splits["val"][0]
            is_pair = isinstance(self.splits["val"], Pairs)
            prompt = inputs[: int((targets == IGNORED).sum()) + 1 if is_pair else 16].tolist()
        return {"sample": self.complete(model, prompt, self.settings.sample_length, 0.8)}
