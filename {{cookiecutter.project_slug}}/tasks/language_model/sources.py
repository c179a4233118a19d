"""Find the files of each split."""

import logging
import re
import shlex
from pathlib import Path

from tasks.language_model.settings import Settings
from tasks.language_model.token_files import TOKEN_FILE
from utils.errors import UsageError
from utils.reading.caching import publish
from utils.reading.listing import SPLIT_NAMES, split_in_any_name, split_in_name, walk_files
from utils.reading.records import CSV, JSON_LINES, PARQUET
from utils.storage.shared_disks import private_folder

log = logging.getLogger(__name__)

# train/a.txt, train.txt, wiki.train.raw or train-00001-of-00004.jsonl, but not train-robbery.txt
SPLIT_IN_NAME = re.compile(
    rf"(?:[^/]*[._-])??({'|'.join(SPLIT_NAMES)})(?:[./]|$|[_-]?\d)", re.IGNORECASE
)
NOTES = re.compile(
    r"^(readme|licen[cs]e|copying|change|citation|meta|index|manifest|dataset_|stat)"
    r"|\.(py|sh|ipynb|ya?ml|pkl|png|jpe?g|pdf|zip|tar|tgz|arrow)\b",
    re.IGNORECASE,
)


def find_files(settings: Settings) -> dict[str, list[Path]]:
    """The files of `train`, and of `val` and `test` if there are any."""
    if settings.mixture:
        raise UsageError("this task's code reads one corpus, and does not carry out task.mixture.")
    data = Path(settings.data or _write_sample(settings.cache_folder))
    files = _files_in(data, settings)
    splits = _split_by_names(files, data, settings) if data.is_dir() else {"train": files}
    if data.is_file() and settings.reading_rules > 2 and "file_names" not in settings.as_is:
        splits |= _splits_beside(data)
    if settings.val_data:
        val_files = _files_in(Path(settings.val_data), settings)
        held = {file.resolve() for file in val_files}
        replaced = [file for file in splits.get("val", []) if file.resolve() not in held]
        _report_ignored(replaced, "that task.val_data replaces")
        splits["val"] = val_files
        splits["train"] = [file for file in splits["train"] if file.resolve() not in held]
        if not splits["train"]:
            raise UsageError("task.val_data holds all of task.data. Leave it out to split that.")
    named = _held_out_by_name(splits["train"], data)
    if named and settings.is_new_run and "file_names" not in settings.as_is:
        raise UsageError(
            f"training would read {named[0]}, which by its name is to be held out. Give the "
            "training files as --task.data, and the others as --task.val_data.\n"
            f"  To train on it as it is: --task.as_is {','.join([*settings.as_is, 'file_names'])}"
        )
    return splits


def _splits_beside(file: Path) -> dict[str, list[Path]]:
    """As wiki.valid.txt lies beside wiki.train.txt."""
    if split_in_any_name(file.name) != "train":
        return {}
    twins = {
        file.with_name(re.sub("train(ing)?", word, file.name, flags=re.IGNORECASE)): split
        for word, split in {"eval": "val", **SPLIT_NAMES}.items()
    }
    return {split: [twin] for twin, split in twins.items() if split != "train" and twin.is_file()}


def _held_out_by_name(files: list[Path], folder: Path) -> list[Path]:
    """Among many texts, a `Turing_test.txt` is chance."""
    named = [f for f in files if folder.is_dir() and split_in_path(f, folder) in ("val", "test")]
    are_texts = all(file.suffix in (".txt", ".md", "") for file in named)
    parts = {part for file in named for part in file.relative_to(folder).with_suffix("").parts}
    is_exact = bool(parts & {"eval", *SPLIT_NAMES})
    return [] if are_texts and not is_exact and len(named) < len(files) / 20 else named


def _split_by_names(files: list[Path], folder: Path, settings: Settings) -> dict[str, list[Path]]:
    """All are for training, unless their names set some apart both for that and to be held out."""
    split_of = {}
    for file in files:
        match = SPLIT_IN_NAME.match(file.relative_to(folder).as_posix())
        split_of[file] = SPLIT_NAMES[match[1].lower()] if match else None
    if settings.reading_rules > 1:
        # A word anywhere in a name may be chance, unless the other files are named by split too.
        loosely = {
            file: split_of[file] or split_in_path(file, folder, settings.reading_rules)
            for file in files
        }
        if _has_train_and_more(split_of) or all(loosely.values()):
            split_of = loosely
    if settings.reading_rules > 2:
        named = set() if "file_names" in settings.as_is else set(_held_out_by_name(files, folder))
        unnamed = [file for file in files if not split_of[file]]
        # A few files of no split are notes, but most are the training data.
        if not _has_train_and_more(split_of) or _size(unnamed) > _size(files) / 2:
            split_of = {f: split_in_path(f, folder) if f in named else "train" for f in files}
    if not _has_train_and_more(split_of):
        return {"train": files}
    _report_ignored([file for file in files if not split_of[file]], "in no split")
    splits: dict[str, list[Path]] = {}
    for file, split in split_of.items():
        if split:
            splits.setdefault(split, []).append(file)
    return splits


