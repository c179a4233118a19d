"""Making a run folder."""

import pytest

from engine.folder.run_dir import create_run_dir
from support.processes import on_ranks
from utils.distributed import gather_objects, run_on_rank


def _create(world, root):
    gather_objects(None)
    own = [create_run_dir(root=root).name for _ in range(25)]
    return own, run_on_rank(0, lambda: create_run_dir(root=root / "shared"))


def test_runs_that_start_together_never_share_a_folder(tmp_path):
    (tmp_path / "run_7").mkdir()
    results = on_ranks(4, _create, tmp_path)
    names = [name for own, _ in results for name in own]
    assert sorted(names) == sorted(f"run_{number}" for number in range(8, 108))
    assert {shared for _, shared in results} == {tmp_path / "shared/run_1"}


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot create .*file/run"):
        create_run_dir(tmp_path / "file/run")
