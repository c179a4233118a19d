"""Turn entries into nested dataclasses, or into a clear error. Imports no torch."""

import argparse
import dataclasses
import functools
import json
import math
import re
import types
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import docstring_parser
import jsonargparse
import yaml

from engine.settings.parsing import Entry, as_flow, as_plain, parse_yaml, show
from utils.errors import UsageError, unknown

WORDING = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
SBATCH_OPTIONS = ("array", "nodes", "partition", "gpus_per_node", "cpus_per_task")


class Schema:
    """The settings of a dataclass by dotted key. `groups` has the classes of the nested ones."""

    def __init__(self, root: type, groups: Mapping[str, type]) -> None:
        self.root, self.groups = root, groups
        self.classes = {"": root} | {f"{name}.": cls for name, cls in groups.items()}
        self.hints: dict[str, Any] = {}
        for prefix, cls in self.classes.items():
            hints = get_type_hints(cls, include_extras=True)
            for field in dataclasses.fields(cls):
                if field.init and prefix + field.name not in groups:
                    self.hints[prefix + field.name] = hints[field.name]

    def read(self, entries: Iterable[Entry]) -> dict[str, Any]:
        """The entries' values, in the order in which each was last given."""
        values: dict[str, Any] = {}
        for entry in entries:
            values.pop(entry.key, None)
            try:
                values[entry.key] = self._convert(entry.key, entry.words)
            except UsageError as error:
                raise UsageError(f"{entry.where}{error}") from None
        return values

    def build(self, values: Mapping[str, Any]) -> Any:
        sections: dict[str, dict[str, Any]] = {name: {} for name in ["", *self.groups]}
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            sections[section][name] = value
        nested = {name: cls(**sections[name]) for name, cls in self.groups.items()}
        return self.root(**sections[""], **nested)

    def values(self, settings: Any) -> dict[str, Any]:
        """The reverse of `build`."""
        return {key: attrgetter(key)(settings) for key in self.hints}

    def help(self, description: str, defaults: Mapping[str, Any], first: Sequence[str]) -> str:
        """Every setting with its docstring and its default. The `first` get their own heading."""
        usage = "%(prog)s [--config FILE]... [--SETTING VALUE]..."
        page = argparse.ArgumentParser(usage=usage, description=description, add_help=False)
        everyday = page.add_argument_group("Everyday settings")
        everyday.add_argument("--config", metavar="FILE", help="A YAML file with settings.")
        headings, docstrings = {}, {}
        for prefix, cls in self.classes.items():
            headings[cls] = page.add_argument_group(str(cls.__doc__).splitlines()[0])
            for base in reversed(cls.__mro__[:-1]):
                for attribute in docstring_parser.parse_from_object(base).params:
                    docstrings[prefix + attribute.arg_name] = attribute.description
        for key in dict.fromkeys([*first, *self.hints]):
            if key in self.hints:
                cls = self.groups.get(key.rpartition(".")[0], self.root)
                heading = everyday if key in first else headings[cls]
                text = f"{docstrings.get(key, '')} (default: {show(defaults[key])})"
                metavar = _metavar(self.hints[key])
                heading.add_argument(f"--{key}", metavar=metavar, help=text.replace("%", "%%"))
        return page.format_help()

    def _convert(self, key: str, words: list[str]) -> Any:
        if key not in self.hints:
            raise unknown_setting(key, [*self.hints, "config"])
        hint = self.hints[key]
        text = _join(key, words, _options(hint))
        if text == "null" and types.NoneType in _options(hint):
            return None
        if str in _options(hint) and text != "null":
            return text
        node = parse_yaml(text, key)
        if dict[str, Any] in _options(hint) and isinstance(node, yaml.MappingNode):
            return as_plain(node)
        try:
            value = _parser(hint).parse_args([f"--value={_disambiguate(node, text, hint)}"]).value
            if _in_bounds(value, hint):
                return value
        except jsonargparse.ArgumentError:
            pass
        if get_origin(hint) is Literal:
            raise unknown(key, text, get_args(hint))
        raise UsageError(f"{key} must be {_describe(hint)}, not {text!r}.")


