"""Say what was read of a corpus, for the run's data_report.txt."""

import itertools
import logging
import random
from collections.abc import Mapping
from pathlib import Path

from tasks.language_model.corpus import AnyCorpus, Corpus
from tasks.language_model.data_checks import PREFERENCES
from tasks.language_model.datasets import IGNORED, Pairs, Sample, Windows
from tasks.language_model.encoding import SPLITS
from tasks.language_model.packing import plan_rows, real_share
from tasks.language_model.settings import Settings
from tasks.language_model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_FILES_NAMED = 20
MOST_CHARACTERS_SHOWN = 1200
RECORDS_TO_MEASURE = 2048


def report_corpus(
    splits: Mapping[str, Windows | Pairs], settings: Settings, tokenizer: Tokenizer
) -> None:
    train = splits["train"].corpus
    for split, corpus in ((name, data.corpus) for name, data in splits.items()):
        if corpus is train and split != "train":
            is_marked = settings.reading_rules > 2 and SPLITS.index(split) in corpus.records[:, 2]
            by_field = f", by the field {settings.split_field!r}" * is_marked
            log.info(
                "Files for %s: none, so it is a part of the training files%s.", split, by_field
            )
        else:
            log.info("Files for %s: %s", split, _name_files(corpus.files))
            report_fields(corpus, settings)
    kind = train.kind
    if kind == "tokens" and settings.tokenizer is None and settings.model == "gpt":
        log.info(
            "The ids are taken for bytes. If they are not, the loss is right but all text that is "
            "shown is wrong: give --task.tokenizer, and for `characters` also --task.alphabet."
        )
    if kind == "pairs" and tokenizer.has_chat_template:
        log.info("The pairs do not go through the chat template. --task.pairs_as_chats does that.")
    log.info(
        "The first training sample, with what is trained in ⟦ ⟧:\n%s",
        show_sample(splits["train"][0], tokenizer),
    )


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


def _name_files(files: list[Path]) -> str:
    named = ", ".join(map(str, files[:MOST_FILES_NAMED]))
    more = len(files) - MOST_FILES_NAMED
    return f"{named} and {more:,} more, up to {files[-1]}" if more > 0 else named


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
    lengths = [len(part.window_of(generator.randrange(len(part)))) - 1 for part in parts]
    shares = []
    for size in (4, 32):
        batches = [lengths[start : start + size] for start in range(0, len(lengths), size)]
        places = sum(sum(b) / real_share(plan_rows(b, widest or 0), b) for b in batches)
        shares.append(sum(lengths) / places)
    log.info(
        "Share of real tokens, %s: %.2f in micro-batches of 4, and %.2f in those of 32.",
        *("with packing" if widest else "without packing", *shares),
    )
