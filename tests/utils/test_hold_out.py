"""Weights whose checkpoint has no record of their samples must meet the same hold-out."""

import json

import pytest

from utils.errors import UsageError
from utils.reading.leaks import check_same_hold_out

STORED = {
    "train": "900 tokens in a context of 8, fdb022",
    "val": "1,170 tokens in a context of 8, fdb022aa",
}


@pytest.fixture
def weights(tmp_path):
    meta = {"progress": {"data": STORED}, "settings": {"note": "5 tokens"}}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    return tmp_path / "model.pt"


def test_the_same_hold_out_passes(weights):
    check_same_hold_out(weights, ["1,170 tokens", "fdb022aa"], "stop")
    check_same_hold_out(weights, [STORED["val"]], "stop")


@pytest.mark.parametrize(
    "parts",
    [
        ["170 tokens", "fdb022aa"],
        ["1,170 tokens", "fdb022"],
        ["900 tokens", "fdb022"],
        ["5 tokens", "fdb022aa"],
    ],
)
def test_a_match_elsewhere_in_the_file_does_not_count(weights, parts):
    with pytest.raises(UsageError, match="validated on other samples"):
        check_same_hold_out(weights, parts, "stop")
    check_same_hold_out(weights, parts, "keep")
