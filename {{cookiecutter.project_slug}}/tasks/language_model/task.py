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
from torch.nn.utils.rnn import pad_sequence

from tasks.base import Export, Recipe, Request, Task, pick_split
from tasks.language_model import hub, lora, overlap
from tasks.language_model.audit import audit_texts
from tasks.language_model.chats import read_template
from tasks.language_model.corpus import find_alphabet
from tasks.language_model.data import (
    Split,
    find_form,
    locate,
    mix_corpora,
    open_corpora,
    parts_of,
    select_records,
)
from tasks.language_model.data_checks import check_all_is_read
from tasks.language_model.datasets import (
    IGNORED,
    Chats,
    Pairs,
    Sample,
    SlidingWindows,
    make_splits,
)
from tasks.language_model.encoding import Encoder
from tasks.language_model.experts import balancing_weight
from tasks.language_model.fields import check_fields_have_a_file
from tasks.language_model.flops import count_flops
from tasks.language_model.generation import generate
from tasks.language_model.huggingface import (
    LogitsOnly,
    load_configuration,
    load_model,
    load_output_rows,
    position_limit,
    read_as_transformers_does,
    with_rows_for_added_tokens,
)
from tasks.language_model.loss_in_model import loss_in_model, offer_targets, takes_targets
from tasks.language_model.mixture import Mixture
from tasks.language_model.network import GPT
from tasks.language_model.packing import WIDEST_ROW, Packed, keeps_records_apart, pack
from tasks.language_model.probes import find_untrained_tokens, probe_model
from tasks.language_model.report import report_corpus, report_fields, report_padding
from tasks.language_model.settings import Settings, corpora_of_mixture, settings_of_each_corpus
from tasks.language_model.shuffling import Shuffled
from tasks.language_model.sources import find_files
from tasks.language_model.splitting import Selections, find_splits
from tasks.language_model.tokenizer import Bytes, Characters, HuggingFace, Tokenizer
from tasks.settings import find_task_settings
from utils.errors import UsageError
from utils.frozen_base import leave_base_out
from utils.reading import leaks
from utils.reading.listing import pick_split_to_score
from utils.seeding import preserve_rng
from utils.sharding import runnable

log = logging.getLogger(__name__)

Batch = Sample | Packed
SAMPLES_TO_MEASURE = 2000
METHODS_THAT_SEE_BATCHES = ("collate", "count", "loss", "evaluate", "logits", "show_batch")


