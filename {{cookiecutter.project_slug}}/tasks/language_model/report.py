"""Say what was read of a corpus. These lines become the run's data_report.txt."""

import itertools
import logging
import random
from collections.abc import Mapping
from pathlib import Path

from tasks.language_model.corpus import AnyCorpus, Corpus
from tasks.language_model.datasets import IGNORED, Pairs, Sample, Windows
from tasks.language_model.packing import plan_rows, real_share
from tasks.language_model.passages import THOUGHTS
from tasks.language_model.settings import Settings
from tasks.language_model.sources import split_in_path
from tasks.language_model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_FILES_NAMED = 20
MOST_CHARACTERS_SHOWN = 1200
RECORDS_TO_MEASURE = 2048


def report_corpus(
    corpora: Mapping[str, AnyCorpus],
    splits: Mapping[str, Windows | Pairs],
    settings: Settings,
    tokenizer: Tokenizer,
) -> None:
    for split, corpus in corpora.items():
        log.info("Files for %s: %s", split, _name_files(corpus.files))
        report_fields(split, corpus, tokenizer)
    if "val" not in corpora:
        log.info("Files for val: none, so the end of the training data is held out.")
    _warn_of_held_out_names(corpora["train"].files, Path(settings.data or ""))
    kind = corpora["train"].kind
    if kind == "tokens" and settings.tokenizer is None and settings.model == "gpt":
        log.warning(
            "The ids are taken for bytes. If they are not, the loss is right but all text that is "
            "shown is wrong: give --task.tokenizer, and for `characters` also --task.alphabet."
        )
    if kind == "pairs" and tokenizer.has_chat_template:
        log.info("The pairs do not go through the chat template. --task.pairs_as_chats does that.")
    log.info(
        "The first training sample, with what is trained in ⟦ ⟧:\n%s",
        show_sample(splits["train"][0], tokenizer),
    )


def report_fields(split: str, corpus: AnyCorpus, tokenizer: Tokenizer) -> None:
    if not isinstance(corpus, Corpus) or not corpus.fields.names:
        return
    fields, notes = corpus.fields, corpus.notes
    used = ", ".join(fields.names)
    if fields.prompt:
        used = f"{' + '.join(fields.prompt)} as the prompt, and {' + '.join(fields.text)}"
    template = tokenizer.chat.tokenizer.get_chat_template() if fields.messages else ""
    written = [name for name in THOUGHTS if name in template]
    unread = {name: count for name, count in notes.unread.items() if name not in written}
    log.info(
        "  %s record(s) of %s, %s dropped. Fields used: %s. Left unread: %s.",
        *(f"{notes.records:,}", corpus.kind, f"{notes.dropped:,}", used),
        ", ".join(unread) or "none",
    )
    if notes.dropped:
        why = "are empty" if corpus.kind == "text" else "have no turn of the assistant to train on"
        log.warning(
            "%d %s record(s) %s, and are dropped. The first is %s.",
            *(notes.dropped, split, why, notes.first_dropped),
        )
    if with_text := {name: count for name, count in unread.items() if count}:
        counts = ", ".join(f"{name!r} in {count:,}" for name, count in with_text.items())
        log.warning(
            "Of %s %s record(s), text is left unread: %s. %s",
            *(f"{notes.records:,}", split, counts, _how_to_read(corpus, next(iter(with_text)))),
        )


def _how_to_read(corpus: Corpus, name: str) -> str:
    fields = corpus.fields
    with_it = ",".join([*(fields.prompt or fields.text), name])
    if fields.prompt:
        return f"A prompt may have several fields: --task.prompt_field {with_it}"
    if fields.text:
        return f"A document may have several fields: --task.text_field {with_it}"
    if name in THOUGHTS:
        return "Thoughts are trained only in a turn, under a chat template that writes them."
    return "A chat is read from its turns alone. --task.messages_field takes several fields."


def _name_files(files: list[Path]) -> str:
    named = ", ".join(map(str, files[:MOST_FILES_NAMED]))
    more = len(files) - MOST_FILES_NAMED
    return f"{named} and {more:,} more, up to {files[-1]}" if more > 0 else named


def _warn_of_held_out_names(files: list[Path], data: Path) -> None:
    if named := [file for file in files if split_in_path(file, data) in ("val", "test")]:
        log.warning(
            "Training on %s, though by its name it is to be held out. If it is, give it as "
            "--task.val_data, or put the files into folders called train, val and test.",
            _name_files(named),
        )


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
