"""Choose the records of each split: by their split field, or by a draw that depends on their id."""

from typing import NamedTuple, Self

import numpy as np

from tasks.language_model.corpus import AnyCorpus, Corpus
from tasks.language_model.passages import SPLITS
from tasks.language_model.settings import Settings
from utils.reading.leaks import draw_for_each, mix

LONGEST_WHOLE_FILE = 10_000  # tokens. A longer one is a running text, which keeps its end


class Selection(NamedTuple):
    """Records of one corpus, each with its number there, its id, and its range of tokens."""

    corpus: AnyCorpus
    numbers: np.ndarray
    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of_all(cls, corpus: AnyCorpus) -> Self:
        starts, ids, _ = corpus.records.T
        ends = np.append(starts, len(corpus.tokens))[1:]
        return cls(corpus, np.arange(len(starts)), ids.view(np.uint64), starts, ends)

    def select(self, chosen: np.ndarray | slice) -> "Selection":
        arrays = (self.numbers, self.ids, self.starts, self.ends)
        return Selection(self.corpus, *(array[chosen] for array in arrays))

    @property
    def sizes(self) -> np.ndarray:
        return self.ends - self.starts


Selections = dict[str, Selection]


def find_splits(corpora: dict[str, AnyCorpus], settings: Settings) -> Selections:
    """Those that the data has, by its files or its split field."""
    splits = {name: Selection.of_all(corpus) for name, corpus in corpora.items()}
    train, marks = splits["train"], corpora["train"].records[:, 2]
    is_in = {name: marks == SPLITS.index(name) for name in ("val", "test")}
    is_training = ~(is_in["val"] | is_in["test"])
    if settings.reading_rules > 2 and is_training.any():
        splits = {name: train.select(mask) for name, mask in is_in.items() if mask.any()} | splits
        splits["train"] = train.select(is_training)
    return splits


def select_splits(corpora: dict[str, AnyCorpus], settings: Settings) -> Selections:
    splits = find_splits(corpora, settings)
    if "val" not in splits:
        splits["train"], splits["val"] = _hold_out(splits["train"], settings)
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}


def _hold_out(records: Selection, settings: Settings) -> tuple[Selection, Selection]:
    """Each record draws for itself, so new ones never bring an old one into validation."""
    corpus, share, most = records.corpus, settings.val_fraction, settings.max_val_tokens
    if settings.reading_rules < 3 or (records.ids == records.ids[:1]).all():
        return _hold_out_the_end(records, settings)
    draws, sizes = draw_for_each(records.ids), records.sizes
    are_files = isinstance(corpus, Corpus) and not corpus.fields.names
    is_long = are_files & (sizes > LONGEST_WHOLE_FILE)
    draws = np.where(is_long, draws * share, draws)
    held = np.where(is_long, np.minimum(np.ceil(share * sizes), most), sizes).astype(np.int64)

    # The lowest draw is always held out, and the highest never as a whole.
    is_drawn = (draws < share) & (is_long | (draws < draws.max())) | (draws == draws.min())
    order = np.flatnonzero(is_drawn)[np.argsort(draws[is_drawn], kind="stable")]
    too_many = draws[order][held[order].cumsum() > most]  # a chat's samples have one draw
    is_drawn &= (draws < too_many.min(initial=1)) | (draws == draws.min())
    if not corpus.has_prompts and not 2 < held[is_drawn].sum() <= max(share, 0.5) * sizes.sum():
        return _hold_out_the_end(records, settings)  # as a few documents are too unequal
    return _cut(records, records.ends - held * is_drawn)


def _hold_out_the_end(records: Selection, settings: Settings) -> tuple[Selection, Selection]:
    """For one running text, and for runs of the earlier rules."""
    kept_share, last = 1 - settings.val_fraction, int(records.ends.max(initial=0))
    cut = last - settings.max_val_tokens
    if records.corpus.has_prompts:
        first = min(int(records.starts.searchsorted(cut)), len(records.starts) - 1)
        cut = records.starts[max(int(len(records.starts) * kept_share), first)]
    else:
        cut = max(last - int(records.sizes.sum()) + int(records.sizes.sum() * kept_share), cut)
    return _cut(records, np.clip(cut, records.starts, records.ends))


def _cut(records: Selection, cuts: np.ndarray) -> tuple[Selection, Selection]:
    """What lies before and after each record's cut. The end of a record has an id of its own."""
    has_start, has_end = cuts > records.starts, cuts < records.ends
    ends = records._replace(starts=cuts, ids=np.where(has_start, mix(records.ids), records.ids))
    return records._replace(ends=cuts).select(has_start), ends.select(has_end)
