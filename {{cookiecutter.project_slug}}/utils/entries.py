"""Split flags and YAML files into entries. Values stay text: only a type says what `2024` is."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from utils.errors import UsageError, missing_path


class Entry(NamedTuple):
    """One setting as the user wrote it."""

    key: str
    words: list[str]
    where: str
    """The file and line, to start a message with; empty for a flag."""


def split_flags(arguments: Sequence[str]) -> list[Entry]:
    """`--key value`, `--key=value`, `--key one two`, or `--key` alone."""
    entries: list[Entry] = []
    for word in arguments:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            entries.append(Entry(key.replace("-", "_"), [value] if equals else [], ""))
        elif entries:
            entries[-1].words.append(word)
        else:
            raise UsageError(f"{word!r} is not a flag. Write --name value, or see --help.")
    return entries


def split_file(path: Path, groups: Collection[str]) -> list[Entry]:
    """The entries of a YAML file. Those nested under one of the `groups` get dotted keys."""
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except FileNotFoundError:
        raise missing_path("the settings file", path) from None
    except OSError as error:
        raise UsageError(f"cannot read the settings file {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error

    entries: dict[str, Entry] = {}

    def visit(mapping: yaml.Node | None, prefix: str) -> None:
        if mapping is None or mapping.tag.endswith(":null"):
            return
        if not isinstance(mapping, yaml.MappingNode):
            line = mapping.start_mark.line + 1
            raise UsageError(f"{path}, line {line}: expected `name: value` pairs.")
        for name, node in mapping.value:
            key, where = f"{prefix}{name.value}", f"{path}, line {name.start_mark.line + 1}: "
            if key in entries:
                raise UsageError(f"{where}{key} is set twice.")
            if key in groups:
                visit(node, f"{key}.")
            else:
                entries[key] = Entry(key, [_text(node)], where)

    visit(root, "")
    return list(entries.values())


def _text(node: yaml.Node) -> str:
    if node.tag.endswith(":null"):
        return "null"
    return node.value if isinstance(node, yaml.ScalarNode) else yaml.serialize(node).strip()
