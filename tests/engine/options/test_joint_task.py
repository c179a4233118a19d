"""A JointTask's gradient is that of one large batch, however the step is cut up."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.projects import assert_same_run, logged, parameter_distance, trainer, weights
from utils.seeding import seed_cpu

JOINT = """
    def build_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), {middle}, nn.Linear(16, 4))

    def epoch_indices(self, dataset, generator):
        return range(len(dataset))

    def encode(self, model, batch):
        return {{"z": model(batch[0]), "x": batch[0]}}

    def joint_loss(self, encoded, step):
        z, x = encoded["z"], encoded["x"]
        assert step or len(z) != 14 or torch.equal(x, points("train")[0][:14].to(x.device))
        losses = -(z @ z.roll(1, 1).T).log_softmax(1).diagonal()
        return losses.sum(), {{"first": Mean(losses[0])}}
"""
# One step of this leaves the gradient itself in the momentum buffer.
ONE_STEP = [
    *("--steps", 1, "--batch_size", 14, "--clip.mode", "none"),
    *("--optimizer.name", "sgd", "--optimizer.weight_decay", 0),
]
INPUTS = torch.randn(100, 8, generator=torch.Generator().manual_seed(5))[:14]


def joint_task(own_task, middle="nn.Tanh()"):
    return own_task(JOINT.format(middle=middle))


def saved_gradient(run):
    optimizer = trainer(run)["optimizer"]
    groups = optimizer["param_groups"]
    ids = {n: i for g in groups for n, i in zip(g["param_names"], g["params"], strict=True)}
    return {name: optimizer["state"][index]["momentum_buffer"] for name, index in ids.items()}


def one_graph(middle, forward):
    """The loss and the gradient by plain autograd, with all activations at once."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), middle, nn.Linear(16, 4))
    z = forward(model).float()
    loss = F.cross_entropy(z @ z.roll(1, 1).T, torch.arange(14))
    (loss * 2**16).backward()  # as the loss scaler does; in 32 bits it changes nothing
    return model, loss.item(), {name: p.grad / 2**16 for name, p in model.named_parameters()}


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (3, ["--micro_batch_size", 2]),
        (None, ["--micro_batch_size", 14]),
        (None, ["--micro_batch_size", 1]),
        (2, ["--micro_batch_size", 7]),
        (4, ["--micro_batch_size", 2]),  # one pass on one rank, and two on the others
        (2, ["--micro_batch_size", 7, "--parallel", "fsdp"]),
        (3, ["--micro_batch_size", 2, "--parallel", "fsdp"]),
    ],
)
def test_the_gradient_is_that_of_one_large_batch(own_task, run, ranks, flags):
    joint_task(own_task).train(run, *ONE_STEP, *flags, ranks=ranks).expect_clean()
    _, loss, gradient = one_graph(nn.Tanh(), lambda model: model(INPUTS))
    torch.testing.assert_close(saved_gradient(run), gradient, rtol=0, atol=1e-6)
    assert logged(run)[0]["train/loss"] == pytest.approx(loss, abs=1e-6)


@pytest.mark.cross_product
@pytest.mark.parametrize(("ranks", "parallel"), [(None, "auto"), (2, "ddp"), (2, "fsdp")])
def test_under_fp16_too(own_task, run, ranks, parallel):
    def in_16_bits(model, size):
        outputs = []
        for part in INPUTS.split(size):
            with torch.autocast("cpu", torch.float16):
                outputs.append(model(part))
        return torch.cat(outputs)

    flags = ["--precision", "fp16", "--micro_batch_size", 2, "--parallel", parallel]
    joint_task(own_task).train(run, *ONE_STEP, *flags, ranks=ranks).expect()
    *_, gradient = one_graph(nn.Tanh(), lambda model: in_16_bits(model, 2))
    torch.testing.assert_close(saved_gradient(run), gradient, rtol=0, atol=1e-6)
    # In one pass, each weight's gradient is rounded to 16 bits once, and not once a micro-batch.
    *_, gradient = one_graph(nn.Tanh(), lambda model: in_16_bits(model, 14))
    largest = max(value.abs().max() for value in gradient.values())
    torch.testing.assert_close(saved_gradient(run), gradient, rtol=0, atol=2**-10 * largest)


def test_dropout_is_replayed_and_batch_norm_updated_once(own_task, run):
    def in_two_passes(model):
        outputs = []
        for position in (0, 7):
            seed_cpu(0, "run", position)
            outputs.append(model(INPUTS[position : position + 7]))
        return torch.cat(outputs)

    task = joint_task(own_task, "nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.5))")
    task.train(run, *ONE_STEP, "--micro_batch_size", 7).expect_clean()
    model, _, gradient = one_graph(
        nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.5)), in_two_passes
    )
    torch.testing.assert_close(saved_gradient(run), gradient, rtol=0, atol=1e-5)
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(weights(run)[name], buffer)


def test_one_micro_batch_has_activations_at_a_time(own_task, run):
    counting = """
    import weakref

    class Counting(nn.Module):
        _alive = weakref.WeakSet()

        def forward(self, x):
            class Kept:
                def __init__(self, tensor): self.tensor = tensor.detach()
            def keep(tensor):
                self._alive.add(kept := Kept(tensor))
                print("kept for the backward pass:", len(self._alive))
                return kept
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept.tensor):
                return x.tanh()
    """
    task = own_task(JOINT.format(middle="Counting()"), above=counting)
    output = task.train(run, *ONE_STEP, "--micro_batch_size", 2).expect().output
    assert [line[-1] for line in output.splitlines() if "kept for" in line] == ["1"] * 7


def test_a_whole_run_is_the_same_on_three_processes_and_across_a_stop(own_task, run, tmp_path):
    task, flags = joint_task(own_task, "nn.Dropout(0.3)"), ["--batch_size", 20, "--ema_decay", 0.9]
    task.train(tmp_path / "alone", *flags).expect_clean()
    task.train(tmp_path / "unbroken", *flags, ranks=3).expect_clean()
    task.stop_and_resume(run, *flags, ranks=3)
    assert_same_run(run, tmp_path / "unbroken")
    assert parameter_distance(run, tmp_path / "alone") < 1e-5


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"x": batch[0]', '"x": batch[0].sum()', "a row for each"),
        ("model(batch[0])", "model(batch[0] + np.random.default_rng().normal(9, 9))", "ran again"),
        ("losses.sum()", "losses.sum() * self.model[0].bias[0]", "uses a parameter"),
    ],
    ids=["no rows", "unseeded", "parameter"],
)
def test_what_would_give_a_wrong_gradient_is_refused(own_task, run, old, new, words):
    code = JOINT.format(middle="nn.Identity()").replace(old, new)
    code = code.replace("return nn.Seq", "self.model = nn.Seq").replace(
        "4))", "4)); return self.model"
    )
    own_task(code).train(run, "--batch_size", 40).expect_mistake(words)
