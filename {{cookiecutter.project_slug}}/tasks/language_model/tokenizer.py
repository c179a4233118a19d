"""Text to token ids and back: bytes, characters, or a Hugging Face tokenizer."""

import contextlib
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tasks.language_model.chats import ChatTemplate
from tasks.language_model.huggingface import load_tokenizer
from utils.errors import UsageError
from utils.files import short_hash


class Tokenizer(ABC):
    size: int
    """One more than the highest id."""
    end: int
    """The id between documents, and after a completion."""
    start: tuple[int, ...] = ()
    """What a document or a prompt begins with."""
    identity: str
    """Differs when the ids would."""
    line_break: tuple[int, ...] = ()
    """Its id, where it may follow an end token that a text brings along."""
    added: Sequence[int] = ()
    """The ids of its special and added tokens."""
    has_chat_template = False

    @abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """With no special tokens added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode_pair(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
        """The prompt's ids, and those that continue it with the completion."""
        return self.encode(prompt), self.encode(completion)

    def show(self, ids: Sequence[int]) -> str:
        """Like `decode`, but with the special tokens."""
        ends = [place for place, token in enumerate(ids) if token == self.end]
        stretches = itertools.pairwise([-1, *ends, len(ids)])
        return "<end>".join(self.decode(ids[before + 1 : after]) for before, after in stretches)

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.size - 1)

    @property
    def chat(self) -> ChatTemplate:
        raise UsageError(
            "chats need a chat template, and the tokenizers bytes and characters have none. Name a "
            "chat model in --task.model, such as HuggingFaceTB/SmolLM2-135M-Instruct; or, to "
            "train from scratch, name it in --task.tokenizer."
        )

    @property
    def ends(self) -> list[int]:
        """The ids at which the model stops writing."""
        with contextlib.suppress(UsageError):  # only chats need a template that works
            return list(dict.fromkeys([self.end, *self.chat.ends]))
        return [self.end]


class Bytes(Tokenizer):
    size, identity = 256, "bytes"
    end = 255  # UTF-8 never uses it

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Characters(Tokenizer):
    def __init__(self, alphabet: str) -> None:
        self.alphabet, self.identity = alphabet, f"characters {alphabet}"
        self.end, self.size = len(alphabet), len(alphabet) + 1
        self.ids = np.full(sys.maxunicode + 1, -1, np.int32)
        self.ids[_code_points(alphabet)] = np.arange(len(alphabet))

    def encode(self, text: str) -> np.ndarray:
        ids = self.ids[_code_points(text)]
        if (ids < 0).any():
            raise UsageError(
                f"the text has {text[ids.argmin()]!r}, which is not in task.alphabet. A new run "
                "with --task.alphabet null takes the data's; bytes can spell anything."
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.alphabet[index : index + 1] for index in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class HuggingFace(Tokenizer):
    def __init__(self, name: str, data_dir: str, chat_template: str | None) -> None:
        self.inner = inner = load_tokenizer(name, data_dir)
        self.owner_of_template = "task.chat_template" if chat_template else name
        inner.chat_template = chat_template or inner.chat_template
        self.has_chat_template = bool(inner.chat_template)
        self.end = inner.sep_token_id if inner.eos_token_id is None else inner.eos_token_id
        if self.end is None:
            raise UsageError(f"the tokenizer {name} has no token for the end of a text.")
        if inner("a")["input_ids"][:1] == [inner.bos_token_id]:
            self.start = (inner.bos_token_id,)
        self.line_break = tuple(self.encode("\n")[-1:].tolist())
        vocabulary = inner.get_vocab()
        self.size, self.added = max(vocabulary.values()) + 1, [*inner.get_added_vocab().values()]
        backend = getattr(inner, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(vocabulary.items())
        self.identity = short_hash([rules, self.start, self.end])

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.inner.encode(text, add_special_tokens=False, verbose=False), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, skip_special_tokens=True)

    def show(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, clean_up_tokenization_spaces=False)

    def encode_pair(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
        """A prompt has the ids that it has alone, as that is how the model will be given it.

        A completion alone would get a space before it from SentencePiece, so it is cut from both.
        """
        asked, whole = self.encode(prompt), self.encode(prompt + completion)
        length = min(len(asked), len(whole))
        shared = int(np.cumprod(asked[:length] == whole[:length]).sum())
        if shared < len(asked):  # a token spans the join, so the completion needs other ids
            for lead in ("", "\n"):
                ids = self.encode(lead + completion)[len(self.encode(lead)) :]
                if self.show([*asked.tolist(), *ids.tolist()]) == self.show(whole.tolist()):
                    return asked, ids
        return whole[:shared], whole[shared:]

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.inner, self.owner_of_template)
