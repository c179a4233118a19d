import pytest

from support.minimal import Minimal


@pytest.fixture(scope="session")
def minimal(tmp_path_factory):
    """Tests share it, and so never edit it."""
    return Minimal(tmp_path_factory.mktemp("minimal"))


@pytest.fixture
def edited(tmp_path):
    """Makes a project with these replacements in its train.py."""
    return lambda *edits: Minimal(tmp_path).edit(*edits)
