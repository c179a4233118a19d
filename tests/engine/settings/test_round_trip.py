"""Every value that a flag accepts comes back from config.yaml and from a checkpoint."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from config import Config
from engine.settings.load import GROUPS, as_words
from engine.settings.parsing import as_entries, as_yaml, split_file, split_flags
from engine.settings.schema import Schema
from tasks.settings import find_settings_class
from utils.errors import UsageError

TASKS = ("classification", "language_model")
SCHEMAS = [Schema(Config, GROUPS | {"task": find_settings_class(name)}) for name in TASKS]
ONE_OF_EACH_TYPE = {str(hint): (s, key) for s in SCHEMAS for key, hint in s.hints.items()}

AWKWARD = ["007", "1e-3", "null", "~", "no", "1:30", "2024-01-01", "a: b", " a", "#", "[", "\x85"]
AWKWARD += ["a\u2028b", "a\n\n b ", "\udcff", "\ufeff", "😀", "0x1f", "1_0", "=", "<<", "'", ".inf"]
TEXT = st.sampled_from(AWKWARD) | st.text(max_size=6) | st.just("No Finding " * 12)
NUMBER = (
    st.integers(-2, 10**20) | st.floats(0, 1) | st.floats(allow_nan=False, allow_infinity=False)
)
ANY = st.recursive(
    TEXT | NUMBER | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
)
VALUE = ANY | st.lists(TEXT) | st.lists(NUMBER, max_size=3) | st.dictionaries(TEXT, TEXT | NUMBER)


def read_flag(schema, key, *words):
    return schema.read(split_flags([f"--{key}={words[0]}", *words[1:]]))[key]


@pytest.mark.parametrize("kind", ONE_OF_EACH_TYPE, ids=lambda kind: ONE_OF_EACH_TYPE[kind][1])
@settings(max_examples=60)
@given(value=VALUE)
@example(value=AWKWARD)
@example(value=dict(zip(AWKWARD, reversed(AWKWARD), strict=True)))
@example(value="a\x85b")
@example(value=[0.5, 1e-07])
@example(value=1)
def test_a_value_comes_back_unchanged(tmp_path_factory, kind, value):
    schema, key = ONE_OF_EACH_TYPE[kind]
    try:
        read = read_flag(schema, key, *as_words([value]))
    except UsageError:
        return
    if key == "task.model_args" and isinstance(value, dict):
        assert read == value
    group, _, name = key.rpartition(".")
    saved = json.loads(json.dumps({group: {name: read}} if group else {name: read}))
    (file := tmp_path_factory.getbasetemp() / "round_trip.yaml").write_text(as_yaml(saved))
    for entries in (split_file(file, GROUPS), as_entries(saved, "a checkpoint")):
        assert repr(schema.read(entries)[key]) == repr(read)


def test_names_keep_their_spaces_and_quoted_text_stays_text():
    images = SCHEMAS[0]
    assert read_flag(images, "task.label_columns", "No Finding") == ["No Finding"]
    assert read_flag(images, "task.label_columns", "a: b,007", "#c") == ["a: b", "007", "#c"]
    read = read_flag(images, "task.model_args", "{a: '007', b: 1e-3, c: ['1e-3', true], d: x}")
    assert read == {"a": "007", "b": 0.001, "c": ["1e-3", True], "d": "x"}
