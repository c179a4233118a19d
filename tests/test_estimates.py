"""What --check says of memory and of the time of a save."""

import logging
import re

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from config import Config
from estimates import Estimate, Sizes
from hardware import GIB, Hardware, find_hardware
from support.processes import start_training
from support.projects import generate
from support.texts import write_hf_model
from utils.dry_step import count_activation_bytes, count_optimizer_bytes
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
    assert count_activation_bytes(model, compute_loss) == pytest.approx(peak, rel=0.06)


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
    ("form", "megabytes", "warnings"),
    [("sharded", 1000, 0), ("sharded", 200, 1), ("whole", 200, 2)],
)
def test_a_slow_save_is_compared_with_both_signals(caplog, form, megabytes, warnings):
    sizes = Sizes(*[0] * 4, checkpoint=96 * 10**9, gathered=0, activations=0, starts_empty=True)
    hardware = Hardware("the script", 8, 8, 8, None, None, warning_seconds=300)
    with caplog.at_level(logging.WARNING):
        Estimate(Config(checkpoint_format=form), hardware, sizes).note_save_time(megabytes * 1e6)
    assert len(caplog.records) == warnings


LLAMA_70B = (
    "{hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80, head_dim: 128, "
    "num_attention_heads: 64, num_key_value_heads: 8}"
)


def test_seventy_billion_parameters_are_checked_on_a_small_machine(tmp_path, corpus):
    answers = {"task": "language_model", "nodes": 8, "gpus_per_node": 8, "parallel": "fsdp"}
    project = generate(tmp_path, **answers, slurm_mem="256G")
    script = project / "scripts/slurm.sbatch"
    script.write_text(script.read_text().replace("--gpus-per-node=8", "--gpus-per-node=a100:8"))
    flags = ["--check", "--task.data", corpus, "--task.model", write_hf_model(tmp_path / "llama")]
    flags += ["--task.pretrained", "false", "--task.model_args", LLAMA_70B, "--batch_size", 64]
    flags += ["--task.context_length", 16]

    def check(*more):
        return " ".join(start_training(project, [*flags, *more]).wait().output.split())

    output = check()
    parameters = 80 * (2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28672)
    state = float(re.search(r"Each GPU needs .*? and optimizer ([\d.]+)", output)[1])
    assert state == pytest.approx(16 * parameters / 64 / GIB, abs=0.1)
    copy = float(re.search(r"A host needs .*? the copy to save ([\d.]+)", output)[1])
    assert copy == pytest.approx(12 * parameters / 8 / GIB, abs=0.1)
    assert "cannot hold the whole model" in output and "not counted" not in output

    listed = check("--shard_size", 8, "--checkpoint_format", "whole").partition("error:")[2]
    assert "has at most 80.0 GiB. Shard over more GPUs." in listed
    assert "slurm.sbatch gives it 256.0 GiB" in listed
    assert "cannot form groups of --shard_size 7" in check(
        "--shard_size", 7, "--task.model_args", "{}"
    )
    assert not (project / "runs").exists()


def test_a_loss_that_needs_values_is_still_checked(own_task, run):
    task = own_task("""
    def loss(self, model, batch, step):
        outputs = model(batch[0])
        return outputs[outputs > 0].square().sum(), {}
    """)
    output = task.train(run, "--check", "--parallel", "fsdp", "--shard_size", 8).expect().output
    assert "Activations are not counted" in output and "A host needs about" in output
