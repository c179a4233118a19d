"""A table's columns, and the role of each: by a setting, by its name, or else by its values."""

import json
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tasks.classification.decoding import is_image_name
from tasks.classification.reading.listings import NoLabels
from tasks.classification.settings import PART_OF_A_PATH, Settings
from utils.errors import UsageError, unknown
from utils.reading.listing import split_in_name
from utils.reading.tables import plain_name

# The names that each column goes by, without case, spaces and marks. An earlier pattern wins.
COLUMNS = {
    "path": [
        "(image|img)?(file)?paths?|(image|img)?file(name)?s?",
        "(image|img|photo)s?(name|id)?",
        "id|name",
    ],
    "label": [
        "labels?",
        "class(name)?|category|target|species|breed|diagnosis",
        "(class|label|category)(id|index|idx)",
    ],
    "split": ["split|set|subset|dataset|partition|usage"],
    "group": ["group(id)?", "(patient|subject)(id)?"],
}
FILE_OF_SPLITS = re.compile("split|partition", re.IGNORECASE)
TRUTH = {
    **dict.fromkeys(["1", "1.0", "true", "yes"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", ""], False),
}


@dataclass
class Table:
    """All cells are text."""

    file: Path
    lines: Sequence[int]
    """Where each row stands in the file."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    has_header: bool = True
    encoding_is_a_guess: bool = False
    nested: list[str] = field(default_factory=list)
    """The columns that hold lists or objects."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """For the columns whose file states their classes."""

    def __getitem__(self, name: str) -> list[str]:
        return self.columns[name]

    def where(self, row: int) -> str:
        return f"{self.file}, line {self.lines[row]}"

    def add_column(self, name: str, values: list[Any]) -> None:
        """Of values from JSON or Parquet. Class names replace their numbers."""
        self.columns[name] = [_as_text(value, self.class_names.get(name)) for value in values]
        if any(isinstance(value, list | dict) for value in values):
            self.nested.append(name)


@dataclass
class Roles:
    table: Table
    path: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    classes: list[str] = field(default_factory=list)
    """In place of `label`, a column for each class or tag."""

    @property
    def unused(self) -> list[str]:
        taken = {"", self.path, self.label, self.split, self.group, *self.classes}
        return [name for name in self.table.columns if name not in taken]

    def __str__(self) -> str:
        said = [f"{name!r} for the {role}" for role in COLUMNS if (name := getattr(self, role))]
        if self.classes:
            said.append(f"one for each class or tag: {name_some(self.classes)}")
        elif not self.label:
            said.append("none for the label")
        return ", ".join(said) + (f"; unused: {name_some(self.unused)}" if self.unused else "")


def find_by_name(role: str, names: Collection[str], settings: Settings) -> list[str]:
    given = getattr(settings, f"{role}_column")
    for pattern in [re.escape(plain_name(given))] if given else COLUMNS[role]:
        if found := [name for name in names if name and re.fullmatch(pattern, plain_name(name))]:
            return found
    return []


def find_path_column(table: Table, settings: Settings, is_an_id: Callable[[str], bool]) -> str:
    found = find_by_name("path", table.columns, settings)
    if not found and not settings.path_column:
        for names_an_image in (is_image_name, is_an_id):
            found = found or [n for n in table.columns if _mostly(names_an_image, table[n])]
        found = found if table.has_header else found[:1]
    if not found and not table.has_header:
        raise UsageError(
            f"{table.file} is a file, but no table with a column of images and one of labels. If "
            "it is one, set --task.image_dir, --task.path_column or --task.delimiter."
        )
    return _only_one("path", found, table, settings)


def choose_roles(table: Table, settings: Settings, path: str | None, is_main: bool) -> Roles:
    """Only the main table, which is the training split's, must have all that the settings name."""
    roles = Roles(table, path)
    found = find_by_name("label", roles.unused, settings)
    if found and not settings.label_columns:
        roles.label = _only_one("label", found, table, settings)
    for role in ("split", "group"):
        found = find_by_name(role, roles.unused, settings)
        if found or (is_main and f"{role}_column" in settings.named_columns):
            setattr(roles, role, _only_one(role, found, table, settings))
    if FILE_OF_SPLITS.search(table.file.name) and not is_main and not roles.split:
        is_mapped = (n for n in roles.unused if set(table[n]) <= settings.split_map.keys())
        roles.split = next(is_mapped, None)

    if PART_OF_A_PATH.fullmatch(settings.label_column or ""):
        return roles
    if not is_main and not roles.label and not roles.unused:  # it picks from the main one
        return roles
    if settings.label_columns:
        roles.classes = _find_tag_columns(table, roles.unused, settings.label_columns)
    elif not roles.label:
        _find_label_by_values(roles, settings)
    return roles


def is_binary(cells: Collection[str]) -> bool:
    return all(cell.lower() in TRUTH for cell in set(cells))


def name_some(names: list[str], most: int = 12) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def _find_label_by_values(roles: Roles, settings: Settings) -> None:
    table, others = roles.table, roles.unused
    if settings.label_column:
        _only_one("label", [], table, settings)
    if not table.has_header:  # a running number before the path is an id
        others = [n for n in others if n != "1" or len(set(table[n])) < len(table.lines)]
    if roles.path and not others and (not table.has_header or list(table.columns) == [roles.path]):
        return  # a list of paths, in class folders
    with_names = [name for name in others if name in table.class_names]
    binary = [name for name in others if is_binary(table[name]) and not split_in_name(name)]
    # A column whose values recur may be the label, and the marks only some trait.
    recurring = [name for name in others if 1 < len(set(table[name])) <= len(table.lines) / 2]
    rivals = [name for name in recurring if not is_binary(table[name])]
    if len(others) == 1 or len(with_names) == 1:
        roles.label = (with_names or others)[0]
    elif len(binary) > 1 and not rivals and (one_hot := _find_one_hot(table, binary)):
        roles.classes = one_hot
    elif len(binary) > 1 and (table.has_header or binary == others):
        which = "all" if binary == others else "with their names"
        raise NoLabels(
            f"{table.file}: no column is the label, but {name_some(binary)} hold 0 and 1. For "
            f"multi-label data, add --task.label_columns {which}. Or set --task.label_column."
        )
    elif others and not table.has_header:
        roles.label = others[0]
    else:
        _only_one("label", [], table, settings)


def _find_one_hot(table: Table, binary: list[str]) -> list[str]:
    """The columns of which each row has exactly one set. One more may stand beside them."""
    marks = {name: np.array([TRUTH[cell.lower()] for cell in table[name]]) for name in binary}
    total = np.sum(list(marks.values()), axis=0)
    if (total == 1).all():
        return binary
    beside = [name for name in binary if (total - marks[name] == 1).all()]
    rest = [name for name in binary if name not in beside]
    return rest if len(beside) == 1 and len(rest) > 1 else []


def _find_tag_columns(table: Table, free: list[str], given: list[str]) -> list[str]:
    if given == ["all"] and free:
        return free
    by_plain_name = {plain_name(name): name for name in free}
    for name in given:
        if plain_name(name) not in by_plain_name:
            error = unknown(f"column of {table.file} in task.label_columns:", name, free)
            raise NoLabels(str(error))
    return [name if name in free else by_plain_name[plain_name(name)] for name in given]


def _only_one(role: str, found: list[str], table: Table, settings: Settings) -> str:
    if len(found) == 1:
        return found[0]
    given = getattr(settings, f"{role}_column")
    error = NoLabels if role == "label" and not found else UsageError
    problem = "several columns could be" if found else "no column is"
    other_way = ", or for multi-label data --task.label_columns" if error is NoLabels else ""
    raise error(
        f"{table.file}: {problem} the {given or role}, among {found or list(table.columns)}. "
        f"Name one in --task.{role}_column{other_way}."
    )


def _mostly(is_true: Callable[[str], bool], cells: list[str]) -> bool:
    """Of a few cells, which must differ: the labels 0 and 1 are no ids, even beside a 0.jpg."""
    few = cells[:: max(1, len(cells) // 20)]
    return sum(map(is_true, set(few))) > len(few) / 2


def _as_text(value: Any, class_names: list[str] | None) -> str:
    if isinstance(value, list):
        return json.dumps([_as_text(item, class_names) for item in value], ensure_ascii=False)
    if value is None or value != value:  # pandas writes NaN for nothing
        return ""
    if class_names and isinstance(value, int):
        return class_names[value] if value >= 0 else ""  # the hub's unlabelled rows have -1
    return sys.intern(str(value).strip())
