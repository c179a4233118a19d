"""Tokenise files once, in a stream, into a cache that is then mapped into memory."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from tasks.language_model.answers import characters_kept
from tasks.language_model.encoding import Encoder, Piece
from tasks.language_model.fields import choose_fields
from tasks.language_model.passages import Notes, Reader, read_passages
from tasks.language_model.pieces import Pieces
from tasks.language_model.settings import Settings
from tasks.language_model.token_files import TOKEN_FILE, TokenFiles
from tasks.language_model.tokenizer import Tokenizer
from utils.errors import UsageError
from utils.files import short_hash, synced_file, write_atomically
from utils.reading.caching import MappedArray, build_once, stamp_files

CACHE_VERSION = 4  # raise it when you change how text becomes tokens


class Corpus:
    """All tokens end to end; and for pairs and chats, where each lies and what of it is trained."""

    def __init__(self, files: list[Path], settings: Settings, tokenizer: Tokenizer) -> None:
        self.source, self.files = files[0], files
        self.fields = choose_fields(files, settings)
        self.kind = self.fields.kind
        if settings.pairs_as_chats and self.kind == "pairs":
            self.kind = "chats"
        identity: list[object] = [tokenizer.identity]
        if self.kind == "chats":  # a template that cannot serve is refused here, before any work
            identity += [tokenizer.chat.identity, tokenizer.chat.end_of_turn]
            identity += [settings.context_length, settings.lossy_chats == "drop"]
        elif self.kind == "pairs":
            identity.append(characters_kept(settings.context_length))
        rules = _rules(settings, self.fields, identity)
        encoder = Encoder(tokenizer, settings)

        def build(folder: Path) -> str:
            reader = Reader(settings, self.fields)
            may_grow = len(files) > 1 or os.path.isdir(settings.data or "")
            home = settings.cache_folder / "pieces" / rules
            pieces = Pieces(files, reader, encoder, home, may_grow)
            digest = _join(pieces, encoder, folder, reader.notes)
            write_atomically(folder / "notes.json", json.dumps(asdict(reader.notes)))
            with (folder / "records").open("rb") as records:
                rest = [asdict(reader.notes), hashlib.file_digest(records, "sha256").hexdigest()]
            return f"{digest}-{short_hash(rest)[:6]}"

        folder = build_once(_home(files, settings, rules), stamp_files(files), build)
        self.digest = folder.name.partition("-")[0]
        self.notes = Notes(**json.loads((folder / "notes.json").read_text()))
        self._tokens = MappedArray(folder / "tokens", encoder.dtype)
        self._pairs = MappedArray(folder / "pairs", np.int64)
        self._trained = MappedArray(folder / "trained", bool)
        self._records = MappedArray(folder / "records", np.int64)

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens.values

    @property
    def pairs(self) -> np.ndarray:
        """A row for each pair or chat: its start, its first trained token, and its end."""
        return self._pairs.values.reshape(-1, 3)

    @property
    def trained(self) -> np.ndarray:
        """For chats: whether each token counts toward the loss."""
        return self._trained.values

    @property
    def records(self) -> np.ndarray:
        """A row for each document, pair or chat: its start, its id, and its split's number."""
        return self._records.values.reshape(-1, 3)


AnyCorpus = Corpus | TokenFiles


def open_corpus(files: list[Path], settings: Settings, tokenizer: Tokenizer) -> AnyCorpus:
    if holds_tokens(files, settings):
        return TokenFiles(files, settings, tokenizer.size)
    return Corpus(files, settings, tokenizer)


def holds_tokens(files: list[Path], settings: Settings) -> bool:
    return settings.reading_rules > 1 and bool(TOKEN_FILE.search(files[0].name))


def find_alphabet(files: list[Path], settings: Settings) -> str:
    if holds_tokens(files, settings):
        raise UsageError(f"{files[0]} holds ids. Give the characters for them in --task.alphabet.")

    def build(folder: Path) -> str:
        seen: set[str] = set()
        for passage in read_passages(files, settings, "Collecting the characters of"):
            seen.update(passage.text, passage.prompt or "")
        write_atomically(folder / "alphabet", "".join(sorted(seen)))
        return short_hash(sorted(seen))

    rules = _rules(settings, choose_fields(files, settings), "alphabet")
    folder = build_once(_home(files, settings, rules), stamp_files(files), build)
    return (folder / "alphabet").read_bytes().decode()


def _rules(settings: Settings, fields: object, identity: object) -> str:
    """A hash of all that the tokens depend on, beside the files."""
    of_the_files = [settings.reading_rules, settings.encoding]
    of_the_files += [settings.split_field, settings.label_field]
    return short_hash([CACHE_VERSION, *of_the_files, fields, identity])


def _home(files: list[Path], settings: Settings, rules: str) -> Path:
    return settings.cache_folder / "tokens" / f"{files[0].name[:40]}-{short_hash([files, rules])}"


def _join(pieces: Iterable[Piece], encoder: Encoder, folder: Path, notes: Notes) -> str:
    """Write them end to end, and return their digest, which a resume compares."""
    digest, written = hashlib.sha256(), 0
    last = np.empty(0, encoder.dtype)
    with (
        synced_file(folder / "tokens") as token_file,
        synced_file(folder / "pairs") as pair_file,
        synced_file(folder / "trained") as trained_file,
        synced_file(folder / "records") as record_file,
    ):
        for piece in pieces:
            for loss, origin in piece.losses.tolist():
                count, first = notes.losses.get(loss, (0, origin))
                notes.losses[loss] = (count + 1, first)
            tokens, documents = _with_separators(piece, last, encoder)
            pairs = piece.pairs + written
            starts = pairs[:, 0] if len(pairs) else documents + written
            record_file.write(np.column_stack([starts, piece.records]).tobytes())
            token_file.write(tokens.data)
            pair_file.write(pairs.tobytes())
            trained_file.write(piece.trained.data)
            # Record by record, so that the digest does not depend on where the pieces were cut.
            for (start, _, end), row in zip(piece.pairs.tolist(), pairs, strict=True):
                digest.update(tokens[start:end].data)
                digest.update(row.data)
                digest.update(piece.trained[start:end].data)
            if not len(pairs):
                digest.update(tokens.data)
            written += len(tokens)
            last = tokens[-2:] if len(tokens) else last
    return digest.hexdigest()[:12]


def _with_separators(
    piece: Piece, last: np.ndarray, encoder: Encoder
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens with the end token between documents, and where those then start.

    `last` are the tokens just before the piece.
    """
    end, tokens = encoder.tokenizer.end, np.concatenate([last, piece.tokens])
    starts = piece.documents + len(last)
    starts = starts[starts > 0]
    if encoder.reading_rules > 1:  # a document may bring its own, also with a line break after it
        is_end = np.append(tokens == end, False)
        is_blank = np.isin(tokens[starts - 1], encoder.tokenizer.line_break)
        starts = starts[~(is_end[starts] | is_end[starts - 1] | is_end[starts - 2] & is_blank)]
    documents = piece.documents + starts.searchsorted(piece.documents + len(last), "right")
    return np.insert(tokens, starts, end)[len(last) :], documents
