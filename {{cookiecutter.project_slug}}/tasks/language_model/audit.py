"""For `train.py --check`: read every line."""

from collections.abc import Iterator

from tasks.language_model.corpus import holds_tokens
from tasks.language_model.passages import read_passages
from tasks.language_model.settings import Settings
from tasks.language_model.sources import find_files
from utils.errors import UsageError


def audit_texts(settings: Settings) -> Iterator[Exception | str]:
    for files in find_files(settings).values():
        errors: list[UsageError] = []
        if not holds_tokens(files, settings):
            for _ in read_passages(files, settings, "Reading", errors.append):
                pass
        yield from errors
