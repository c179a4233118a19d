import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from engine.options.init_from import load_weights
from utils.checkpoint import load_checkpoint, save_checkpoint, symlink_force
from utils.errors import RunError, UsageError
from utils.optim import set_optim
from utils.storage.checkpoint_files import list_checkpoints, resolve_checkpoint


def new_state():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, scheduler = set_optim(model, lr=0.1, total_steps=10)
    return {"scheduler": scheduler, "model": model, "optimizer": optimizer}


def update(state):
    state["model"](torch.arange(8.0).view(4, 2)).pow(3).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    return state["model"].state_dict()


def test_round_trip_with_a_second_optimizer(tmp_path):
    def with_extra(state):
        return state | {"second": torch.optim.Adam(state["model"].parameters(), lr=1)}

    old, new = with_extra(new_state()), with_extra(new_state())
    old["second"].param_groups[0]["lr"] = 0.25
    update(old)
    save_checkpoint(tmp_path, 1, old, {"note": "kept"})
    meta = load_checkpoint(tmp_path / "latest", new)
    assert (meta["step"], meta["note"], meta["format_version"]) == (1, "kept", 1)
    assert new["second"].param_groups[0]["lr"] == 0.25
    torch.testing.assert_close(update(new), update(old), rtol=0, atol=0)


def test_reset_params_loads_the_weights_alone(tmp_path):
    old, new = new_state(), new_state()
    trained = update(old)
    load_checkpoint(save_checkpoint(tmp_path, 1, old), new, reset_params=True)
    torch.testing.assert_close(new["model"].state_dict(), trained)
    assert not new["optimizer"].state and new["scheduler"].last_epoch == 0


def test_no_wrapper_prefixes(tmp_path):
    def wrapped():
        inner = nn.ModuleDict({"module": torch.compile(nn.Linear(2, 2), backend="eager")})
        return nn.DataParallel(inner)

    old, new = wrapped(), wrapped()
    folder = save_checkpoint(tmp_path, 1, {"model": old})
    assert list(torch.load(folder / "model.pt")) == ["module.weight", "module.bias"]
    load_checkpoint(folder, {"model": new})
    torch.testing.assert_close(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("links", ["work", "are unsupported", "become copies"])
def test_pruning_spares_the_best_and_the_folder_can_move(tmp_path, monkeypatch, links):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "no links here")

    if links == "are unsupported":
        monkeypatch.setattr(os, "symlink", refuse)
    state = new_state()
    for step in range(1, 6):
        save_checkpoint(tmp_path / "old", step, state, best_step=min(step, 2), keep=2)
    shutil.copytree(tmp_path / "old", tmp_path / "new", symlinks=links != "become copies")
    shutil.rmtree(tmp_path / "old")
    assert load_checkpoint(tmp_path / "new/latest", state)["step"] == 5
    save_checkpoint(tmp_path / "new", 6, state, best_step=2, keep=2)
    assert [int(folder.name[5:]) for folder in list_checkpoints(tmp_path / "new")] == [2, 5, 6]
    assert load_checkpoint(tmp_path / "new/latest", state)["step"] == 6
    assert load_checkpoint(tmp_path / "new/best", state)["step"] == 2


def test_symlink_force_is_relative_and_never_leaves_a_gap(tmp_path, monkeypatch):
    link = tmp_path / "latest"
    symlink_force(tmp_path / "a", link)
    assert link.readlink() == Path("a")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *args: 1 / 0)
        symlink_force("b", link)
    assert link.readlink() == Path("a")
    symlink_force("b", link)
    assert resolve_checkpoint(link) == tmp_path / "b"


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_not_saved(tmp_path, value):
    state = new_state()
    state["model"].register_buffer("mask", torch.tensor([-torch.inf]))
    save_checkpoint(tmp_path, 1, state)
    state["model"][0].bias.data[0] = value
    with pytest.raises(RunError, match=r"step 2, 0\.bias"):
        save_checkpoint(tmp_path, 2, state, keep=1)
    assert len(list_checkpoints(tmp_path)) == 1


def test_state_that_could_not_be_loaded_is_refused_at_the_save(tmp_path):
    class Careless:
        def state_dict(self):
            return {"where": Path("here")}

    with pytest.raises(RunError, match="pathlib"):
        save_checkpoint(tmp_path, 1, new_state() | {"extra": Careless()})
    assert not list(tmp_path.iterdir())


def test_load_weights_takes_what_fits(tmp_path, caplog):
    old, new = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, n)) for n in (3, 5))
    torch.save({"state_dict": nn.DataParallel(old).state_dict()}, tmp_path / "old.pt")
    load_weights(new, tmp_path / "old.pt")
    assert torch.equal(new[0].weight.cpu(), old[0].weight.cpu()) and "1.weight" in caplog.text
    with pytest.raises(UsageError, match="no weight"):
        load_weights(nn.Conv2d(1, 1, 1), tmp_path / "old.pt")
    torch.save(old, tmp_path / "pickled.pt")
    with pytest.raises(UsageError, match="safely"):
        load_weights(new, tmp_path / "pickled.pt")
