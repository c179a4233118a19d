"""Stop a new run that would train on something else than its records say."""

from collections.abc import Iterator

from tasks.language_model.answers import BEYOND_THE_CONTEXT
from tasks.language_model.corpus import AnyCorpus, Corpus
from tasks.language_model.passages import MARKS, split_of
from tasks.language_model.settings import Settings
from utils.errors import UsageError, flag

FEW_LOST, MANY_DROPPED = 0.02, 0.25
MOST_LOSSES_NAMED = 5
PREFERENCES = "To learn from bad answers too, see the template's `preference` example."


def check_all_is_read(corpus: AnyCorpus, settings: Settings, is_training: bool = False) -> None:
    if isinstance(corpus, Corpus):
        finders = [_find_splits] if is_training else []
        if corpus.kind != "text":
            finders += [_find_bad_answers, _find_losses, _find_unread]
        for find in finders:
            if lines := list(find(corpus, settings)):
                raise UsageError("\n".join(lines))


def _find_splits(corpus: Corpus, settings: Settings) -> Iterator[str]:
    named, found = settings.split_field, corpus.notes.splits
    if named == "none" or settings.reading_rules < 3:
        return
    if named not in found and named != Settings.split_field:
        yield f"no record of {corpus.source} has the field {named!r} of task.split_field."
    for name, values in ({named: found[named]} if named in found else found).items():
        meanings = {split_of(name, value) for value in values}
        is_unclear = name == named and None in meanings and len(values) > 1
        if is_unclear or (name != named and len(values) > 1 and meanings & {"val", "test"}):
            yield f"in {corpus.source}, {name!r} looks like a split: {', '.join(values[:6])}."
            yield (
                "  To follow it, make each value train, val or test."
                if None in meanings
                else f"  To follow it: {flag('task.split_field', name)}"
            )
            yield "  To train on it as it is: --task.split_field none"


def _find_bad_answers(corpus: Corpus, settings: Settings) -> Iterator[str]:
    marks = corpus.notes.marks
    for name in () if settings.label_field else MARKS:
        if (bad := marks.get(f"{name} False")) and f"{name} None" not in marks:
            yield f"{bad:,} records in {corpus.source} have a false {name!r}. {PREFERENCES}"
            yield f"  If that marks a bad answer, to leave those out: --task.label_field {name}"
            yield "  To train on it as it is: --task.label_field none"


def _find_losses(corpus: Corpus, settings: Settings) -> Iterator[str]:
    notes = corpus.notes
    losses = [item for item in notes.losses.items() if item[0] != BEYOND_THE_CONTEXT]
    if settings.lossy_chats != "stop":
        return
    if losses:
        yield f"of {notes.records:,} chats, the chat template would lose:"
        for loss, (count, first) in losses[:MOST_LOSSES_NAMED]:
            yield f"  - {loss} in {count:,}, such as {first}"
        yield "Give a template that writes it in --task.chat_template."
        if max(count for _, (count, _) in losses) < notes.records:
            yield "  To leave those chats out: --task.lossy_chats drop"
        if len(corpus.records):
            yield "  To train on what it writes: --task.lossy_chats keep"
    elif settings.reading_rules < 3 and (notes.with_calls or notes.with_thoughts):
        yield f"reading rules {settings.reading_rules} may lose thoughts, and train tools' results."
        yield "  To read them rightly: --task.reading_rules 3"
        yield "  To train on it as it is: --task.lossy_chats keep"


def _find_unread(corpus: Corpus, settings: Settings) -> Iterator[str]:
    fields, notes = corpus.fields, corpus.notes
    lost = {name: n for name, n in notes.unread.items() if n > FEW_LOST * notes.records}
    if lost and "fields" not in settings.as_is:
        name, counts = "fields", ", ".join(f"{key!r} in {n:,}" for key, n in lost.items())
        yield f"of {notes.records:,} records in {corpus.source}, {counts} would be unread."
        if fields.prompt:
            first = [name for name in ("system", "history") if name in lost]
            prompt = ",".join(dict.fromkeys([*first, *fields.prompt, *lost]))
            completion = flag("task.completion_field", ",".join(fields.text))
            yield f"  To have it in the prompt: {flag('task.prompt_field', prompt)} {completion}"
    elif notes.dropped > MANY_DROPPED * notes.records and "dropped" not in settings.as_is:
        name = "dropped"
        yield (
            f"{notes.dropped:,} of {notes.records:,} chats have no turn of the assistant to train "
            f"on. The first is {notes.first_dropped}."
        )
    else:
        return
    yield f"  To train on it as it is: --task.as_is {','.join([*settings.as_is, name])}"
