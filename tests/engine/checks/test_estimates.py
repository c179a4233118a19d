"""What --check says of memory and of the time of a save."""

import logging
import re
import sys

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from engine.checks.estimates import note_save_time
from engine.checks.sizes import count_activation_bytes, count_optimizer_bytes
from engine.process.hardware import GIB, Hardware, find_hardware
from support.faults import before_call, have_4_gib_of_memory
from support.processes import start_training
from support.projects import generate
from support.texts import TINY_HF
from utils.optim import create_optimizer


@pytest.mark.parametrize(
    ("options", "host_gib", "gpu_gib", "warning"),
    [
        ("--gpus-per-node=h100:8 --mem=1T --signal=USR1@300", 1024, 94, 300),
        ("--gres=gpu:a100_80gb:8 --mem-per-gpu 64gb --signal=B:USR1@60", 512, 80, 60),
        ("--gpus-per-node=8 -C v100 -c 4 --mem-per-cpu=2048", 64, 32, None),
        ("--gpus-per-node=t4:8 --mem=64G --mem=0", None, 16, None),
    ],
)
def test_the_batch_script_is_read(tmp_path, options, host_gib, gpu_gib, warning):
    script = tmp_path / "script"
    script.write_text(f"#SBATCH --nodes=2 --ntasks-per-node=8 # --mem=1M\n#SBATCH {options}\n")
    found = find_hardware(script)
    assert (found.processes, found.gpus, found.warning_seconds) == (16, 8, warning)
    assert (found.host_bytes, found.gpu_bytes) == (host_gib and host_gib * GIB, gpu_gib * GIB)


@pytest.mark.parametrize("recomputes", [False, True])
def test_activations_are_those_of_a_real_pass(recomputes):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(20)))
    inputs = torch.randn(4096, 16)

    def compute_loss():
        hidden = inputs
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False) if recomputes else block(hidden)
        return hidden.sum()

    with profile(profile_memory=True) as profiler:
        compute_loss().backward()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    peak = torch.tensor(changes).cumsum(0).max().item()
    # The real peak also has the generator's state that each recomputed block keeps.
    assert count_activation_bytes(model, compute_loss) == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon", "lion"])
def test_an_optimizers_state_is_that_of_a_real_update(name):
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 3))
    optimizer = create_optimizer(model, name, lr=0.1)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    real = [t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)]
    counted = count_optimizer_bytes(model, lambda: create_optimizer(model, name, lr=0.1))
    assert counted == sum(tensor.nbytes for tensor in real)


@pytest.mark.parametrize(
    ("writers", "megabytes", "warnings"), [(8, 1000, 0), (8, 200, 1), (1, 200, 2)]
)
def test_a_slow_save_is_compared_with_both_signals(caplog, writers, megabytes, warnings):
    hardware = Hardware("the script", 8, 8, 8, None, None, warning_seconds=300)
    with caplog.at_level(logging.WARNING):
        note_save_time(hardware, 96 * 10**9, writers, megabytes * 1e6)
    assert len(caplog.records) == warnings


ONE_BILLION = (
    "{hidden_size: 4096, intermediate_size: 16384, num_hidden_layers: 5, head_dim: 128, "
    "num_attention_heads: 32, num_key_value_heads: 32}"
)


@pytest.mark.slow
def test_a_model_too_large_for_the_login_node_is_estimated(tmp_path, corpus, hf_model):
    answers = {"task": "language_model", "nodes": 2, "gpus_per_node": 4, "parallel": "fsdp"}
    project = generate(tmp_path, **answers, slurm_mem="12G")
    script = project / "scripts/slurm.sbatch"
    script.write_text(script.read_text().replace("--gpus-per-node=4", "--gpus-per-node=t4:4"))
    flags = ["--check", "--task.data", corpus, *TINY_HF, "--task.model", hf_model]
    flags += ["--task.pretrained", "false", "--device", "auto", "--batch_size", 64]

    def check(*more):
        result = start_training(project, [*flags, *more], before=[have_4_gib_of_memory]).wait()
        return " ".join(result.output.split())

    output = check("--task.model_args", ONE_BILLION)
    parameters = 5 * (4 * 4096 * 4096 + 3 * 4096 * 16384)
    state = float(re.search(r"Each GPU needs .*? and optimizer ([\d.]+)", output)[1])
    assert state == pytest.approx(16 * parameters / 8 / GIB, abs=0.1)
    copy = float(re.search(r"A host needs .*? the copy to save ([\d.]+)", output)[1])
    assert copy == pytest.approx(12 * parameters / 2 / GIB, abs=0.1)
    assert "cannot hold the whole model" in output and "not counted" not in output

    too_much = ["--task.model_args", ONE_BILLION, "--shard_size", 1, "--checkpoint_format", "whole"]
    listed = check(*too_much).partition("error:")[2]
    assert "has at most 16.0 GiB. Shard over more GPUs." in listed
    assert "slurm.sbatch gives it 12.0 GiB" in listed
    assert "8 processes cannot form groups of --shard_size 7" in check("--shard_size", 7)
    assert not (project / "runs").exists()


def test_a_loss_that_needs_values_is_still_checked(own_task, run):
    task = own_task("""
    def loss(self, model, batch, step):
        outputs = model(batch[0])
        return outputs[outputs > 0].square().sum(), {}
    """)
    output = task.train(run, "--check", "--parallel", "fsdp", "--shard_size", 8).expect().output
    assert "Activations are not counted" in output and "A host needs about" in output


def _only_estimate():
    before_call("engine.checks.estimates.is_writable", 1, sys.exit)()


def test_a_micro_batch_of_thousands_is_estimated(own_task, run):
    flags = ["--check", "--batch_size", 1024, "--micro_batch_size", 1024]
    assert "A host needs" in own_task().train(run, *flags, before=[_only_estimate]).output


def test_the_activations_of_experts_are_counted(train_text, run, tmp_path):
    from transformers import MixtralConfig

    sizes = {"hidden_size": 16, "intermediate_size": 44, "num_hidden_layers": 1}
    MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2).save_pretrained(tmp_path)
    flags = [*TINY_HF, "--task.model", tmp_path, "--task.pretrained", "false"]
    flags += ["--task.tokenizer", "bytes", "--precision", "bf16"]
    output = train_text(run, *flags, "--check", before=[_only_estimate]).output
    assert "A host needs" in output and "not counted" not in output
    train_text(run, *flags, "--parallel", "fsdp", "--steps", 1, ranks=1).expect()
