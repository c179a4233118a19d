"""Settings as flags and YAML, and back. Values stay text: only a type says what `2024` is."""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from utils.errors import UsageError
from utils.reading.missing import missing_path
from utils.textfiles import decode, open_bytes

MOST_BYTES = 500_000
MOST_NESTING = 20
MOST_VALUES = 20_000
"""With each alias counted as all that it stands for."""
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
"""As people write them. YAML itself takes 1e-3 for text."""


class _Dumper(yaml.SafeDumper):
    """It quotes all text that would come back as something else."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        is_plain = text.isprintable() and not NUMBER.fullmatch(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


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
    entries: dict[str, Entry] = {}

    def visit(mapping: yaml.Node | None, prefix: str) -> None:
        if mapping is None or mapping.tag.endswith(":null"):
            return
        if not isinstance(mapping, yaml.MappingNode):
            line = mapping.start_mark.line + 1
            raise UsageError(f"{path}, line {line}: expected `name: value` pairs.")
        for name, node in mapping.value:
            key = f"{prefix}{_text(name)}".replace("-", "_")
            where = f"{path}, line {name.start_mark.line + 1}: "
            if key in entries:
                raise UsageError(f"{where}{key} is set twice.")
            if key in groups:
                visit(node, f"{key}.")
            else:
                entries[key] = Entry(key, [_text(node)], where)

    visit(parse_yaml(_read(path), str(path)), "")
    return list(entries.values())


def parse_yaml(text: str, source: str) -> yaml.Node | None:
    """The tree of nodes, within the limits above and with no key twice."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise UsageError(f"{source} is nested more than {MOST_NESTING} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.split("\n")[number : number + 1])
        problem = "YAML takes spaces, not tabs" if "\t" in line else error.problem
        raise UsageError(
            f"{source}, line {number + 1}: not valid YAML at {line[:80]!r}: {problem}."
        ) from error
    except yaml.YAMLError as error:
        raise UsageError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
    if root is not None:
        _check_tree(root, source)
    return root


def _read(path: Path) -> str:
    if not path.exists():
        raise missing_path("the settings file", path)
    with open_bytes(path) as (_, file):
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise UsageError(f"{path} is over {MOST_BYTES:,} bytes, too large for a settings file.")
    text, encoding = decode(content)
    if content and encoding is None:
        raise UsageError(f"{path} is neither Unicode nor Windows-1252. Save it as UTF-8.")
    return text


def _check_tree(node: yaml.Node, source: str, depth: int = 1) -> int:
    """It returns the number of values, and stops at a limit before aliases can make it slow."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 100
    if depth > MOST_NESTING:
        raise UsageError(f"{source} is nested more than {MOST_NESTING} levels deep.")
    values, children = 1, node.value
    if isinstance(node, yaml.MappingNode):
        _check_keys(node, source)
        children = itertools.chain(*node.value)
    for child in children:
        values += _check_tree(child, source, depth + 1)
        if values > MOST_VALUES:
            raise UsageError(f"{source} holds over {MOST_VALUES:,} values, with its aliases.")
    return values


def _check_keys(mapping: yaml.MappingNode, source: str) -> None:
    seen = set()
    for name, value in mapping.value:
        where = f"{source}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise UsageError(f"{where}: a key must be a plain name.")
        if name.value in seen:
            raise UsageError(f"{where}: {name.value} is set twice.")
        if mapping.flow_style and name.value.isdigit() and value.value == "":  # as in {a: 0,001}
            raise UsageError(f"{where}: write numbers with a point, not as ...,{name.value}.")
        seen.add(name.value)


def _text(node: yaml.Node) -> str:
    if node.tag.endswith(":null"):
        return "null"
    if isinstance(node, yaml.CollectionNode):
        node.flow_style = True  # as in a flag, where a map without braces would pass for a list
        return yaml.serialize(node).strip()
    return node.value


def show(value: Any) -> str:
    """A value as one would write it in a flag or a file."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Saved settings by their dotted keys. A map inside a group stays one value."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key != "derived":
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[key] = value
    return flat


def as_json_types(value: Any) -> Any:
    """As it comes back from a checkpoint: a tuple as a list, and a Path as text."""
    return json.loads(json.dumps(value, default=str))


def as_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.dump(dict(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_flow(value: Any) -> str:
    """On one line, as in a flag."""
    text = yaml.dump(as_json_types(value), Dumper=_Dumper, default_flow_style=True, sort_keys=False)
    return text.removesuffix("...\n").strip()


def as_plain(node: yaml.Node) -> Any:
    """For a value of any type: what JSON can hold. What stands in quotes is text."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: as_plain(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(as_plain, node.value))
    if not node.style and NUMBER.fullmatch(node.value):  # type: ignore[attr-defined]
        return float(node.value)
    is_text = node.tag.rpartition(":")[2] not in ("null", "bool", "int", "float")
    return node.value if is_text or ":" in node.value else yaml.safe_load(node.value)


def as_entries(settings: Mapping[str, Any], source: Path | str) -> list[Entry]:
    entries = []
    for key, value in flatten(settings).items():
        text = as_flow(value) if isinstance(value, list | dict) else show(value)
        entries.append(Entry(key, [text], f"{source}: "))
    return entries