def split_in_path(file: Path, data: Path, rules: int = 3) -> str | None:
    """The split that any word of its path speaks of, as in `wiki_validation_set.jsonl`."""
    parts = file.relative_to(data).parts if data in file.parents else [file.name]
    return next(filter(None, map(split_in_any_name if rules > 2 else split_in_name, parts)), None)


def _has_train_and_more(split_of: dict[Path, str | None]) -> bool:
    splits = set(split_of.values())
    return "train" in splits and bool(splits & {"val", "test"})


def _files_in(path: Path, settings: Settings) -> list[Path]:
    """Those of one kind. A published corpus comes with notes, scripts and statistics."""
    files = [path / name for name in walk_files(path)] if path.is_dir() else [path]
    if path.is_dir() and settings.files:
        files = [file for file in files if file.match(settings.files)]
    if not files:
        raise UsageError(f"{path} holds no files{' that match task.files' * bool(settings.files)}.")
    kinds: dict[str, list[Path]] = {}
    for file in files:
        kinds.setdefault(_kind_of(file, settings), []).append(file)
    kind = _choose_kind(kinds)
    if settings.is_new_run and not settings.files:
        _check_kind_is_clear(kinds[kind], [kinds[each] for each in kinds if each != kind], path)
    _report_ignored(sorted(set(files) - set(kinds[kind])), f"not {kind}, as the rest is")
    return kinds[kind]


def _check_kind_is_clear(chosen: list[Path], other_kinds: list[list[Path]], folder: Path) -> None:
    """Stop if what would be read may only describe the files that would be passed over."""
    are_notes = all(NOTES.search(file.name) for file in chosen)
    if all(split_in_path(file, folder) for file in chosen) and not are_notes:
        return
    for others in other_kinds:
        others = [file for file in others if not NOTES.search(file.name)]
        are_more = len(others) > len(chosen) and _size(others) > _size(chosen) / 10
        if others and (are_notes or are_more or _size(others) > _size(chosen)):
            lines = [
                f"  For the {len(files):,} like {files[0].name}: --task.files "
                + shlex.quote(f"*{files[0].suffix}")
                for files in (others, chosen)
            ]
            raise UsageError("\n".join([f"{folder} holds two kinds of files.", *lines]))


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _kind_of(file: Path, settings: Settings) -> str:
    if file.suffix.lower() == ".json":
        return "JSON"
    if JSON_LINES.search(file.name) or (PARQUET.search(file.name) and settings.reading_rules > 1):
        return "JSON Lines or Parquet"
    if settings.reading_rules == 1:
        return "text"
    if TOKEN_FILE.search(file.name):
        return "tokens"
    return "CSV" if CSV.search(file.name) else "text"


def _choose_kind(kinds: dict[str, list[Path]]) -> str:
    """CSV and JSON come last, because they often only describe the texts beside them."""
    has_text = any(file.stem.lower() not in ("readme", "license") for file in kinds.get("text", []))
    tables = ["CSV", "JSON"]
    rest = ["text", *tables] if has_text else [*tables, "text"]
    return next(kind for kind in ["JSON Lines or Parquet", "tokens", *rest] if kind in kinds)


def _report_ignored(files: list[Path], reason: str) -> None:
    if files:
        log.info("Ignoring %d file(s) %s, such as %s", len(files), reason, files[0])


def _write_sample(folder: Path) -> Path:
    """As a file, so that a run can go on under another version of Python."""
    path = folder / "python_help.txt"
    if path.exists():
        return path
    from pydoc_data.topics import topics

    log.info("No --task.data, so writing Python's help texts to %s", path)
    # Some topics repeat others, which would put validation text into training.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    try:
        with private_folder(folder) as private:
            (private / path.name).write_text("\n\n".join(paragraphs), encoding="utf-8")
            publish(private, folder)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Set --task.data_dir.") from error
    return path
