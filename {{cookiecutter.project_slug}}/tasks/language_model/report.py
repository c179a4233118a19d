"""Say what was read of a corpus, for the run's data_report.txt."""

import itertools
import logging
import random
from collections.abc import Mapping

from tasks.language_model.corpus import AnyCorpus, Corpus
from tasks.language_model.data_checks import PREFERENCES
from tasks.language_model.datasets import IGNORED, Pairs, Sample, Windows
from tasks.language_model.packing import plan_rows, real_share
from tasks.language_model.passages import SPLITS
from tasks.language_model.settings import Settings
from tasks.language_model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_FILES_NAMED = 20
MOST_CHARACTERS_SHOWN = 1200
RECORDS_TO_MEASURE = 2048


def report_sizes(splits: Mapping[str, Windows | Pairs]) -> None:
    log.info("Data: %s", "; ".join(f"{name} {data.description}" for name, data in splits.items()))
    for split, data in splits.items():
        if not isinstance(data, Pairs):
            continue
        needed = data.records.sizes - 1
        excess = needed[needed > data.context] - data.context
        if not len(excess):
            log.info("No %s record is cut. The longest needs %d tokens.", split, needed.max())
            continue
        log.info(
            "%d of %d %s %s are cut to fit task.context_length %d, and lose %d of all %d tokens. "
            "The longest needs %d or more.",
            *(len(excess), len(data), split, data.corpus.kind, data.context),
            *(excess.sum(), data.records.sizes.sum(), needed.max()),
        )


def report_corpus(
    splits: Mapping[str, Windows | Pairs], settings: Settings, tokenizer: Tokenizer
) -> None:
    train = splits["train"].corpus
    for split, data in splits.items():
        files = data.corpus.files
        if data.corpus is train and split != "train":
            is_marked = settings.reading_rules > 2 and SPLITS.index(split) in train.records[:, 2]
            how = f", by the field {settings.split_field!r}" if is_marked else ""
            log.info("Files for %s: none, so it is a part of the training files%s.", split, how)
        else:
            named, more = ", ".join(map(str, files[:MOST_FILES_NAMED])), files[MOST_FILES_NAMED:]
            rest = f" and {len(more):,} more, up to {more[-1]}" if more else ""
            log.info("Files for %s: %s%s", split, named, rest)
            report_fields(data.corpus, settings)
    if train.kind == "tokens" and settings.tokenizer is None and settings.model == "gpt":
        log.info(
            "The ids are taken for bytes. If they are not, the loss is right but all text that is "
            "shown is wrong: give --task.tokenizer, and for `characters` also --task.alphabet."
        )
    if train.kind == "pairs" and tokenizer.has_chat_template:
        log.info("The pairs do not go through the chat template. --task.pairs_as_chats does that.")
    sample = show_sample(splits["train"][0], tokenizer)
    log.info("The first training sample, with what is trained in ⟦ ⟧:\n%s", sample)


def report_fields(corpus: AnyCorpus, settings: Settings) -> None:
    if not isinstance(corpus, Corpus) or not corpus.fields.names:
        return
    fields, notes = corpus.fields, corpus.notes
    used = ", ".join(fields.names)
    if fields.prompt:
        used = f"{' + '.join(fields.prompt)} as the prompt, and {' + '.join(fields.text)}"
    log.info(
        "  %s record(s) of %s, %s dropped. Fields used: %s. Left unread: %s.",
        *(f"{notes.records:,}", corpus.kind, f"{notes.dropped:,}", used),
        ", ".join(notes.unread) or "none",
    )
    if notes.dropped:
        why = "are empty" if corpus.kind == "text" else "have no turn of the assistant to train on"
        log.info("  Those dropped %s. The first is %s.", why, notes.first_dropped)
    for loss, (count, first) in notes.losses.items():
        log.info("  Left out of %s chat(s): %s. The first is %s.", f"{count:,}", loss, first)
    if marked := notes.marks.get(f"{settings.label_field} False"):
        log.info("  %s more are marked as bad, and left out.", f"{marked:,}")
    if "chosen" in fields.names and "rejected" in notes.unread:
        log.info("  Only the chosen answers are trained. %s", PREFERENCES)


def show_sample(sample: Sample, tokenizer: Tokenizer) -> str:
    inputs, targets = (part.tolist() for part in sample)
    ids = inputs if targets[-1] == IGNORED else [*inputs, targets[-1]]
    is_trained = [False, *(target != IGNORED for target in targets)][: len(ids)]
    shown, end, so_far = "", 0, ""
    for trained, stretch in itertools.groupby(is_trained):
        end += len(list(stretch))
        # Decoded from the start each time, as some tokenizers drop a first space.
        text = tokenizer.show(ids[:end])
        new, so_far = text[len(so_far) :], text
        shown += f"⟦{new}⟧" if trained else new
    if len(shown) > MOST_CHARACTERS_SHOWN:
        half = MOST_CHARACTERS_SHOWN // 2
        return f"{shown[:half]} … {shown[-half:]}"
    return shown


def report_padding(records: list[Pairs], widest: int | None) -> None:
    """`widest` is that of a packed row, or None without packing."""
    generator = random.Random(0)
    parts = generator.choices(records, k=RECORDS_TO_MEASURE)
    lengths = [len(part[generator.randrange(len(part))][0]) for part in parts]
    shares = []
    for size in (4, 32):
        batches = [lengths[start : start + size] for start in range(0, len(lengths), size)]
        places = sum(sum(b) / real_share(plan_rows(b, widest or 0), b) for b in batches)
        shares.append(sum(lengths) / places)
    log.info(
        "Share of real tokens, %s: %.2f in micro-batches of 4, and %.2f in those of 32.",
        *("with packing" if widest else "without packing", *shares),
    )
