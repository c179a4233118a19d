"""From the settings to the splits: of one corpus, or of a mixture."""

import functools
import logging
from collections.abc import Iterator, Mapping

from tasks.language_model import overlap, report
from tasks.language_model.corpus import AnyCorpus, Corpus
from tasks.language_model.data_checks import check_all_is_read
from tasks.language_model.datasets import Pairs, Windows, make_dataset
from tasks.language_model.fields import check_fields_have_a_file
from tasks.language_model.mixture import Mixture, mix_corpora
from tasks.language_model.passages import read_passages
from tasks.language_model.settings import FIELD_SETTINGS, Settings
from tasks.language_model.sources import find_files
from tasks.language_model.splitting import Selections, find_splits, select_splits
from tasks.language_model.token_files import TokenFiles, holds_tokens
from tasks.language_model.tokenizer import Tokenizer
from utils.errors import UsageError
from utils.reading.listing import pick_split_to_score

log = logging.getLogger(__name__)

Split = Windows | Pairs | Mixture


def open_corpora(settings: Settings, tokenizer: Tokenizer) -> dict[str, AnyCorpus]:
    return {
        split: (TokenFiles if holds_tokens(files, settings) else Corpus)(files, settings, tokenizer)
        for split, files in find_files(settings).items()
    }


def select_records(settings: Settings, tokenizer: Tokenizer) -> list[Selections]:
    """The splits of each corpus."""
    selections = []
    for own in settings.corpora().values():
        corpora = open_corpora(own, tokenizer)
        if settings.is_new_run:
            for split, corpus in corpora.items():
                check_all_is_read(corpus, own, is_training=split == "train")
        selections.append(select_splits(corpora, own))
    overlap.leave_out_copies(selections, settings)
    return selections


def build_splits(
    selections: list[Selections], settings: Settings, tokenizer: Tokenizer, with_report: bool
) -> Mapping[str, Split]:
    by_corpus, weights = {}, {}
    field_settings = [key for keys in FIELD_SETTINGS.values() for key in keys]
    for (name, own), selected in zip(settings.corpora().items(), selections, strict=True):
        if settings.mixture:
            log.info("Corpus %s, of weight %g:", name, own.weight)
        splits = {key: make_dataset(key, selected[key], own.context_length) for key in selected}
        by_corpus[name], weights[name] = splits, own.weight
        if any(getattr(own, key) != getattr(settings, key) for key in field_settings):
            check_fields_have_a_file(splits["train"].corpus.files, own)
        report.report_sizes(splits)
        if with_report:
            report.report_corpus(splits, own, tokenizer)
    check_fields_have_a_file([each["train"].corpus.source for each in selections], settings)
    return mix_corpora(by_corpus, weights) if settings.mixture else splits


def build_split_to_score(settings: Settings, tokenizer: Tokenizer, seen: overlap.Seen) -> Split:
    """Of data that the run never saw."""
    records = pick_split_to_score(find_splits(open_corpora(settings, tokenizer), settings))
    if settings.names_fields:
        check_fields_have_a_file(records.corpus.files, settings)
    check_all_is_read(records.corpus, settings)
    report.report_fields(records.corpus, settings)
    overlap.check_unseen([{"scored": records}], ["scored"], seen, settings)
    split = make_dataset("scored", records, settings.context_length)
    report.report_sizes({"scored": split})
    return split


def parts_of(split: Split) -> list[Windows | Pairs]:
    return list(split.parts.values()) if isinstance(split, Mixture) else [split]


def find_form(corpora: list[AnyCorpus]) -> str:
    """Of a mixture, the most particular one."""
    if chats := [each for each in corpora if isinstance(each, Corpus) and each.kind == "chats"]:
        return "chats with thoughts" if any(each.notes.with_thoughts for each in chats) else "chats"
    return "pairs" if all(each.has_prompts for each in corpora) else "text"


def find_alphabet(settings: Settings) -> str:
    seen: set[str] = set()
    for own in settings.corpora().values():
        for files in find_files(own).values():
            if holds_tokens(files, own):
                raise UsageError(f"{files[0]} holds ids. Give their characters in --task.alphabet.")
            for passage in read_passages(files, own, "Collecting the characters of"):
                seen.update(passage.text, passage.prompt or "")
    return "".join(sorted(seen))


def find_bad_records(settings: Settings) -> Iterator[UsageError]:
    for own in settings.corpora().values():
        for files in find_files(own).values():
            errors: list[UsageError] = []
            if not holds_tokens(files, own):
                for _ in read_passages(files, own, "Reading", errors.append):
                    pass
            yield from errors


def locate(split: Split, indices: list[int], settings: Settings, tokenizer: Tokenizer) -> list[str]:
    """Where these training samples come from. The cache does not know, so files are read again."""

    @functools.cache
    def origins(name: str) -> dict[int, str]:
        own = settings.corpora()[name]
        passages = read_passages(find_files(own)["train"], own, "Looking into")
        return {each.identify(): each.origin for each in passages}

    found = []
    for index in indices:
        name, own_index = split.locate(index) if isinstance(split, Mixture) else ("", index)
        part = split.parts[name] if isinstance(split, Mixture) else split
        if isinstance(part, Pairs):
            found.append(origins(name)[part.corpus.records[part.records.numbers[own_index], 1]])
        else:
            start = tokenizer.decode(part[own_index][0][:40].tolist())
            found.append(f"the text that begins with {start!r}")
    return found
