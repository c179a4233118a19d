"""Direct preference optimisation (Rafailov et al., 2023). The reference is the first model."""

import copy
import itertools
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tasks.base import Loss, Mean, Recipe, Task, pick_split
from utils.errors import UsageError
from utils.files import short_hash
from utils.reading.records import Record, hold_out, read_records

IGNORED = -100  # the label that cross_entropy leaves out


def make_up_sums() -> list[Record]:
    return [
        {"prompt": f"What is {a} + {b}?", "chosen": f" It is {a + b}.", "rejected": " Who cares."}
        for a, b in itertools.product(range(10), repeat=2)
    ]


def log_probabilities(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Of each whole answer. Padding is on the right, where no earlier token sees it."""
    logits = model(input_ids=batch["input_ids"], use_cache=False).logits[:, :-1]
    targets = batch["labels"][:, 1:]
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets).sum(1)


class Preference(Task):
    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.settings.model)

    @cached_property
    def records(self) -> list[Record]:
        path = self.settings.data
        records = (
            read_records(path, prompt=str, chosen=str, rejected=str) if path else make_up_sums()
        )
        return [self.tokenize(record) for record in records]

    def tokenize(self, record: Record) -> Record:
        tokenizer, text = self.tokenizer, record["prompt"]
        if self.settings.chat:
            turns = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        tokens = {"prompt": tokenizer.encode(text, add_special_tokens=not self.settings.chat)}
        if (room := self.settings.max_length - len(tokens["prompt"])) < 1:
            raise UsageError(f"raise --task.max_length for the prompt {record['prompt'][:40]!r}.")
        for key in ("chosen", "rejected"):
            answer = tokenizer.encode(record[key], add_special_tokens=False)
            tokens[key] = [*answer, tokenizer.eos_token_id][:room]
        return tokens

    def build_dataset(self, split: str) -> Any:
        return pick_split(hold_out(self.records, "prompt"), split)

    def build_other_dataset(self) -> Any:
        return self.records

    def fingerprint(self, dataset: list[Record]) -> str:
        return f"{len(dataset)} pairs with the hash {short_hash(dataset)}"

    def collate(self, samples: list[Record]) -> dict[str, Tensor]:
        """All chosen answers, and then all rejected ones."""
        pairs = [(each["prompt"], each[key]) for key in ("chosen", "rejected") for each in samples]
        ids = [torch.tensor(prompt + answer) for prompt, answer in pairs]
        labels = [torch.tensor([IGNORED] * len(prompt) + answer) for prompt, answer in pairs]
        return {
            "input_ids": nn.utils.rnn.pad_sequence(ids, batch_first=True),
            "labels": nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }

    def build_model(self) -> nn.Module:
        """Without dropout, which would make it differ from its reference by chance."""
        name = self.settings.model
        settings = AutoConfig.from_pretrained(name).to_dict()
        off = {key: 0.0 for key in settings if key.endswith(("dropout", "pdrop"))}
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **off)

    def after_init(self, model: nn.Module) -> None:
        self.reference = copy.deepcopy(model).eval().requires_grad_(False)

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        return Recipe(lr={"adamw": 1e-6, "sgd": 1e-4}[optimizer], untrained_parts=[])

    def loss(self, model: nn.Module, batch: Any, step: int) -> Loss:
        gains = log_probabilities(model, batch) - log_probabilities(self.reference, batch)
        chosen, rejected = (self.settings.beta * gains).chunk(2)
        margins = chosen - rejected
        terms = {"margin": Mean(margins.mean()), "accuracy": Mean((margins > 0).float().mean())}
        return Mean(-F.logsigmoid(margins).mean()), terms

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        loss, terms = self.loss(model, batch, 0)
        return {"loss": loss, **terms}

    def directions(self) -> dict[str, str]:
        return {"loss": "min", "accuracy": "max"}
