"""Fine-tune T5 in batches of a token budget. The chrF of what it writes picks the best weights."""

import datetime
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import sacrebleu
import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tasks.base import Epoch, Loss, Mean, Recipe, Request, Rows, Task, pick_split
from utils.files import short_hash
from utils.reading.buckets import token_buckets
from utils.reading.records import Record, hold_out, read_records

IGNORED = -100  # the label that transformers leaves out of its loss


def make_up_dates() -> list[Record]:
    days = [datetime.date(1990, 1, 1) + datetime.timedelta(37 * n) for n in range(300)]
    return [{"source": f"{day:%A}, {day.day} {day:%B %Y}", "target": str(day)} for day in days]


class Seq2Seq(Task):
    unit = "tokens"

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.settings.model)

    @cached_property
    def records(self) -> list[Record]:
        path = self.settings.data
        records = read_records(path, source=str, target=str) if path else make_up_dates()
        cut = {"truncation": True, "max_length": self.settings.max_length}
        return [
            {**r, **self.tokenizer(r["source"], text_target=r["target"], **cut)} for r in records
        ]

    def build_dataset(self, split: str) -> Any:
        return pick_split(hold_out(self.records, "source"), split)

    def build_other_dataset(self) -> Any:
        return self.records

    def fingerprint(self, dataset: list[Record]) -> str:
        return f"{len(dataset)} pairs with the hash {short_hash(dataset)}"

    def epoch_batches(self, dataset: list[Record], generator: torch.Generator) -> Epoch:
        lengths = [max(len(record["input_ids"]), len(record["labels"])) for record in dataset]
        settings = self.settings
        return token_buckets(lengths, settings.max_tokens, generator, settings.micro_batches)

    def collate(self, samples: list[Record]) -> tuple[dict[str, Tensor], list[str]]:
        def pad(key: str, value: int) -> Tensor:
            rows = [torch.tensor(sample[key]) for sample in samples]
            return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

        padding = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 0, "labels": IGNORED}
        inputs = {key: pad(key, value) for key, value in padding.items()}
        return inputs, [sample["target"] for sample in samples]

    def count(self, batch: Any) -> int:
        """What transformers' loss is a mean over."""
        return int((batch[0]["labels"] != IGNORED).sum())

    def build_model(self) -> nn.Module:
        return AutoModelForSeq2SeqLM.from_pretrained(self.settings.model, dtype=torch.float32)

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        return Recipe(lr={"adamw": 3e-4, "sgd": 1e-2}[optimizer], untrained_parts=[])

    def loss(self, model: nn.Module, batch: Any, step: int) -> Loss:
        return Mean(model(**batch[0]).loss), {}

    def write(self, model: Any, inputs: Mapping[str, Tensor]) -> list[str]:
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        written = model.generate(ids, attention_mask=mask, max_length=self.settings.max_length)
        return self.tokenizer.batch_decode(written, skip_special_tokens=True)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Mean | Rows]:
        inputs, targets = batch
        loss = Mean(model(**inputs).loss)
        return {"loss": loss, "written": Rows(self.write(model, inputs)), "targets": Rows(targets)}

    def summarize(self, totals: Mapping[str, Any]) -> dict[str, float]:
        texts = totals["written"], [totals["targets"]]
        return {
            "chrf": sacrebleu.corpus_chrf(*texts).score,
            "bleu": sacrebleu.corpus_bleu(*texts).score,
            "loss": totals["loss"] / totals["count"],
        }

    def directions(self) -> dict[str, str]:
        return {"chrf": "max", "bleu": "max", "loss": "min"}

    def details(self, totals: Mapping[str, Any]) -> dict[str, str]:
        return {"first": f"{totals['written'][0]!r} for {totals['targets'][0]!r}"}

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any]]:
        cut = {"truncation": True, "max_length": self.settings.max_length}
        for source in request.inputs:
            inputs = self.tokenizer([source], return_tensors="pt", **cut).to(request.device)
            yield {"source": source, "text": self.write(model, inputs)[0]}
