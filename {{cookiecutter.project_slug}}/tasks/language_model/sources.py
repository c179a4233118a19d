"""Find the files of each split, and read them as a stream of passages."""

import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from tasks.language_model.settings import Settings
from utils.errors import UsageError
from utils.listing import SPLIT_NAMES, walk_files
from utils.textfiles import BLOCK_BYTES, COMPRESSED, parse_json_lines, read_blocks, stop

log = logging.getLogger(__name__)

JSON_LINES = re.compile(rf"\.(jsonl|ndjson|json){COMPRESSED}$", re.IGNORECASE)
# train/a.txt, train.txt, wiki.train.raw or train-00001-of-00004.jsonl, but not train-robbery.txt
SPLIT_IN_NAME = re.compile(
    rf"(?:[^/]*[._-])??({'|'.join(SPLIT_NAMES)})(?:[./]|$|[_-]?\d)", re.IGNORECASE
)
# No usual tokenizer joins anything across the start of a space between two words.
LAST_SAFE_CUT = re.compile(r".*\S(?= \S)", re.DOTALL)


class Passage(NamedTuple):
    """A document, a part of a long one, or a completion with its prompt."""

    text: str
    prompt: str | None = None
    continues: bool = False
    origin: tuple[Path, int] | None = None
    """A pair's file and line."""


def find_files(settings: Settings) -> dict[str, list[Path]]:
    """The files of `train`, and of `val` and `test` if there are any."""
    data = Path(settings.data or _write_sample(Path(settings.data_dir).expanduser()))
    splits = {"train": _files_in(data)}
    if data.is_dir():
        named: dict[str | None, list[Path]] = {}
        for file in splits["train"]:
            match = SPLIT_IN_NAME.match(file.relative_to(data).as_posix())
            named.setdefault(match and SPLIT_NAMES[match[1].lower()], []).append(file)
        if "train" in named and named.keys() & {"val", "test"}:
            _report_ignored(named.get(None, []), "in no split")
            splits = {split: files for split, files in named.items() if split}
    if settings.val_data:
        splits["val"] = _files_in(Path(settings.val_data))
        held = {file.resolve() for file in splits["val"]}
        splits["train"] = [file for file in splits["train"] if file.resolve() not in held]
        if not splits["train"]:
            raise UsageError(
                "task.val_data holds all of task.data. Leave it out to split the data."
            )
    return splits


def _files_in(path: Path) -> list[Path]:
    files = [path / name for name in walk_files(path)] if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path} holds no files.")
    # A plain .json is JSON Lines by custom if it is compressed, or has nothing but its like around.
    records = [file for file in files if JSON_LINES.search(file.name)]
    certain = [file for file in records if file.suffix.lower() != ".json"]
    chosen = certain or [file for file in files if not JSON_LINES.search(file.name)] or records
    if records and all(file.stem.lower() in ("readme", "license") for file in chosen):
        chosen = records
    reason = (
        "not JSON Lines, as the rest is" if chosen[0] in records else "not text, as the rest is"
    )
    _report_ignored(sorted(set(files) - set(chosen)), reason)
    return chosen


def _report_ignored(files: list[Path], reason: str) -> None:
    if files:
        log.warning("Ignoring %d file(s) %s, such as %s", len(files), reason, files[0])


def _write_sample(folder: Path) -> Path:
    """As a file, so that a run can go on under another version of Python."""
    path = folder.absolute() / "python_help.txt"
    if not path.exists():
        from pydoc_data.topics import topics

        log.info("No --task.data, so writing Python's help texts to %s", path)
        temporary = folder / f".{uuid.uuid4().hex}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Some topics repeat others, which would put validation text into training.
            paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
            temporary.write_text("\n\n".join(paragraphs), encoding="utf-8")
            if not path.exists():
                temporary.rename(path)
            temporary.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot write {path}: {error.strerror}. Set --task.data_dir."
            ) from error
    return path


def read_passages(
    files: list[Path],
    settings: Settings,
    purpose: str,
    on_error: Callable[[UsageError], None] = stop,
) -> Iterator[Passage]:
    """Either all have a prompt, or none. If `on_error` returns, the reading goes on."""
    size = sum(file.stat().st_size for file in files if file.exists())
    more = f" and {len(files) - 1:,} more" if files[1:] else ""
    log.info("%s %s%s (%s)", purpose, files[0], more, tqdm.format_sizeof(size, "B"))
    fields: list[str] = []
    with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for file in files:
            blocks = read_blocks(file, settings.encoding, bar.update)
            try:
                if JSON_LINES.search(file.name):
                    yield from _read_records(file, blocks, settings, fields, on_error)
                else:
                    yield from _cut_between_words(blocks)
            except UsageError as error:
                on_error(error)


def _cut_between_words(blocks: Iterable[str]) -> Iterator[Passage]:
    rest, continues = "", False
    for block in blocks:
        text = rest + block
        safe = LAST_SAFE_CUT.match(text, max(0, len(text) - 4096))
        cut = safe.end() if safe else max(0, len(text) - 4096)
        if cut:
            yield Passage(text[:cut], continues=continues)
        rest, continues = text[cut:], continues or cut > 0
    if rest:
        yield Passage(rest, continues=continues)


def _read_records(
    file: Path,
    blocks: Iterable[str],
    settings: Settings,
    fields: list[str],
    on_error: Callable[[UsageError], None],
) -> Iterator[Passage]:
    """The first record of all files fills in `fields`, and so decides between pairs and texts."""
    for line, record in parse_json_lines(file, blocks, on_error):
        if not fields:
            pair = [settings.completion_field, settings.prompt_field]
            fields += pair if all(name in record for name in pair) else [settings.text_field]
        try:
            text, *prompt = (_text_of(record, name, file, line) for name in fields)
        except UsageError as error:
            on_error(error)
            continue
        if prompt:
            yield Passage(text, prompt[0], origin=(file, line))
        elif len(text) > BLOCK_BYTES:  # a tokenizer needs a hundred times a text's memory
            starts = range(0, len(text), BLOCK_BYTES)
            yield from _cut_between_words(text[start : start + BLOCK_BYTES] for start in starts)
        elif text:
            yield Passage(text)


def _text_of(record: dict[str, Any], name: str, file: Path, line: int) -> str:
    if name not in record:
        raise UsageError(
            f"{file}, line {line}: no field {name!r} among {list(record)}. Name yours in "
            "--task.text_field, or in --task.prompt_field and --task.completion_field."
        )
    if not isinstance(text := record[name], str):
        raise UsageError(f"{file}, line {line}: {name!r} must be text, not {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UsageError(f"{file}, line {line}: {half} is only half of a character.") from error
    return text