def unknown_setting(key: str, known: list[str]) -> UsageError:
    """The nearest by spelling is not always the one that was meant, as `optimizer.lr` for `lr`."""
    if key == "resume":
        return UsageError("there is no --resume. To resume a run, give its --output_dir.")
    if key in SBATCH_OPTIONS:
        return UsageError(f"--{key.replace('_', '-')} is sbatch's, and goes before the script.")
    related = [name for name in known if name.startswith(f"{key}.")]
    related += [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    if related:
        return UsageError(f"unknown setting {key!r}. Did you mean {related[0]!r}?")
    return unknown("setting", key, known)


@functools.cache
def _parser(hint: Any) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(exit_on_error=False, add_help=False)
    parser.add_argument("--value", type=hint)
    return parser


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def _join(key: str, words: list[str], options: tuple[Any, ...]) -> str:
    """The words after a flag as one piece of YAML."""
    if not words and bool in options:
        return "true"
    if not any(words):
        raise UsageError(f"{key} needs a value.")
    text = " ".join(words)
    if any(get_origin(option) in (list, tuple) for option in options):
        is_one_word = not re.search("[, ]", text)
        takes_a_scalar = any(get_origin(option) in (Annotated, Literal) for option in options)
        if text == "null" or text.startswith(("[", "- ", "{")) or (is_one_word and takes_a_scalar):
            return text
        if list[str] in options:  # a name may hold spaces
            names = [name.strip() for word in words for name in word.split(",")]
            return as_flow([name for name in names if name])
        return f"[{', '.join(text.replace(',', ' ').split())}]"
    if len(words) > 1 and str in options:
        raise UsageError(f"{key} takes one value, but got {words}. Put quotes around spaces.")
    return text


def _disambiguate(node: yaml.Node | None, text: str, hint: Any) -> str:
    """YAML alone would take the names in `[0, 1.10]` for numbers, and `1:30` for 90."""
    kind = _options(hint)[0]
    if isinstance(node, yaml.ScalarNode):
        if re.fullmatch(r"\d(\.\d+)?[eE]\+?\d", text) and float(text).is_integer():
            return str(int(float(text)))
        return json.dumps(text) if ":" in text else text
    expected = yaml.MappingNode if get_origin(kind) is dict else yaml.SequenceNode
    if isinstance(node, expected) and get_args(kind)[:1] == (str,):
        for item in node.value:
            parts = item if isinstance(node, yaml.MappingNode) else [item]
            for part, its_type in zip(parts, get_args(kind), strict=False):
                if its_type is str and isinstance(part, yaml.ScalarNode):
                    part.tag, part.style = "tag:yaml.org,2002:str", '"'
        return yaml.serialize(node)
    return text


def _in_bounds(value: Any, hint: Any) -> bool:
    for option in _options(hint):
        origin, arguments = get_origin(option), get_args(option)
        if origin is Annotated and isinstance(value, int | float):
            return value in arguments[1]
        if origin in (list, tuple, dict) and isinstance(value, origin):
            items = value.values() if isinstance(value, dict) else value
            return all(_in_bounds(item, arguments[-1]) for item in items)
    if isinstance(value, float):
        return math.isfinite(value)
    return value is not None or hint is Any


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if len(_options(hint)) > 1:
        return ", or ".join(_describe(option) for option in arguments)
    if origin is Annotated:
        return arguments[1].wording
    if origin is Literal:
        return " or ".join(arguments)
    if origin is dict:
        return "a map such as '{name: 10, other: 0.5}'"
    if origin in (list, tuple):
        length = f"{len(arguments)} values" if origin is tuple else "values"
        return f"a list of {length}, each {_describe(arguments[0])}"
    return "null" if hint is types.NoneType else WORDING.get(hint, str(hint))


def _metavar(hint: Any) -> str:
    first = _options(hint)[0]
    if get_origin(first) is Literal:
        return "{" + ",".join(get_args(first)) + "}"
    kind = get_args(first)[0] if get_origin(first) is Annotated else get_origin(first) or first
    names = {bool: "BOOL", int: "N", float: "X", dict: "MAP", list: "LIST", tuple: "LIST"}
    return names.get(kind, "TEXT")
