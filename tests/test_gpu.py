"""The CUDA paths that one GPU can show."""

import json
from functools import partial
from signal import SIGUSR1

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.faults import in_update, send
from support.processes import on_ranks, start_training
from support.projects import (
    EVERYTHING,
    TINY,
    assert_same_run,
    meta,
    parameter_distance,
    rows,
    script,
)
from support.texts import TINY_GPT, TINY_HF, unequal_pairs, write_lines
from utils.distributed import init_training, reduce_tensor
from utils.parallel import _DataParallel
from utils.seeding import set_random_seed

pytestmark = pytest.mark.gpu
ON_GPU = [*EVERYTHING, "--device", "cuda", "--deterministic"]
STEADY = ["--log_every", 2, "--eval_every", 10, "--save_every", 10]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (None, []),
        (None, ["--precision", "fp16", "--optimizer.name", "sgd", "--parallel", "dp"]),
        (1, ["--precision", "fp32"]),
        (1, ["--parallel", "fsdp", "--clip.mode", "agc"]),
        (1, ["--parallel", "fsdp", "--precision", "fp16"]),
        (3, ["--device", "cuda:0"]),
        (3, ["--device", "cuda:0", "--batch_norm", "sync"]),
    ],
    ids=["bf16", "fp16 dp", "nccl", "fsdp", "fsdp fp16", "3 ranks on one GPU", "SyncBatchNorm"],
)
def test_a_deterministic_run_resumes_exactly(train, resume, run, tmp_path, ranks, flags):
    output = train(tmp_path / "unbroken", *ON_GPU, *flags, ranks=ranks).expect().output
    assert "Warning" not in output
    train(run, *ON_GPU, *flags, ranks=ranks, before=[in_update(7, send(SIGUSR1))]).expect(75)
    resume(run, "--num_workers", 0, ranks=ranks).expect()
    assert_same_run(run, tmp_path / "unbroken")


def test_any_number_of_processes_draws_the_same_masks(train, tmp_path, monkeypatch):
    def flags(name):
        return [
            tmp_path / name,
            *ON_GPU,
            "--device",
            "cuda:0",
            "--precision",
            "fp32",
            "--tf32",
            "false",
        ]

    for ranks in (1, 2):
        train(*flags(str(ranks)), "--optimizer.name", "sgd", "--steps", 3, ranks=ranks).expect()
    assert parameter_distance(tmp_path / "1", tmp_path / "2") < 1e-5


@pytest.mark.parametrize(
    "flags", [[], ["--precision", "fp16"], ["--clip.mode", "agc"], ["--compile"]], ids=str
)
def test_the_defaults_learn(train, run, flags):
    train(run, "--steps", 40, "--eval_every", 40, *flags).expect()
    assert rows(run)[-1]["train/loss"] < 0.6 * rows(run)[0]["train/loss"]


@pytest.mark.parametrize("kind", ["gpt", "pretrained"])
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("form", ["whole", "sharded"])
def test_a_language_model_resumes_exactly(train_text, hf_model, run, tmp_path, kind, mode, form):
    flags = [*TINY_GPT, "--dropout", 0.1] if kind == "gpt" else [*TINY_HF, "--task.model", hf_model]
    flags += ["--device", "cuda", "--deterministic", "--parallel", mode, "--ema_decay", 0.9]
    flags += ["--task.activation_checkpointing", "--num_workers", 1, "--checkpoint_format", form]
    train_text(tmp_path / "unbroken", *flags, ranks=1).expect_clean()
    train_text(run, *flags, "--stop_at", 7, ranks=1).expect()
    train_text(run, ranks=1).expect()
    assert_same_run(run, tmp_path / "unbroken")


def _forbid_waiting():
    """From within step 3 to within step 9."""
    in_update(3, partial(torch.cuda.set_sync_debug_mode, "error"))()
    in_update(9, partial(torch.cuda.set_sync_debug_mode, "default"))()


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(None, []), (1, ["--precision", "fp16", "--clip.mode", "agc"]), (1, ["--parallel", "fsdp"])],
    ids=["bf16", "ddp fp16", "fsdp"],
)
def test_steps_between_evaluations_never_wait_for_the_gpu(train, run, ranks, flags):
    flags = [*EVERYTHING, "--device", "cuda", *flags, *STEADY]
    train(run, *flags, ranks=ranks, before=[_forbid_waiting]).expect()
    train(run / "evaluates", *flags, "--eval_every", 5, before=[_forbid_waiting]).expect(1)


