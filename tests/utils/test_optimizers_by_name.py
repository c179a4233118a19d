import copy
import io

import pytest
import timm
import timm.optim
import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from support.processes import on_ranks
from tasks.language_model.network import GPT
from utils.errors import UsageError
from utils.fsdp.wrapping import ELEMENTWISE_OPTIMIZERS
from utils.optim import create_optimizer
from utils.optimizers.muon import find_hidden_matrices
from utils.parallel import wrap_model
from utils.seeding import seed_cpu
from utils.sharding import whole_tensor
from utils.storage.optimizer_state import load_optimizer_state

NEED_MORE = ("adahessian", "bnb", "fused")  # second derivatives, bitsandbytes and Apex
NAMES = [name for name in timm.optim.list_optimizers() if not name.startswith(NEED_MORE)]


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 5, 2), nn.Flatten(), nn.Linear(20, 33), nn.Tanh(), nn.Linear(33, 3)]
    return nn.Sequential(*layers)


def take_steps(model, optimizer, steps):
    for step in steps:
        seed_cpu(step)
        model(torch.randn(4, 3, 3, 3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.compiler.set_stance("force_eager")  # Kron compiles its parts, which takes a minute
@pytest.mark.parametrize("name", NAMES)
def test_each_of_timms_resumes_exactly(name):
    model = network()
    optimizer = create_optimizer(model, name, lr=1e-3, weight_decay=0.01)
    take_steps(model, optimizer, range(3))
    resumed, file = copy.deepcopy(model), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    take_steps(model, optimizer, range(3, 9))
    assert not torch.equal(model[2].weight, resumed[2].weight)

    optimizer = create_optimizer(resumed, name, lr=1e-3, weight_decay=0.01)
    load_optimizer_state(optimizer, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    take_steps(resumed, optimizer, range(3, 9))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adahessian", "bnbadam", "fusedadam"])
def test_one_that_needs_more_is_refused(name):
    with pytest.raises(UsageError, match=name):
        create_optimizer(network(), name, lr=1)


def _distances_under_fsdp(world):
    """For each optimizer that is not refused."""
    distances = {}
    for name in NAMES:
        whole, sharded = network(), wrap_model(network(), "fsdp", device=world.device)
        try:
            optimizer = create_optimizer(sharded, name, lr=1e-2, weight_decay=0.01)
        except UsageError:
            continue
        take_steps(sharded, optimizer, range(4))
        take_steps(whole, create_optimizer(whole, name, lr=1e-2, weight_decay=0.01), range(4))
        pairs = zip(whole.parameters(), sharded.parameters(), strict=True)
        distance = max((a - whole_tensor(b)).abs().max().item() for a, b in pairs)
        distances[name, type(optimizer).__name__] = distance
    return distances


def test_under_fsdp_each_works_or_is_refused():
    distances = on_ranks(2, _distances_under_fsdp)[0]
    assert {kind for _, kind in distances} == {"Muon", *ELEMENTWISE_OPTIMIZERS}
    assert {name: d for name, d in distances.items() if d > 1e-5} == {}


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has none to compare with")
def test_muon_is_torchs_muon_beside_torchs_adamw():
    ours, theirs = network()[2:], network()[2:]
    hidden, head, *biases = theirs[0].weight, theirs[2].weight, theirs[0].bias, theirs[2].bias
    optimizers = [
        create_optimizer(ours, "muon", lr=0.01),
        torch.optim.Muon([hidden], 0.01, 0.05, momentum=0.85, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([head], 0.01, weight_decay=0.05),
        torch.optim.AdamW(biases, 0.01, weight_decay=0),
    ]
    start = hidden.detach().clone()
    for _ in range(5):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[2].state_dict(), theirs[2].state_dict())
    assert (ours[0].weight - hidden).norm() < 0.03 * (hidden - start).norm()  # torch's is in bf16


def test_muon_leaves_embeddings_heads_and_vectors_to_adamw():
    for model, hidden in [
        (GPT(50, layers=2, width=16, heads=2), ("blocks",)),
        (timm.create_model("test_vit"), ("blocks", "patch_embed")),
    ]:
        named = dict(model.named_parameters())
        expected = {p for name, p in named.items() if name.startswith(hidden) and p.ndim > 1}
        assert find_hidden_matrices(model) == expected


@pytest.mark.parametrize("name", ["test_vit", "resnet18"])
def test_layer_decay_is_timms(name):
    model = timm.create_model(name)
    groups = create_optimizer(model, lr=1, layer_decay=0.75).param_groups
    ours = {p: group["lr"] for group in groups for p in group["params"]}
    groups = param_groups_layer_decay(model, layer_decay=0.75)
    assert ours == {p: group["lr_scale"] for group in groups for p in group["params"]}


def test_layer_decay_follows_the_blocks_of_any_model():
    model = GPT(50, layers=2, width=16, heads=2)
    groups = create_optimizer(model, lr=1, layer_decay=0.5).param_groups
    rates = {name: group["lr"] for group in groups for name in group["param_names"]}
    in_order = [rates[name] for name, _ in model.named_parameters()]
    assert list(dict.fromkeys(in_order)) == [0.125, 0.25, 0.5, 1]
