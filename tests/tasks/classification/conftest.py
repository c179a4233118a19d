import pytest


@pytest.fixture(autouse=True)
def keep_caches_out_of_the_checkout(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def scan_without_workers(monkeypatch):
    """To start them takes longer than to read these images. Runs of the scripts keep them."""
    monkeypatch.setattr("utils.reading.scanning.MOST_WORKERS", 0)
