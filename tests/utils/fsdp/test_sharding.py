"""--parallel fsdp, against DDP and against one process."""

import os
import shutil
import subprocess
from signal import SIGTERM, SIGUSR1

import pytest
import torch
from torch import nn

from support.faults import in_evaluation, in_update, send
from support.processes import on_ranks, start_training
from support.projects import (
    EVERYTHING,
    TINY,
    assert_same_run,
    parameter_distance,
    rows,
    script,
    trainer,
    weights,
)
from support.texts import TINY_GPT, TINY_HF
from utils.checkpoint import check_finite
from utils.clipping import dispatch_clip_grad
from utils.errors import RunError, UsageError
from utils.fsdp.rows import gather_state
from utils.optim import set_optim
from utils.parallel import wrap_model
from utils.precision import get_loss_scaler
from utils.sharding import find_blocks, whole_tensor
from utils.wrappers import local_part

FSDP = ["--parallel", "fsdp"]
SGD = [*EVERYTHING, "--optimizer.name", "sgd", "--optimizer.lr", 0.01, "--num_workers", 0]


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, ["--clip.mode", "norm", "--clip.threshold", 0.1]),
        (3, ["--clip.mode", "value", "--clip.threshold", 0.01, "--freeze", "stem"]),
        # Some shards of the head are empty, and some ranks have nothing to evaluate.
        (4, ["--clip.mode", "agc", "--micro_batch_size", 2, "--eval_batch_size", 8]),
    ],
    ids=["norm", "value", "agc"],
)
def test_it_makes_the_updates_of_ddp(train, tmp_path, ranks, flags):
    ddp, fsdp = tmp_path / "ddp", tmp_path / "fsdp"
    train(ddp, *SGD, *flags, ranks=ranks).expect()
    output = train(fsdp, *SGD, *flags, *FSDP, ranks=ranks).expect_clean().output
    assert "parallel: fsdp" in output
    close = {"rtol": 0, "atol": 1e-5}
    torch.testing.assert_close(weights(fsdp), weights(ddp), **close)  # BatchNorm's statistics too
    torch.testing.assert_close(trainer(fsdp)["ema"], trainer(ddp)["ema"], **close)
    for ours, theirs in zip(rows(fsdp), rows(ddp), strict=True):
        for key in ("train/loss", "train/grad_norm", "val/loss", "val/top1", "val/samples"):
            assert ours.get(key, 0) == pytest.approx(theirs.get(key, 0), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--precision", "fp16"]], ids=["fp32", "fp16"])
def test_it_resumes_exactly(train, resume, run, tmp_path, flags):
    flags = [*EVERYTHING, *FSDP, *flags, "--eval_batch_size", 2, "--steps", 10]
    train(tmp_path / "unbroken", *flags, ranks=2).expect()
    train(run, *flags, ranks=2, before=[in_update(3, send(SIGUSR1))]).expect(75)
    resume(run, ranks=2, before=[in_evaluation(send(SIGTERM, rank=1))]).expect(143)
    resume(run, ranks=2).expect()
    assert_same_run(run, tmp_path / "unbroken")


@pytest.mark.slow
def test_checkpoints_go_both_ways_at_any_process_count(train, resume, run, tmp_path):
    train(tmp_path / "alone", *SGD).expect()
    train(run, *SGD, "--stop_at", 3).expect()
    for step, ranks, mode in [(7, 2, "fsdp"), (10, 3, "ddp"), (13, 3, "fsdp"), (16, 1, "fsdp")]:
        resume(run, "--stop_at", step, "--parallel", mode, ranks=ranks).expect()
    resume(run).expect()
    assert parameter_distance(run, tmp_path / "alone") < 1e-5


def test_the_custom_task_is_sharded_too(custom_project, tmp_path):
    for mode in ("ddp", "fsdp"):
        flags = ["--output_dir", tmp_path / mode, "--parallel", mode, "--device", "cpu"]
        flags += ["--steps", 20, "--optimizer.name", "sgd", "--batch_size", 96]
        start_training(custom_project, flags, 2).wait().expect()
    assert parameter_distance(tmp_path / "ddp", tmp_path / "fsdp") < 1e-5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            ["--find_unused_parameters"],
            "--find_unused_parameters does not work with --parallel fsdp",
        ),
        (["--batch_norm", "sync", "--batch_size", 8], "--batch_norm sync needs GPUs"),
    ],
)
def test_what_cannot_work_is_refused(train, run, flags, words):
    train(run, *TINY, *FSDP, *flags, ranks=2).expect_mistake(words)
    assert not run.exists()


