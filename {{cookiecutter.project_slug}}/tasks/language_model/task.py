"""Predict the next token: with a compact GPT from scratch, or any Hugging Face causal model."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.base import Export, Recipe, Request, Task, pick_split
from tasks.language_model import data, hub, huggingface, lora, overlap, packing, probes
from tasks.language_model.chats import read_template
from tasks.language_model.data import Split, parts_of
from tasks.language_model.datasets import IGNORED, Pairs, Sample, Windows
from tasks.language_model.encoding import Encoder
from tasks.language_model.experts import balancing_weight
from tasks.language_model.flops import count_flops
from tasks.language_model.generation import generate
from tasks.language_model.loss_in_model import loss_in_model, offer_targets, takes_targets
from tasks.language_model.mixture import Mixture
from tasks.language_model.network import GPT
from tasks.language_model.packing import Batch
from tasks.language_model.report import report_padding
from tasks.language_model.settings import Settings
from tasks.language_model.splitting import Selections
from tasks.language_model.tokenizer import Bytes, Characters, HuggingFace, Tokenizer
from utils.errors import UsageError
from utils.frozen_base import leave_base_out
from utils.reading import leaks
from utils.seeding import preserve_rng
from utils.sharding import runnable

log = logging.getLogger(__name__)

SAMPLES_TO_MEASURE = 2000
BATCH_METHODS = ("collate", "count", "loss", "evaluate", "logits", "show_batch")


class LanguageModel(Task):
    unit, console_format = "tokens", ".txt"
    settings: Settings

    def __init__(self, settings: Settings) -> None:
        settings.check_lora()
        if settings.chat_template:  # the run keeps its text, as the file may change
            settings.chat_template = read_template(settings.chat_template)
        self.settings, self.device = settings, torch.device("cpu")
        self.is_gpt, self.is_reopened = settings.model == "gpt", False
        self.configuration: Any = None if self.is_gpt else huggingface.load_configuration(settings)
        self.tokenizer_name = settings.tokenizer or ("bytes" if self.is_gpt else settings.model)
        self.tokenizer = self.choose_tokenizer()
        can_balance = not self.is_gpt and balancing_weight(self.configuration) > 0
        self.balances = can_balance and settings.balancing_loss
        self.grows = settings.is_pretrained and self.check_vocabulary()
        self.form: str | None = None
        """What the run was trained on: `text`, `pairs`, `chats` or `chats with thoughts`."""
        self.records: list[Pairs] = []
        """The training data's pairs and chats, once it has been read."""
        self.widest_row: int | None = None
        """None without packing."""
        self.trained_on: overlap.Seen = {}
        """What the weights have seen, in this run or before it."""
        self.encode_prompt(settings.sample_prompt or "")  # a bad one stops the run before it begins

    def choose_tokenizer(self) -> Tokenizer:
        settings, name = self.settings, self.tokenizer_name
        if name not in ("bytes", "characters"):
            return HuggingFace(name, settings.data_dir, settings.chat_template)
        if settings.chat_template:
            raise UsageError(f"task.chat_template needs a Hugging Face tokenizer, not {name}.")
        if settings.is_pretrained:
            raise UsageError(f"{settings.model} was trained with its own tokenizer, not {name}.")
        if name == "bytes":
            return Bytes()
        if settings.alphabet is None:  # the run keeps it, as its weights mean nothing without
            settings.alphabet = data.find_alphabet(settings)
        return Characters(settings.alphabet)

    def check_vocabulary(self) -> bool:
        """Whether the tokenizer adds tokens that the model has no rows for."""
        rows, size = self.configuration.get_text_config().vocab_size, self.tokenizer.size
        if set(range(rows, size)) - set(self.tokenizer.added):
            raise UsageError(
                f"the tokenizer has {size} tokens, but {self.settings.model} only {rows}. Take the "
                "model's own, and add tokens to that."
            )
        return size > rows

    @cached_property
    def selections(self) -> list[Selections]:
        return data.select_records(self.settings, self.tokenizer)

    @cached_property
    def splits(self) -> Mapping[str, Split]:
        settings = self.settings
        splits = data.build_splits(self.selections, settings, self.tokenizer, not self.is_reopened)
        if settings.is_new_run and settings.reading_rules > 2:
            self.trained_on = overlap.trained_on(self.selections, settings)
        self.records = [part for part in parts_of(splits["train"]) if isinstance(part, Pairs)]
        corpora = [own["train"].corpus for own in self.selections]
        self.form = self.form or data.find_form(corpora)
        if settings.lora_rank and settings.lora_tokens is None:
            with preserve_rng():
                rows = huggingface.load_output_rows(settings.model, self.configuration)
            settings.lora_tokens = probes.find_untrained_tokens(rows, self.tokenizer.added, corpora)
            if shown := self.tokenizer.show(settings.lora_tokens):
                log.info("These tokens train beside the adapters: %.200s", shown)
        return splits

    def setup(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda" and not self.is_reopened:  # cuDNN plans anew for each shape
            may_vary = self.records or self.overrides("build_dataset", "collate")
            torch.backends.cuda.enable_cudnn_sdp(not may_vary)

    def build_model(self) -> nn.Module:
        settings, is_whole = self.settings, self.building != "empty"
        if self.is_gpt:
            model = self.build_gpt()
        else:
            loads = settings.is_pretrained and not (self.is_reopened or self.is_restoring)
            if settings.lora_rank:  # no checkpoint holds LoRA's base
                loads = is_whole
            model = huggingface.load_model(settings, self.configuration, self.tokenizer.size, loads)
        if self.building == "shards":  # only its weights are wanted
            return model

        if settings.lora_rank:
            leave_base_out(model, settings.model)
        with runnable(model):
            offer_targets(model, partial(self.logits, model))
            if settings.is_new_run and not self.is_gpt and not self.overrides(*BATCH_METHODS):
                compares = "loss" not in settings.as_is and settings.balancing_loss
                probes.probe_model(model, partial(self.loss, model, step=0), compares, is_whole)
            if self.records and not self.is_reopened:
                self.widest_row = self.choose_widest_row(model) if settings.packing else None
                report_padding(self.records, self.widest_row)
        return model

    def can_start_sharded(self) -> bool:
        """A subclass that builds its own model must say so itself."""
        needs_rows = self.grows or self.settings.lora_tokens  # which are made from others
        return not (needs_rows or self.overrides("build_model", "build_gpt"))

    def overrides(self, *methods: str) -> list[str]:
        """Those that a subclass has replaced."""
        return [m for m in methods if getattr(type(self), m) is not getattr(LanguageModel, m)]

    def build_gpt(self) -> nn.Module:
        try:
            model = GPT(self.tokenizer.size, **self.settings.model_args)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UsageError(
                f"gpt takes layers, width, heads and dropout in task.model_args: {error}."
            ) from error
        model.activation_checkpointing = self.settings.activation_checkpointing
        return model

    def choose_widest_row(self, model: Any) -> int | None:
        if own := self.overrides(*BATCH_METHODS):  # it may know nothing of positions
            log.info("%s has its own %s(), so records are padded.", type(self).__name__, own[0])
            return None
        embedding = model.embedding if self.is_gpt else model.get_input_embeddings()
        if not packing.keeps_records_apart(model, embedding, partial(self.logits, model)):
            log.warning("This model cannot keep records in one row apart, so they are padded.")
            return None
        widest = max(packing.WIDEST_ROW, self.settings.context_length)
        limit = None if self.is_gpt else huggingface.position_limit(self.configuration)
        return min(widest, limit or widest)

    def adapt_weights(
        self, model: nn.Module, weights: dict[str, Tensor], file: Path
    ) -> dict[str, Tensor]:
        if "splits" in vars(self) and not self.settings.is_overfitting:
            theirs = overlap.check_first_weights(file, self.selections, self.settings)
            for kind, ids in theirs.items():
                self.trained_on[kind] = leaks.sketch(ids, self.trained_on.get(kind, ids))
        if self.settings.lora_rank:
            lora.check_adapters_fit(model, weights, file)
        elif not self.is_gpt and weights.keys() - model.state_dict().keys():
            weights = huggingface.read_as_transformers_does(file, self.configuration) or weights
        return huggingface.with_rows_for_added_tokens(model, weights, self.tokenizer.added)

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        if self.settings.lora_rank:
            return Recipe(lr={"adamw": 2e-4, "sgd": 1e-2}[optimizer], untrained_parts=[])
        if self.settings.is_pretrained:
            return Recipe(lr={"adamw": 5e-5, "sgd": 1e-3}[optimizer], untrained_parts=[])
        lr = 6e-4
        if isinstance(model, GPT):  # a wider model needs a lower rate
            lr = round(3e-3 * math.sqrt(128 / model.embedding.embedding_dim), 5)
        return Recipe(lr={"adamw": lr, "sgd": 0.1}[optimizer], muon_factor=2)

    def build_dataset(self, split: str) -> Split:
        if self.is_reopened and split != "train":
            name = split.partition("_")[0]
            overlap.check_unseen(self.selections, [name], self.trained_on, self.settings)
        return pick_split(self.splits, split)

    def validation_splits(self) -> list[str]:
        names = self.settings.corpora() if self.settings.mixture else {}
        return ["val", *(f"val_{name}" for name in names)]

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        yield from data.find_bad_records(settings)
        task = cls(settings)
        task.build_dataset("train")  # which gives the data report
        if task.records:  # building the model adds the share of real tokens
            from utils.fsdp.empty_models import empty_parameters

            if task.can_start_sharded():
                task.building, task.is_restoring = "empty", True
            with empty_parameters() if task.building == "empty" else contextlib.nullcontext():
                task.build_model()

    def fingerprint(self, dataset: Split) -> str:
        digests = ", ".join(part.digest for part in parts_of(dataset))
        return f"{dataset.description} in a context of {self.settings.context_length}, {digests}"

    def locate_samples(self, dataset: Split, indices: list[int]) -> list[str]:
        return data.locate(dataset, indices, self.settings, self.tokenizer)

    def epoch_indices(self, dataset: Any, generator: torch.Generator) -> Any:
        if isinstance(dataset, Windows | Mixture):
            return dataset.draw_epoch(generator)
        return torch.randperm(len(dataset), generator=generator)

    def collate(self, samples: list[Sample]) -> Batch:
        return packing.collate(samples, self.tokenizer.end, self.widest_row)

    def count(self, batch: Batch) -> int:
        return int((batch[1] != IGNORED).sum())

    def example_input(self) -> Tensor | None:
        length = self.settings.context_length
        return torch.zeros(1, length, dtype=torch.long) if self.is_gpt else None

    def flops_per_sample(self, model: nn.Module) -> float | None:
        train = self.splits["train"]
        some = self.epoch_indices(train, torch.Generator().manual_seed(0))[:SAMPLES_TO_MEASURE]
        return count_flops(model, [len(train[int(index)][0]) for index in some])

    def logits(self, model: nn.Module, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        if self.is_gpt:
            return model(inputs) if positions is None else model(inputs, positions)
        options = {} if positions is None else {"position_ids": positions}
        return model(inputs, use_cache=False, **options).logits

    def loss(self, model: nn.Module, batch: Batch, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, targets = batch[:2]
        positions = batch[2] if len(batch) > 2 else None
        lora.check_data_parallel(model)
        if self.balances:
            loss, balancing = loss_in_model(model, inputs, targets, positions)
            return loss + balancing, {"balancing_loss": balancing}
        if takes_targets(model):
            return loss_in_model(model, inputs, targets, positions)[0], {}
        logits = self.logits(model, inputs, positions)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.sum(), {}

    def evaluate(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        loss, terms = self.loss(model, batch, 0)
        return {"loss": loss - terms.get("balancing_loss", 0)}

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        loss = totals["loss"].double() / totals["count"]
        tokens = int(totals["count"])
        return {"loss": float(loss), "perplexity": float(loss.exp()), "tokens": tokens}

    def directions(self) -> dict[str, str]:
        return {"loss": "min", "perplexity": "min"}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"widest_row": self.widest_row} if self.widest_row else {}
        state |= {"form": self.form} if self.form else {}
        if self.trained_on:
            state["trained_on"] = {k: leaks.as_text(ids) for k, ids in self.trained_on.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trained_on = overlap.read_seen(state)

    def encode_prompt(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text)
        return Encoder(self.tokenizer, self.settings).with_start(ids).tolist()

    def encode_question(self, text: str) -> list[int]:
        return self.tokenizer.chat.encode_question(text, self.form == "chats with thoughts")

    def complete(
        self, model: nn.Module, prompt: list[int], length: int, temperature: float, is_chat: bool
    ) -> str:
        """What the model writes after the prompt."""
        end, context = self.tokenizer.end, self.settings.context_length
        tokens = torch.tensor([prompt or [end]], device=self.device)
        ends = self.tokenizer.ends if is_chat else [end]
        written = generate(model, tokens, length, context, ends, temperature)
        if is_chat:
            return self.tokenizer.show(written).strip()  # special tokens set off thoughts and calls
        # Decoded together, as some tokenizers drop a space at the start.
        prompt = [token for token in prompt if token != end]
        return self.tokenizer.decode(prompt + written)[len(self.tokenizer.decode(prompt)) :]

    def preview(self, model: nn.Module) -> dict[str, str]:
        settings = self.settings
        if not settings.sample_length:
            return {}
        val = parts_of(self.splits["val"])[0]
        is_chat = val.corpus.kind == "chats"
        if settings.sample_prompt is None:
            inputs, targets = val[0]
            first_trained = int((targets != IGNORED).nonzero()[0])
            prompt = inputs[: first_trained + 1 if isinstance(val, Pairs) else 16].tolist()
        elif is_chat:
            prompt = self.encode_question(settings.sample_prompt)
        else:
            prompt = self.encode_prompt(settings.sample_prompt)
        start = self.tokenizer.decode([token for token in prompt if token != self.tokenizer.end])
        completion = self.complete(model, prompt, settings.sample_length, 0.8, is_chat)
        return {"sample": start + completion}

    # ---- After training ----

    def reopen(self, state: dict[str, Any]) -> None:
        self.is_reopened, self.form = True, state.get("form")
        self.widest_row = state.get("widest_row") if self.settings.packing else None

    def build_other_dataset(self) -> Split:
        return data.build_split_to_score(self.settings, self.tokenizer, self.trained_on)

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        if request.chat and self.form == "pairs":
            raise UsageError(
                "this run learnt its pairs without the chat template, so leave out --chat. For a "
                "chat model, train with --task.pairs_as_chats."
            )
        if request.chat is None:
            request.chat = (self.form or "").startswith("chats")
        return (self.answer(model, text, request) for text in request.inputs)

    def answer(self, model: nn.Module, text: str, request: Request) -> dict[str, Any] | Exception:
        try:
            text.encode()  # a shell can pass bytes that are no text
            prompt = self.encode_question(text) if request.chat else self.encode_prompt(text)
        except (UsageError, UnicodeError) as error:
            return UsageError(f"the prompt {text!r:.40}: {error}")
        options = request.length, request.temperature, bool(request.chat)
        return {"prompt": text, "completion": self.complete(model, prompt, *options)}

    def describe_export(self, model: nn.Module) -> Export:
        def make_batch(size: int) -> Tensor:
            length = min(size + 4, self.settings.context_length)  # so that the check varies it too
            return torch.randint(self.tokenizer.size, (size, length))

        kept = ("model", "model_args", "context_length", "alphabet")
        facts = {name: getattr(self.settings, name) for name in kept}
        tokenizer = self.tokenizer
        facts |= {"tokenizer": self.tokenizer_name, "start": tokenizer.start, "end": tokenizer.end}
        module = model if self.is_gpt else hub.LogitsOnly(model).eval()
        return Export(module, make_batch, facts, (0, 1))

    def save_for_hub(self, model: nn.Module, folder: Path) -> nn.Module:
        if self.is_gpt or not isinstance(self.tokenizer, HuggingFace):
            raise UsageError(
                "--format hub needs a model and a tokenizer that transformers knows, not "
                f"{self.settings.model} on {self.tokenizer_name}. Use pt2 or onnx."
            )
        if self.settings.lora_rank:
            model = hub.merge_adapters(model, self.settings, self.configuration)
        return hub.save_model(model, self.tokenizer, self.settings, folder)

    def save_adapter(self, model: nn.Module, folder: Path) -> nn.Module:
        if not self.settings.lora_rank or not isinstance(self.tokenizer, HuggingFace):
            return super().save_adapter(model, folder)
        if self.grows:
            log.info("Before peft loads it, call resize_token_embeddings(%d).", self.tokenizer.size)
        adapted = hub.as_peft_model(model, self.settings, self.configuration)
        return hub.save_adapter(adapted, self.tokenizer, self.settings, folder)
