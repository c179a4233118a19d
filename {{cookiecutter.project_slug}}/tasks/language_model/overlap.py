"""Find held-out text that is trained on: whole records, and passages of running text."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from tasks.language_model.datasets import Windows, make_dataset
from tasks.language_model.settings import Settings
from tasks.language_model.splitting import Selection, Selections
from tasks.settings import find_task_settings
from utils.errors import UsageError
from utils.files import short_hash, write_atomically
from utils.reading import leaks
from utils.reading.caching import build_once

log = logging.getLogger(__name__)

PASSAGE_TOKENS = 128
TOKENS_AT_ONCE = 1 << 22
HIGHEST_ID = np.uint64(1 << 60)  # so one passage in 16 is compared
MANY_PASSAGES = 0.5  # licences and other boilerplate recur in any corpus

Seen = dict[str, np.ndarray]
"""Sketches of the ids of `records` and of `passages`."""


def leave_out_copies(corpora: list[Selections], settings: Settings) -> None:
    """From the training split of each corpus. A new run stops if they are many."""
    is_asked = settings.is_new_run or settings.reading_rules > 2
    if not is_asked or settings.overlap == "keep" or settings.is_overfitting:
        return
    held_out = [(name, part) for own in corpora for name, part in own.items() if name != "train"]
    for own in corpora:
        for name, held in held_out:
            own["train"] = _without_copies(own["train"], name, held, settings)
    if settings.is_new_run:
        seen = trained_on(corpora, settings)
        for name, held in held_out:
            _check_passages(held, seen, name, settings)


def _without_copies(train: Selection, name: str, held: Selection, settings: Settings) -> Selection:
    is_copy = np.isin(train.ids, held.ids)
    if not is_copy.any():
        return train
    has_copy = np.isin(held.ids, train.ids[is_copy])
    finding = (
        f"{has_copy.sum():,} of the {len(has_copy):,} {name} records of {held.corpus.source} have "
        f"a copy in the training data of {train.corpus.source}"
    )
    # By tokens, as headings and other short lines recur in any corpus.
    is_many = leaks.are_many(held.sizes[has_copy].sum(), held.sizes.sum())
    is_many &= has_copy.sum() >= min(3, len(has_copy))
    may_drop = settings.reading_rules > 2 and not is_copy.all()
    if settings.is_new_run:
        leaks.check_copies(finding, is_many, may_drop, settings.overlap)
    log.info("%s. Training leaves those copies out.", finding)
    return train.select(~is_copy)


def trained_on(corpora: list[Selections], settings: Settings) -> Seen:
    held_out = np.concatenate([p.ids for own in corpora for n, p in own.items() if n != "train"])
    records = [own["train"].ids[~np.isin(own["train"].ids, held_out)] for own in corpora]
    passages = [_passage_ids(own["train"], settings) for own in corpora]
    return {"records": leaks.sketch(*records), "passages": leaks.sketch(*passages)}


def read_seen(state: dict[str, Any]) -> Seen:
    return {kind: leaks.from_text(ids) for kind, ids in state.get("trained_on", {}).items()}


def check_unseen(
    corpora: list[Selections], splits: list[str], seen: Seen, settings: Settings
) -> None:
    """For weights that were trained before."""
    for own in corpora:
        for name in splits:
            if seen and name in own:
                counts = leaks.count_seen(own[name].ids, seen["records"])
                leaks.check_unseen(*counts, f"{name} records", settings.overlap)
                _check_passages(own[name], seen, name, settings)


def check_first_weights(file: Path, corpora: list[Selections], settings: Settings) -> Seen:
    """For --init_from. Gives what those weights have seen, if their checkpoint knows."""
    seen = read_seen(leaks.read_task_state(file))
    check_unseen(corpora, ["val", "test"], seen, settings)
    if not seen and file.with_name("meta.json").exists():
        theirs = " ".join(leaks.read_fingerprints(file).values())
        is_same_data = settings.has_data_of(find_task_settings(file.with_name("model.pt")))
        for own in corpora:
            val = make_dataset("val", own["val"], settings.context_length)
            is_held_out = val.corpus is own["train"].corpus
            if is_held_out and (is_same_data or val.corpus.digest in theirs):
                leaks.check_same_hold_out(file, [val.description, val.digest], settings.overlap)
    return seen


def _check_passages(held: Selection, seen: Seen, name: str, settings: Settings) -> None:
    count, compared = leaks.count_seen(_passage_ids(held, settings), seen["passages"])
    if count > max(3, MANY_PASSAGES * compared) and settings.overlap != "keep":
        raise UsageError(
            f"{count / compared:.0%} of the {name} passages of {held.corpus.source} are in the "
            "training text too, so the loss would be too good. Give other text to score. "
            + leaks.KEEP_OVERLAP
        )


def _passage_ids(part: Selection, settings: Settings) -> np.ndarray:
    """A sketch of them, made once. Pairs and chats have none."""
    if part.corpus.has_prompts:
        return leaks.sketch()
    text = Windows(part, settings.context_length)

    def write(folder: Path) -> str:
        ids = leaks.sketch()
        for start in range(0, len(text.span), TOKENS_AT_ONCE):
            tokens = text.read(start, TOKENS_AT_ONCE + PASSAGE_TOKENS).astype(np.uint64)
            sums = leaks.mix(tokens[:-1] << np.uint64(32) | tokens[1:]).cumsum()
            new = sums[PASSAGE_TOKENS:] - sums[:-PASSAGE_TOKENS]
            highest = ids[-1] if len(ids) == leaks.MOST_IDS_KEPT else HIGHEST_ID
            ids = leaks.sketch(ids, new[new < highest])
        write_atomically(folder / "ids", ids.astype("<u8").tobytes())
        return hashlib.sha256(ids.tobytes()).hexdigest()[:12]

    key = short_hash([part.corpus.digest, text.span, text.digest])
    folder = build_once(settings.cache_folder / "passages" / key, key, write)
    return np.fromfile(folder / "ids", "<u8")
