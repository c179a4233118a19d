import pytest


@pytest.fixture(autouse=True)
def keep_caches_out_of_the_checkout(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