def test_batched_shifts_and_packed_pairs_never_wait(train, train_text, run, tmp_path):
    flags = ["--device", "cuda", *STEADY, "--steps", 10]
    train(run, *TINY, *flags, before=[_forbid_waiting]).expect()
    pairs = ["--task.data", write_lines(tmp_path / "pairs.jsonl", unequal_pairs(99))]
    train_text(tmp_path / "text", *TINY_GPT, *flags, *pairs, before=[_forbid_waiting]).expect()


def test_cuda_graphs_accumulate_the_plain_gradient(train_text, run, tmp_path):
    flags = [*TINY_GPT, "--device", "cuda", "--precision", "fp32", "--tf32", "false"]
    flags += ["--optimizer.name", "sgd", "--steps", 6]
    train_text(tmp_path / "plain", *flags).expect()
    train_text(run, *flags, "--compile", "--compile_mode", "reduce-overhead").expect()
    assert parameter_distance(run, tmp_path / "plain") < 1e-4


def test_the_check_finds_a_micro_batch_that_fits(train_text, run):
    flags = [*TINY_GPT, "--device", "cuda", "--check"]
    assert "--micro_batch_size 4096." in train_text(run, *flags).expect().output


def test_a_compiled_run_resumes_exactly_and_can_be_profiled(custom_project, run, tmp_path):
    def train(run, *flags):
        flags = ["--output_dir", run, "--steps", 20, "--compile", "--deterministic", *flags]
        return start_training(custom_project, flags).wait().expect()

    assert "Self CUDA" in train(tmp_path / "unbroken", "--profile").output
    train(run, "--stop_at", 7)
    train(run)
    assert_same_run(run, tmp_path / "unbroken")


def test_a_gpus_run_is_scored_and_used_on_either_device(project, train, images, run, tmp_path):
    train(
        run, *EVERYTHING, "--device", "cuda", "--precision", "fp32", "--best_metric", "loss"
    ).expect()
    for device in ("cuda", "cpu"):
        output = script(project, "evaluate.py", run, "--device", device).expect().output
        loss = json.loads(output.splitlines()[-1])["loss"]
        assert loss == pytest.approx(meta(run)["progress"]["best_value"], rel=1e-2)
    assert "11 prediction(s)" in script(project, "predict.py", run, images / "val").expect().output
    script(project, "export.py", run, "--format", "pt2", "--output", tmp_path / "m.pt2").expect()


def _rounding_error(world):
    matrix = torch.randn(512, 512, device=world.device)
    errors = []
    for tf32 in (True, False):
        init_training("cuda", tf32=tf32)
        errors.append((matrix @ matrix - matrix.double() @ matrix.double()).abs().max().item())
    return errors


def test_tf32_is_a_setting():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    ((coarse, fine),) = on_ranks(None, _rounding_error, device="cuda")
    assert coarse > 20 * fine


def _reduce(world):
    given = torch.tensor([0, 2], device=world.device)
    results = [reduce_tensor(given, mode).tolist() for mode in ("sum", "mean", "cat", "and", "or")]
    return dist.get_backend(), results, reduce_tensor(True, "and")


def test_every_reduction_works_on_nccl():
    expected = [[0, 2]] * 3 + [[False, True]] * 2
    assert on_ranks(1, _reduce, device="cuda") == [("cpu:gloo,cuda:nccl", expected, True)]


def test_data_parallel_keeps_bf16():
    model = _DataParallel(nn.Linear(2, 2).cuda(), device_ids=[0, 0])
    with torch.autocast("cuda", torch.bfloat16):
        assert model(torch.ones(4, 2, device="cuda")).dtype == torch.bfloat16


def test_set_random_seed_reaches_cuda():
    def draw(rank):
        set_random_seed(0, rank)
        return torch.rand(1, device="cuda").item()

    assert draw(0) == draw(0) != draw(1)


JOINT = """
    def encode(self, model, batch):
        return {"z": F.dropout(model(batch[0]), 0.2)}

    def joint_loss(self, encoded, step):
        z = encoded["z"]
        return -(z @ z.roll(1, 1).T).log_softmax(1).diagonal().sum(), {}
"""


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(None, ["--precision", "bf16"]), (1, ["--precision", "fp16", "--parallel", "fsdp"])],
)
def test_a_joint_loss_with_muon_passes_the_check_and_resumes(own_task, run, tmp_path, ranks, flags):
    task = own_task(JOINT)
    flags = [*flags, "--device", "cuda", "--deterministic", "--optimizer.name", "muon"]
    task.train(run, *flags, "--check").expect_clean()
    task.train(tmp_path / "unbroken", *flags, ranks=ranks).expect_clean()
    task.stop_and_resume(run, *flags, ranks=ranks)
    assert_same_run(run, tmp_path / "unbroken")
