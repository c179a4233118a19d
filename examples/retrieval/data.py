"""Pairs of a query and its document, as bytes."""

import hashlib
import random
import re
import string
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from utils.reading.records import read_records

Pair = tuple[str, str]
PADDING = 256


def read_pairs(path: Path) -> list[Pair]:
    records = read_records(path, query=str, document=str)
    return [(record["query"], record["document"]) for record in records]


def misspell_words() -> list[Pair]:
    """The words of Python's help texts, each with two wrong letters."""
    generator = random.Random(0)  # its own, so that the data is the same whatever --seed is
    pairs = []
    for word in sorted(set(re.findall("[a-z]{5,}", " ".join(topics.values())))):
        letters = list(word)
        for place in generator.sample(range(len(word)), 2):
            letters[place] = generator.choice(string.ascii_lowercase)
        pairs.append(("".join(letters), word))
    return pairs


def identify(document: str) -> int:
    digest = hashlib.blake2b(document.encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def to_bytes(text: str, length: int) -> Tensor:
    """Padded to one length, so that a text's row never depends on its batch."""
    numbers = list(text.encode()[:length])
    return torch.tensor(numbers + [PADDING] * (length - len(numbers)))
