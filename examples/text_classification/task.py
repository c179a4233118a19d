"""Fine-tune a Hugging Face encoder to label texts, with the loss that transformers computes."""

import itertools
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tasks.base import Loss, Mean, Recipe, Request, Task, pick_split
from utils.errors import UsageError, check_choice
from utils.files import short_hash
from utils.reading.records import Record, hold_out, read_records


def make_up_reviews() -> list[Record]:
    things = ["film", "book", "meal", "hotel", "concert", "game", "lecture", "trip"]
    degrees = ["quite", "very", "really", "truly"]
    words = {"good": ["great", "lovely", "fine"], "bad": ["awful", "dull", "poor"]}
    return [
        {"text": f"The {thing} was {degree} {word}.", "label": label}
        for thing, degree, label in itertools.product(things, degrees, words)
        for word in words[label]
    ]


class TextClassification(Task):
    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.settings.model)

    @cached_property
    def records(self) -> list[Record]:
        path = self.settings.data
        return read_records(path, text=str, label=str | int) if path else make_up_reviews()

    @cached_property
    def labels(self) -> list[str]:
        labels = {str(record["label"]) for record in self.records}
        if len(labels) < 2:
            raise UsageError(f"{self.settings.data} needs at least two different labels.")
        spellings: dict[str, str] = {}
        for label in sorted(labels):
            plain = unicodedata.normalize("NFKC", label).strip().rstrip(".").casefold()
            if (other := spellings.setdefault(plain, label)) != label:
                raise UsageError(f"the labels {other!r} and {label!r} look alike. Use one of them.")
        # Numbers by their value, so that label 10 is output 10 in an export.
        return sorted(labels, key=int if all(map(str.isdecimal, labels)) else str)

    def state_dict(self) -> dict[str, Any]:
        return {"labels": self.labels}

    def reopen(self, state: dict[str, Any]) -> None:
        self.labels = state["labels"]

    def build_dataset(self, split: str) -> Any:
        return pick_split(hold_out(self.records, "text"), split)

    def build_other_dataset(self) -> Any:
        for record in self.records:
            check_choice("label", str(record["label"]), self.labels)
        return self.records

    def fingerprint(self, dataset: list[Record]) -> str:
        return f"{len(dataset)} texts with the hash {short_hash(dataset)}"

    def tokenize(self, texts: list[str]) -> dict[str, Tensor]:
        options = {"padding": True, "truncation": True, "max_length": self.settings.max_length}
        return dict(self.tokenizer(texts, return_tensors="pt", **options))

    def collate(self, samples: list[Record]) -> dict[str, Tensor]:
        labels = torch.tensor([self.labels.index(str(sample["label"])) for sample in samples])
        return {**self.tokenize([sample["text"] for sample in samples]), "labels": labels}

    def build_model(self) -> nn.Module:
        return AutoModelForSequenceClassification.from_pretrained(
            self.settings.model,
            id2label=dict(enumerate(self.labels)),
            label2id={label: index for index, label in enumerate(self.labels)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,  # a head for other labels starts afresh
            dtype=torch.float32,
        )

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        return Recipe(lr={"adamw": 3e-5, "sgd": 1e-3}[optimizer], untrained_parts=["classifier"])

    def loss(self, model: nn.Module, batch: Any, step: int) -> Loss:
        return Mean(model(**batch).loss), {}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Mean]:
        output = model(**batch)
        hits = output.logits.argmax(1) == batch["labels"]
        return {"loss": Mean(output.loss), "accuracy": Mean(hits.float().mean())}

    def directions(self) -> dict[str, str]:
        return {"accuracy": "max", "loss": "min"}

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any]]:
        for text in request.inputs:
            inputs = {key: ids.to(request.device) for key, ids in self.tokenize([text]).items()}
            chance, index = model(**inputs).logits[0].float().softmax(0).max(0)
            yield {"text": text, "label": self.labels[int(index)], "probability": float(chance)}