class LanguageModel(Task):
    unit, console_format = "tokens", ".txt"
    settings: Settings

    def __init__(self, settings: Settings) -> None:
        settings.check_lora()
        if settings.chat_template:  # the run keeps its text, as the file may change
            settings.chat_template = read_template(settings.chat_template)
        self.settings, self.device = settings, torch.device("cpu")
        self.is_gpt, self.is_reopened = settings.model == "gpt", False
        self.configuration: Any = None if self.is_gpt else load_configuration(settings)
        self.tokenizer_name = settings.tokenizer or ("bytes" if self.is_gpt else settings.model)
        self.tokenizer = self.choose_tokenizer()
        self.balances = not self.is_gpt and self.choose_balancing()
        self.grows = self.is_pretrained and self.check_vocabulary()
        self.form: str | None = None
        """What the run was trained on: `text`, `pairs`, `chats` or `chats with thoughts`."""
        self.sample_prompt = self.encode_prompt(settings.sample_prompt or "")
        self.records: list[Pairs] = []
        """The training data's pairs and chats, once it has been read."""
        self.widest_row: int | None = None
        """None without packing."""
        self.trained_on: overlap.Seen = {}
        """What the weights have seen, in this run or before it."""

    def choose_tokenizer(self) -> Tokenizer:
        settings, name = self.settings, self.tokenizer_name
        if name not in ("bytes", "characters"):
            return HuggingFace(name, settings.data_dir, settings.chat_template)
        if settings.chat_template:
            raise UsageError(f"task.chat_template needs a Hugging Face tokenizer, not {name}.")
        if self.is_pretrained:
            raise UsageError(f"{settings.model} was trained with its own tokenizer, not {name}.")
        if name == "bytes":
            return Bytes()
        if settings.alphabet is None:  # the run keeps it, as its weights mean nothing without
            alphabets = [
                find_alphabet(files, own)
                for own in settings_of_each_corpus(settings)
                for files in find_files(own).values()
            ]
            settings.alphabet = "".join(sorted(set("".join(alphabets))))
        return Characters(settings.alphabet)

    def choose_balancing(self) -> bool:
        if not (self.settings.balancing_loss and balancing_weight(self.configuration)):
            return False
        is_asked = getattr(self.configuration.get_text_config(), "output_router_logits", False)
        if not is_asked and self.settings.is_new_run:
            log.info(
                "To balance the experts, add --task.model_args '{output_router_logits: true}'."
            )
        return is_asked

    def check_vocabulary(self) -> bool:
        """Whether the tokenizer adds tokens that the model has no rows for."""
        rows, size = self.configuration.get_text_config().vocab_size, self.tokenizer.size
        if set(range(rows, size)) - set(self.tokenizer.added):
            raise UsageError(
                f"the tokenizer has {size} tokens, but {self.settings.model} only {rows}. Take the "
                "model's own, and add tokens to that."
            )
        return size > rows

    @property
    def is_pretrained(self) -> bool:
        return not self.is_gpt and self.settings.pretrained is not False

    @cached_property
    def selections(self) -> dict[str, Selections]:
        return select_records(self.settings, self.tokenizer)

    @cached_property
    def splits(self) -> Mapping[str, Split]:
        splits: Mapping[str, Split]
        if self.settings.mixture:
            report = not self.is_reopened
            splits = mix_corpora(self.selections, self.settings, self.tokenizer, report)
        else:
            splits = own = make_splits(self.selections[""], self.settings)
            if not self.is_reopened:
                report_corpus(own, self.settings, self.tokenizer)
        parts = parts_of(splits["train"])
        check_fields_have_a_file([part.corpus.source for part in parts], self.settings)
        if self.settings.is_new_run and self.settings.reading_rules > 2:
            self.trained_on = overlap.trained_on([*self.selections.values()], self.settings)
        self.records = [part for part in parts if isinstance(part, Pairs)]
        self.form = self.form or find_form(parts)
        if self.settings.lora_rank and self.settings.lora_tokens is None:
            self.choose_lora_tokens([part.corpus for part in parts])
        return splits

    def choose_lora_tokens(self, corpora: list[Any]) -> None:
        with preserve_rng():
            rows = load_output_rows(self.settings.model, self.configuration)
        self.settings.lora_tokens = find_untrained_tokens(rows, self.tokenizer.added, corpora)
        if tokens := self.settings.lora_tokens:
            log.info("These tokens train beside the adapters: %.200s", self.tokenizer.show(tokens))

    def setup(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda" and not self.is_reopened:
            torch.backends.cuda.enable_cudnn_sdp(self.has_one_shape())

    def has_one_shape(self) -> bool:
        """Of all training batches: so it is with running text, and not with pairs or chats."""
        return not (self.records or self.overrides("build_dataset") or self.overrides("collate"))

    def build_model(self) -> nn.Module:
        if self.is_gpt:
            model = self.build_gpt()
        else:
            with_weights = self.is_pretrained and not (self.is_reopened or self.is_restoring)
            if self.settings.lora_rank:  # no checkpoint holds LoRA's base
                with_weights = self.building != "empty"
            model = load_model(self.settings, self.configuration, self.tokenizer.size, with_weights)
        if self.building == "shards":  # only its weights are wanted
            return model

        if self.settings.lora_rank:
            leave_base_out(model, self.settings.model)
        with runnable(model):
            offer_targets(model, partial(self.logits, model))
            if self.settings.is_new_run and not self.is_gpt and not self.has_own_batches():
                compares = "loss" not in self.settings.as_is and self.settings.balancing_loss
                loss_of = partial(self.loss, model, step=0)
                probe_model(model, loss_of, compares, is_whole=self.building != "empty")
            if self.records and not self.is_reopened:
                self.widest_row = self.choose_widest_row(model)
                report_padding(self.records, self.widest_row)
        return model

    def can_start_sharded(self) -> bool:
        """A subclass that builds its own model must say so itself."""
        needs_rows = self.grows or self.settings.lora_tokens  # which are made from others
        return not (self.overrides("build_model") or self.overrides("build_gpt") or needs_rows)

    def has_own_batches(self) -> str | None:
        """The first method of a subclass that sees them."""
        return next(filter(self.overrides, METHODS_THAT_SEE_BATCHES), None)

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(LanguageModel, method)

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
        if not self.settings.packing:
            return None
        if name := self.has_own_batches():  # it may know nothing of positions
            log.info("%s has its own %s(), so records are padded.", type(self).__name__, name)
            return None
        embedding = model.embedding if self.is_gpt else model.get_input_embeddings()
        if not keeps_records_apart(model, embedding, partial(self.logits, model)):
            log.warning("This model cannot keep records in one row apart, so they are padded.")
            return None
        widest = max(WIDEST_ROW, self.settings.context_length)
        return widest if self.is_gpt else min(widest, position_limit(self.configuration) or widest)

    def adapt_weights(
        self, model: nn.Module, weights: dict[str, Tensor], file: Path
    ) -> dict[str, Tensor]:
        if "splits" in vars(self) and not self.settings.is_overfitting:
            self.check_first_weights(file)
        if self.settings.lora_rank:
            lora.check_adapters_fit(model, weights, file)
        elif not self.is_gpt and weights.keys() - model.state_dict().keys():
            weights = read_as_transformers_does(file, self.configuration) or weights
        return with_rows_for_added_tokens(model, weights, self.tokenizer.added)

    def check_first_weights(self, file: Path) -> None:
        theirs = overlap.read_seen(leaks.read_task_state(file))
        self.check_unseen(theirs, "val", "test")
        for kind, ids in theirs.items():
            self.trained_on[kind] = leaks.sketch(ids, self.trained_on.get(kind, ids))
        if theirs or not (meta := file.with_name("meta.json")).exists():
            return
        is_same_data = self.settings.has_data_of(find_task_settings(file.with_name("model.pt")))
        for own, val in zip(self.selections.values(), parts_of(self.splits["val"]), strict=True):
            is_held_out = val.corpus is own["train"].corpus
            if is_held_out and (is_same_data or val.corpus.digest in meta.read_text()):
                for part in (val.describe(), val.digest):
                    leaks.check_same_hold_out(file, part, self.settings.overlap)

    def check_unseen(self, seen: overlap.Seen, *splits: str) -> None:
        for own in self.selections.values():
            for name in (name for name in splits if name in own):
                overlap.check_unseen(own[name], seen, name, self.settings)

    def recipe(self, model: nn.Module, optimizer: str) -> Recipe:
        if self.settings.lora_rank:
            return Recipe(lr={"adamw": 2e-4, "sgd": 1e-2}[optimizer], untrained_parts=[])
        if self.is_pretrained:
            return Recipe(lr={"adamw": 5e-5, "sgd": 1e-3}[optimizer], untrained_parts=[])
        lr = 6e-4
        if isinstance(model, GPT):  # a wider model needs a lower rate
            lr = round(3e-3 * math.sqrt(128 / model.embedding.embedding_dim), 5)
        return Recipe(lr={"adamw": lr, "sgd": 0.1}[optimizer], muon_factor=2)

    def build_dataset(self, split: str) -> Split:
        if self.is_reopened and split != "train":
            self.check_unseen(self.trained_on, split.partition("_")[0])
        return pick_split(self.splits, split)

    def validation_splits(self) -> list[str]:
        return ["val", *(f"val_{name}" for name in corpora_of_mixture(self.settings))]

    @classmethod
    def audit(cls, settings: Any) -> Iterator[Exception | str]:
        for own in settings_of_each_corpus(settings):
            yield from audit_texts(own)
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
        return f"{dataset.describe()} in a context of {parts_of(dataset)[0].context}, {digests}"

    def locate_samples(self, dataset: Split, indices: list[int]) -> list[str]:
        return locate(dataset, indices, self.settings, self.tokenizer)

    def epoch_indices(self, dataset: Split, generator: torch.Generator) -> Tensor | Shuffled:
        if isinstance(dataset, SlidingWindows | Mixture):
            return dataset.draw_epoch(generator)
        return torch.randperm(len(dataset), generator=generator)

    def collate(self, samples: list[Sample]) -> Batch:
        """Padding goes on the right, where no real token looks, so attention needs no mask."""
        inputs, targets = (list(part) for part in zip(*samples, strict=True))
        padded = (
            pad_sequence(inputs, batch_first=True, padding_value=self.tokenizer.end),
            pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        )
        return pack(*padded, self.widest_row) if self.widest_row else padded

    def count(self, batch: Batch) -> int:
        return int((batch[1] != IGNORED).sum())

    def example_input(self) -> Tensor | None:
        length = self.settings.context_length
        return torch.zeros(1, length, dtype=torch.long) if self.is_gpt else None

    def flops_per_sample(self, model: nn.Module) -> float | None:
        train = self.splits["train"]
        order: Any = self.epoch_indices(train, torch.Generator().manual_seed(0))
        some = order[:SAMPLES_TO_MEASURE]
        return count_flops(model, [len(train[int(index)][0]) for index in some])

    def logits(self, model: nn.Module, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        if self.is_gpt:
            return model(inputs) if positions is None else model(inputs, positions)
        options = {} if positions is None else {"position_ids": positions}
        return model(inputs, use_cache=False, **options).logits

    def loss(self, model: nn.Module, batch: Batch, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, targets = batch[:2]
        positions = batch.positions if isinstance(batch, Packed) else None
        if isinstance(model, nn.DataParallel):
            lora.check_data_parallel(model)
        if self.balances:
            loss, balancing = loss_in_model(model, inputs, targets, positions, balances=True)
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
        return {
            "loss": float(loss),
            "perplexity": float(loss.exp()),
            "tokens": int(totals["count"]),
        }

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
        ids = self.tokenizer.encode([text])[0]
        return Encoder(self.tokenizer, self.settings).with_start(ids).tolist()

    def encode_question(self, text: str) -> list[int]:
        return self.tokenizer.chat.encode_question(text, self.form == "chats with thoughts")

    def complete(
        self,
        model: nn.Module,
        prompt: list[int],
        length: int,
        temperature: float,
        is_chat: bool = False,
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
        is_chat = isinstance(val, Chats)
        if settings.sample_prompt is None:
            inputs, targets = val[0]
            first_trained = int((targets != IGNORED).nonzero()[0])
            prompt = inputs[: first_trained + 1 if isinstance(val, Pairs) else 16].tolist()
        elif is_chat:
            prompt = self.encode_question(settings.sample_prompt)
        else:
            prompt = self.sample_prompt
        start = self.tokenizer.decode([token for token in prompt if token != self.tokenizer.end])
        return {
            "sample": start + self.complete(model, prompt, settings.sample_length, 0.8, is_chat)
        }

    # ---- After training ----

    def reopen(self, state: dict[str, Any]) -> None:
        self.is_reopened, self.form = True, state.get("form")
        self.widest_row = state.get("widest_row") if self.settings.packing else None

    def build_other_dataset(self) -> Split:
        corpora = open_corpora(self.settings, self.tokenizer)
        part = pick_split_to_score(find_splits(corpora, self.settings))
        if self.settings.names_fields:
            check_fields_have_a_file(part.corpus.files, self.settings)
        check_all_is_read(part.corpus, self.settings)
        report_fields(part.corpus, self.settings)
        overlap.check_unseen(part, self.trained_on, "scored", self.settings)
        return make_splits({"scored": part}, self.settings)["scored"]

    def predict(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        if request.chat and self.form == "pairs":
            raise UsageError(
                "this run learnt its pairs without the chat template, so leave out --chat. For a "
                "chat model, train with --task.pairs_as_chats."
            )
        if request.chat is None:
            request.chat = (self.form or "").startswith("chats")
        return self.answer(model, request)

    def answer(self, model: nn.Module, request: Request) -> Iterator[dict[str, Any] | Exception]:
        encode = self.encode_question if request.chat else self.encode_prompt
        for text in request.inputs:
            try:
                text.encode()  # a shell can pass bytes that are no text
                prompt = encode(text)
            except (UsageError, UnicodeError) as error:
                yield UsageError(f"the prompt {text!r:.40}: {error}")
            else:
                completion = self.complete(
                    model, prompt, request.length, request.temperature, bool(request.chat)
                )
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
        if self.settings.lora_rank:
            model = hub.merge_adapters(model, self.settings, self.configuration)
        return hub.save_model(model, self.tokenizer, self.settings, folder)

    def save_adapter(self, model: nn.Module, folder: Path) -> nn.Module:
        if not self.settings.lora_rank or not isinstance(self.tokenizer, HuggingFace):
            return super().save_adapter(model, folder)
        if any("router" not in key for key in self.settings.model_args):  # those only train
            log.warning(
                "The adapter cannot hold task.model_args, and gives other results without them. "
                "Load its base with from_pretrained(%r, **%r), or export with --format hub.",
                *(self.settings.model, self.settings.model_args),
            )
        if self.grows:
            log.info("Before peft loads it, call resize_token_embeddings(%d).", self.tokenizer.size)
        adapted = hub.as_peft_model(model, self.settings, self.configuration)
        return hub.save_adapter(adapted, self.tokenizer, folder)
