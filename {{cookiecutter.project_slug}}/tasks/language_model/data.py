"""From the settings to the splits: of one corpus, or of a mixture."""

import functools
import itertools
import logging

from tasks.language_model.corpus import AnyCorpus, open_corpus
from tasks.language_model.data_checks import check_all_is_read
from tasks.language_model.datasets import Chats, Pairs, Windows, make_splits
from tasks.language_model.encoding import identify_passages
from tasks.language_model.fields import check_fields_have_a_file
from tasks.language_model.mixture import HeldOutMixture, Mixture, samples_in_a_pass
from tasks.language_model.overlap import leave_out_copies
from tasks.language_model.passages import read_passages
from tasks.language_model.report import report_corpus
from tasks.language_model.settings import FIELD_SETTINGS, Settings, corpora_of_mixture
from tasks.language_model.sources import find_files
from tasks.language_model.splitting import Selections, select_splits
from tasks.language_model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Split = Windows | Pairs | Mixture
LARGEST_ERROR_OF_A_SHARE = 0.05


def open_corpora(settings: Settings, tokenizer: Tokenizer) -> dict[str, AnyCorpus]:
    files = find_files(settings)
    return {split: open_corpus(files[split], settings, tokenizer) for split in files}


def select_records(settings: Settings, tokenizer: Tokenizer) -> dict[str, Selections]:
    """Each corpus's splits, by its name. Without a mixture, that is the empty one."""
    each = {name: corpus.settings for name, corpus in corpora_of_mixture(settings).items()}
    selections = {}
    for name, own in (each or {"": settings}).items():
        corpora = open_corpora(own, tokenizer)
        for split, corpus in corpora.items() if settings.is_new_run else []:
            check_all_is_read(corpus, own, is_training=split == "train")
        selections[name] = select_splits(corpora, own)
    leave_out_copies(list(selections.values()), settings)
    return selections


def mix_corpora(
    selections: dict[str, Selections], settings: Settings, tokenizer: Tokenizer, report: bool
) -> dict[str, Split]:
    """`train` and `val` go by the weights. `val_NAME` is all that one corpus holds out."""
    weights, by_corpus = {}, {}
    for name, (weight, own_settings) in corpora_of_mixture(settings).items():
        log.info("Corpus %s, of weight %g:", name, weight)
        weights[name], by_corpus[name] = weight, make_splits(selections[name], own_settings)
        if _field_settings(own_settings) != _field_settings(settings):
            check_fields_have_a_file(selections[name]["train"].corpus.files, own_settings)
        if report:
            report_corpus(by_corpus[name], own_settings, tokenizer)

    def parts(split: str) -> dict[str, Windows | Pairs]:
        return {name: own[split] for name, own in by_corpus.items()}

    train = Mixture(parts("train"), weights)
    for name, count in train.samples_in_an_epoch().items():
        passes = count / samples_in_a_pass(train.parts[name])
        log.info("An epoch has %s samples of %s: %.3g pass(es).", f"{count:,}", name, passes)
    val = HeldOutMixture(parts("val"), weights)
    _report_other_shares(val)
    splits: dict[str, Split] = {"train": train, "val": val}
    splits |= {f"val_{name}": part for name, part in parts("val").items()}
    if all("test" in own for own in by_corpus.values()):
        splits["test"] = HeldOutMixture(parts("test"), weights)
    return splits


def _report_other_shares(val: HeldOutMixture) -> None:
    for (name, weight), (start, end) in zip(
        val.weights.items(), itertools.pairwise(val.starts), strict=True
    ):
        share, wanted = (end - start) / len(val), weight / sum(val.weights.values())
        if abs(share - wanted) > LARGEST_ERROR_OF_A_SHARE:
            log.info(
                "Too little is held out to follow the weights: %s has a share of %.2f in val/loss, "
                "not %.2f. Hold out more, or choose the best by --best_metric val_NAME/loss.",
                *(name, share, wanted),
            )
            return


def _field_settings(settings: Settings) -> list[str]:
    return [getattr(settings, name) for names in FIELD_SETTINGS.values() for name in names]


def parts_of(split: Split) -> list[Windows | Pairs]:
    return list(split.parts.values()) if isinstance(split, Mixture) else [split]


def find_form(parts: list[Windows | Pairs]) -> str:
    """Of a mixture, the most particular one."""
    chats = [part.corpus for part in parts if isinstance(part, Chats)]
    if chats:
        return "chats with thoughts" if any(each.notes.with_thoughts for each in chats) else "chats"
    return "pairs" if all(isinstance(part, Pairs) for part in parts) else "text"


def locate(split: Split, indices: list[int], settings: Settings, tokenizer: Tokenizer) -> list[str]:
    """Where these training samples come from. The cache does not know, so files are read again."""
    corpora = corpora_of_mixture(settings)

    @functools.cache
    def origins(name: str) -> dict[int, str]:
        own = corpora[name].settings if name else settings
        passages = read_passages(find_files(own)["train"], own, "Looking into")
        return {int(identify_passages([each])[0]): each.origin for each in passages}

    found = []
    for index in indices:
        name, own_index = split.locate(index) if isinstance(split, Mixture) else ("", index)
        part = split.parts[name] if isinstance(split, Mixture) else split
        if isinstance(part, Pairs):
            found.append(origins(name)[part.corpus.records[part.span[own_index], 1]])
        else:
            start = tokenizer.decode(part[own_index][0][:40].tolist())
            found.append(f"the text that begins with {start!r}")
    return found
