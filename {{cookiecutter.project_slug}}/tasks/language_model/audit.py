"""For `train.py --check`: read every line, and look for texts that are in two splits."""

from collections.abc import Iterator

from tasks.language_model.corpus import holds_tokens
from tasks.language_model.passages import read_passages
from tasks.language_model.settings import Settings
from tasks.language_model.sources import find_files
from utils.errors import UsageError

SHORTEST_LEAK = 20  # characters; "Yes." may well be in both


def audit_texts(settings: Settings) -> Iterator[Exception | str]:
    files = find_files(settings)
    held_out: dict[int, str] = {}
    held_out_first = sorted(files, key=lambda split: split == "train")  # which is too large to keep
    for split in held_out_first:
        if holds_tokens(files[split], settings):
            continue
        errors: list[UsageError] = []
        leaks = []
        for passage in read_passages(files[split], settings, "Reading", errors.append):
            text = (passage.prompt or "") + passage.text
            if len(text) < SHORTEST_LEAK or passage.continues:
                continue
            if split != "train":
                held_out[hash(text)] = split
            elif hash(text) in held_out:
                leaks.append((held_out[hash(text)], text[:60]))
        yield from errors
        if leaks:
            other, text = leaks[0]
            yield f"{len(leaks)} text(s) are in both train and {other}, such as {text!r}"