def _model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(30, 60), nn.ReLU(inplace=True), nn.Linear(60, 1))


def _inspect(world):
    """All that needs ranks but no run, in one start."""
    found, plain, inputs = {}, _model(), torch.randn(2, 5, 30)
    model = wrap_model(_model(), "fsdp")
    for each in (plain, model):  # on three dimensions Linear returns a view, which ReLU changes
        each(inputs).sum().backward()
    found["norms"] = [
        [dispatch_clip_grad(m.parameters(), 0.01, "agc", kind).item() for m in (plain, model)]
        for kind in (1.0, torch.inf)
    ]
    gradients = {name: whole_tensor(p.grad) for name, p in model.named_parameters()}
    found["gradients"] = gradients, {name: p.grad for name, p in plain.named_parameters()}

    optimizer, _ = set_optim(model, lr=0.1, total_steps=9)
    optimizer.step()
    held = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    whole = sum(tensor.nbytes for tensor in plain.parameters()) * 3
    found["share"] = sum(local_part(t).untyped_storage().nbytes() for t in held) / whole

    scaler, before = get_loss_scaler(precision="fp16", device="cpu"), local_part(held[0]).clone()
    scaler.scale(model(inputs).sum()).backward()
    if world.rank == 1:
        local_part(held[0].grad).fill_(torch.inf)
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    found["skipped"] = torch.equal(before, local_part(held[0])), scaler.get_scale()

    if world.rank == 1:
        local_part(held[0]).fill_(torch.nan)
    with pytest.raises(RunError, match=r"0\.weight is not finite"):
        check_finite(model, 1)
    plain.scale = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(UsageError, match="scalar parameter scale"):
        wrap_model(plain, "fsdp")
    return found


def test_shards_act_as_one_model_in_a_third_of_the_memory():
    for found in on_ranks(3, _inspect):
        torch.testing.assert_close(*found["gradients"])
        assert all(ours == pytest.approx(plain, rel=1e-5) for plain, ours in found["norms"])
        assert 0.33 < found["share"] < 0.37
        assert found["skipped"] == (True, 2.0**15)


def test_blocks_leave_experts_and_tied_weights_whole():
    model = nn.Module()
    model.layers = nn.ModuleList(
        nn.Sequential(nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])) for _ in range(3)
    )
    model.head = nn.Linear(2, 2)
    model.head.weight = model.layers[2][0][0].weight
    assert find_blocks(model) == list(model.layers[:2])


@pytest.mark.cross_product
@pytest.mark.parametrize("clipping", [["norm", 0.1], ["agc", 0.02]], ids=["norm", "agc"])
def test_groups_of_shards_make_the_updates_of_ddp(train, resume, tmp_path, clipping):
    ddp, groups = tmp_path / "ddp", tmp_path / "groups"
    flags = [*SGD, "--steps", 6, "--micro_batch_size", 3]
    flags += ["--clip.mode", clipping[0], "--clip.threshold", clipping[1]]
    train(ddp, *flags, ranks=2).expect()
    train(groups, *flags, *FSDP, "--shard_size", 2, "--stop_at", 3, ranks=4).expect()
    resume(groups, ranks=3).expect_mistake("cannot form groups of --shard_size 2")
    resume(groups, ranks=4).expect()
    assert parameter_distance(groups, ddp) < 1e-5
    assert rows(groups)[-1]["train/grad_norm"] == pytest.approx(
        rows(ddp)[-1]["train/grad_norm"], 1e-4
    )


REPORTS_TYPES = """
def build_model(self):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    model[0].register_forward_hook(self.report)
    return model

def report(self, layer, inputs, output):
    if torch.is_grad_enabled():
        print("gathered", layer.weight.dtype, "for", inputs[0].dtype)

def after_update(self, model, step):
    model(torch.zeros(1, 8)).sum().backward()  # outside the loop's autocast
    weight = model[0].weight
    print("kept", weight.dtype, weight.grad.dtype, local_part(weight).shape)
    model.zero_grad()

def example_input(self):
    return torch.zeros(1, 8)
"""


