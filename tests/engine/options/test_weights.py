import argparse
import os

import pytest
import safetensors.torch
import torch
from torch import nn

from engine.options.init_from import load_weights
from utils.checkpoint import save_checkpoint
from utils.errors import UsageError


def network(outputs=3):
    return nn.Sequential(nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, outputs))


def named(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model.", "a.backbone.0."])
@pytest.mark.parametrize("form", ["bare", "legacy", "model", "state_dict", "safetensors"])
def test_any_form_and_prefix(tmp_path, caplog, form, prefix):
    source, model, file = network(9), network(), tmp_path / "weights.pth"
    state, head = named(prefix, source) | {f"{prefix}extra": torch.ones(1)}, model[2].weight.clone()
    del state[f"{prefix}0.bias"]
    if form == "safetensors":
        safetensors.torch.save_file(state, file)
    elif form in ("bare", "legacy"):
        torch.save(state, file, _use_new_zipfile_serialization=form == "bare")
    else:
        torch.save({form: state, "args": argparse.Namespace(lr=1), "loss": torch.ones(())}, file)
    load_weights(model, file, partly=True)
    assert torch.equal(model[1][0].weight, source[1][0].weight) and torch.equal(
        model[2].weight, head
    )
    for words in ("shape there: 2.bias, 2.weight", "Missing there: 0.bias", "the model: extra"):
        assert words in caplog.text


def test_of_two_copies_only_the_usual_one_is_taken(tmp_path):
    source, model = network(), network()
    torch.save(named("old.", network()) | named("model.", source), tmp_path / "a.pt")
    load_weights(model, tmp_path / "a.pt")
    assert torch.equal(model[0].weight, source[0].weight)
    torch.save(named("teacher.", source) | named("student.", source), tmp_path / "a.pt")
    with pytest.raises(UsageError, match=r"teacher\. and student\."):
        load_weights(model, tmp_path / "a.pt")


def test_a_checkpoint_gives_its_moving_average_or_its_raw_weights(tmp_path):
    state, model = {"model": network(), "ema": network()}, network()
    folder = save_checkpoint(tmp_path, 1, state)
    load_weights(model, folder)
    assert torch.equal(model[0].weight, state["ema"][0].weight)
    (folder / "trainer.pt").unlink()
    with pytest.raises(UsageError, match="--init_key model"):
        load_weights(model, folder)
    load_weights(model, folder, "model")
    assert torch.equal(model[0].weight, state["model"][0].weight)


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_what_is_no_fitting_state_dict_is_refused(tmp_path):
    for content, words in [
        ({"model": Trap(tmp_path / "sprung")}, "pickled posix.mkdir"),
        (network(), "pickled torch.nn"),
        ({"weights": network().state_dict()}, r"keys are \['weights'\]"),
        (torch.ones(2), "holds a Tensor"),
        ({"layer1.0.weight": torch.ones(4, 2)}, "no weight in"),
    ]:
        torch.save(content, tmp_path / "a.pt")
        with pytest.raises(UsageError, match=words):
            load_weights(network(), tmp_path / "a.pt")
    assert not (tmp_path / "sprung").exists()
    for content in (
        b"",
        (tmp_path / "a.pt").read_bytes()[:-40],
        safetensors.torch.save(named("", network()))[:-4],
    ):
        (tmp_path / "a.pt").write_bytes(content)
        with pytest.raises(UsageError, match="cut short"):
            load_weights(network(), tmp_path / "a.pt")
