"""Text to token ids and back: bytes, characters, or a Hugging Face tokenizer."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tasks.language_model.huggingface import load_tokenizer
from utils.caching import short_hash
from utils.errors import UsageError


class Tokenizer(ABC):
    size: int
    """One more than the highest id."""
    end: int
    """The id between documents, and after a completion."""
    start: tuple[int, ...] = ()
    """What a document or a prompt begins with."""
    identity: str
    """Differs when the ids would."""

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's ids, with no special ones added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...


class Bytes(Tokenizer):
    size, identity = 256, "bytes"
    end = 255  # UTF-8 never uses it

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Characters(Tokenizer):
    def __init__(self, alphabet: str) -> None:
        self.alphabet, self.identity = alphabet, f"characters {alphabet}"
        self.end, self.size = len(alphabet), len(alphabet) + 1
        self.ids = np.full(sys.maxunicode + 1, -1, np.int32)
        self.ids[_code_points(alphabet)] = np.arange(len(alphabet))

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = [self.ids[_code_points(text)] for text in texts]
        for text, ids in zip(texts, encoded, strict=True):
            if (ids < 0).any():
                raise UsageError(
                    f"the text has {text[ids.argmin()]!r}, which is not in task.alphabet. A new "
                    "run with --task.alphabet null takes the data's; bytes can spell anything."
                )
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.alphabet[index : index + 1] for index in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class HuggingFace(Tokenizer):
    def __init__(self, name: str, data_dir: str | None = None) -> None:
        self.inner = inner = load_tokenizer(name, data_dir)
        self.end = inner.sep_token_id if inner.eos_token_id is None else inner.eos_token_id
        if self.end is None:
            raise UsageError(f"the tokenizer {name} has no token for the end of a text.")
        if inner("a")["input_ids"][:1] == [inner.bos_token_id]:
            self.start = (inner.bos_token_id,)
        vocabulary = inner.get_vocab()
        self.size = max(vocabulary.values()) + 1
        backend = getattr(inner, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(vocabulary.items())
        self.identity = short_hash([rules, self.start, self.end])

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        output = self.inner(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return [np.array(ids, np.int32) for ids in output["input_ids"]]

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, skip_special_tokens=True)