def test_bf16_gathers_in_bf16_but_a_released_run_keeps_fp32(own_task, run, tmp_path):
    task = own_task(REPORTS_TYPES, "from utils.wrappers import local_part")
    flags = [*FSDP, "--precision", "bf16", "--steps", 4, "--micro_batch_size", 3]
    output = task.train(run, *flags, "--shard_size", 2, "--stop_at", 2, ranks=4).expect().output
    assert "gathered torch.bfloat16 for torch.float32" in output
    assert "gathered torch.float32" not in output
    assert "kept torch.float32 torch.float32 torch.Size([8, 8])" in output

    released = shutil.copytree(run, tmp_path / "released", symlinks=True)
    for name in ("config.yaml", "checkpoints/latest/meta.json"):
        lines = (released / name).read_text().splitlines(keepends=True)
        (released / name).write_text("".join(x for x in lines if "gather_precision" not in x))
    (released / name).write_text((released / name).read_text().replace('"sha256"', '"other"'))
    output = task.train(released, *flags, ranks=2).expect().output
    assert "gathered torch.float32" in output and "gathered torch.bfloat16" not in output
    assert "Changed setting" not in output
    task.train(run, *flags, "--parallel", "ddp", ranks=2).expect()  # its rounding is no alarm


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt", "llama"])
def test_bf16_with_recomputed_blocks_resumes_exactly(
    text_project, train_text, hf_model, run, tmp_path, kind
):
    flags = TINY_GPT if kind == "gpt" else [*TINY_HF, "--task.model", hf_model]
    flags = [*flags, "--precision", "bf16", "--steps", 6, "--task.activation_checkpointing"]
    train_text(tmp_path / "ddp", *flags, ranks=2).expect()
    flags += [*FSDP, "--checkpoint_format", "sharded"]
    train_text(tmp_path / "unbroken", *flags, ranks=2).expect()
    train_text(run, *flags, "--stop_at", 3, ranks=2).expect()
    train_text(run, ranks=2).expect()
    assert_same_run(run, tmp_path / "unbroken")
    loss = rows(run)[-1]["val/loss"]
    assert loss == pytest.approx(rows(tmp_path / "ddp")[-1]["val/loss"], rel=0.01)
    assert "warning" not in script(text_project, "evaluate.py", run).expect().output


def test_batch_norm_is_gathered_in_fp32(own_task, run):
    methods = REPORTS_TYPES.replace("nn.Tanh()", "nn.BatchNorm1d(16)").replace(
        "(1, 8)).sum", "(2, 8)).sum"
    )
    task = own_task(methods, "from utils.wrappers import local_part")
    output = task.train(run, *FSDP, "--precision", "bf16", "--steps", 2, ranks=2).expect().output
    assert "Gathering the weights in fp32" in output
    assert "gathered torch.float32" in output and "gathered torch.bfloat16" not in output


REPORTS_MEMORY = """
def after_update(self, model, step):
    large, kept = [], []
    for _ in range(8):
        large.append(torch.ones(2_000_000))
        kept.append(torch.ones(2_000_000))
    before = psutil.Process().memory_info().rss
    large.clear()
    freed = before - psutil.Process().memory_info().rss
    aligned = all(tensor.data_ptr() % 4096 == 0 for tensor in kept)
    print(f"handed back: {freed > 50e6}, in huge pages: {aligned}")
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="FSDP2 needs a newer torch")
def test_on_the_cpu_a_rank_keeps_no_freed_memory(own_task, run):
    task = own_task(REPORTS_MEMORY, "import psutil")
    flags = ["--task.name", task.name, "--output_dir", run, "--steps", "1", "--device", "cpu"]
    # Not from the fork server, which has made its first tensor.
    command, environment = ["scripts/torchrun.sh", *FSDP, *flags], os.environ | {"NPROC": "2"}
    output = subprocess.check_output(command, cwd=task.project, env=environment, text=True)
    assert output.count("handed back: True") == output.count("in huge pages: True") == 2


def _gather_to_the_last(world, shard_size):
    from torch.distributed.tensor import Replicate

    from utils.fsdp.wrapping import Sharding, shard_model

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5), nn.Linear(5, 1))  # even, short, empty
    wanted = {key: value.clone() for key, value in model.state_dict().items()}
    shard_model(model, world.device, Sharding(world.device, shard_size))
    state = model.state_dict()
    everywhere = [Replicate()] * len(state["0.bias"].placements)
    state["0.bias"] = state["0.bias"].redistribute(placements=everywhere)
    return wanted, gather_state(state, rank=3)


@pytest.mark.parametrize("shard_size", [None, 2])
def test_only_the_writer_gets_whole_tensors_and_no_padding(shard_size):
    *others, (wanted, gathered) = on_ranks(4, _gather_to_the_last, shard_size)
    torch.testing.assert_close(gathered, wanted, rtol=0, atol=0)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in gathered.values())
    assert all(value is None for _, state in others for value in state.values())
