"""Each kind of project, each parallel mode and each precision, once on GPUs."""

import json
import math
import re
import shutil
from signal import SIGUSR1

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.faults import in_update, send
from support.gpus import real_gpu, see_gpus, two_gpus
from support.minimal import Minimal
from support.processes import on_ranks, start_training
from support.projects import (
    EVERYTHING,
    TEMPLATE,
    assert_same_run,
    generate,
    meta,
    parameter_distance,
    rows,
    script,
    weights,
)
from support.texts import TINY_GPT, TINY_HF, unequal_chats, write_lines
from utils.distributed import init_training, reduce_tensor
from utils.parallel import _DataParallel
from utils.seeding import set_random_seed

pytestmark = pytest.mark.gpu
ON_GPU = ["--device", "cuda", "--deterministic", "true", "--steps", 6, "--num_workers", 0]
FP16 = ["--precision", "fp16", "--optimizer.name", "sgd"]
SHARED_GPU = real_gpu("NCCL, so this would repeat the case of two GPUs")


@pytest.mark.parametrize(
    ("gpus", "ranks", "flags"),
    [
        pytest.param(1, None, ["--num_workers", 1], id="one GPU"),
        pytest.param(2, None, [*FP16, "--parallel", "dp"], id="dp fp16", marks=two_gpus),
        pytest.param(2, 2, ["--batch_size", 16], id="ddp", marks=two_gpus),
        pytest.param(2, 2, ["--parallel", "fsdp", "--clip.mode", "agc"], id="fsdp", marks=two_gpus),
        pytest.param(1, 1, [*FP16, "--parallel", "fsdp"], id="fsdp fp16 on one", marks=SHARED_GPU),
        pytest.param(1, 3, ["--device", "cuda:0"], id="3 ranks on one GPU", marks=SHARED_GPU),
        pytest.param(
            *(1, 3, ["--device", "cuda:0", "--batch_norm", "sync"]),
            id="SyncBatchNorm",
            marks=real_gpu("kernels for SyncBatchNorm, which a CPU lacks"),
        ),
    ],
)
def test_a_classifier_resumes_exactly(train, resume, run, tmp_path, gpus, ranks, flags):
    flags, seen = [*EVERYTHING, *ON_GPU, *flags], see_gpus(gpus)
    output = train(tmp_path / "unbroken", *flags, ranks=ranks, before=[seen]).expect().output
    assert "Warning" not in output
    train(run, *flags, ranks=ranks, before=[seen, in_update(3, send(SIGUSR1))]).expect(75)
    resume(run, "--num_workers", 0, ranks=ranks, before=[seen]).expect()
    assert_same_run(run, tmp_path / "unbroken")


def test_any_number_of_processes_draws_the_same_masks(train, tmp_path):
    flags = [*EVERYTHING, *ON_GPU, "--device", "cuda:0", "--precision", "fp32", "--tf32", "false"]
    flags += ["--optimizer.name", "sgd", "--steps", 2]
    for ranks in (1, 2):
        train(tmp_path / str(ranks), *flags, ranks=ranks).expect()
    assert parameter_distance(tmp_path / "1", tmp_path / "2") < 1e-5


@pytest.mark.parametrize(
    "flags",
    [[], ["--precision", "fp16"], pytest.param(["--compile"], marks=real_gpu("Triton"))],
    ids=str,
)
def test_the_defaults_learn_as_on_the_cpu(custom_project, run, tmp_path, flags):
    def train(run, *flags):
        flags = ["--output_dir", run, "--steps", 40, "--eval_at_start", *flags]
        result = start_training(custom_project, flags, before=[see_gpus(1)]).wait().expect()
        return result.output, rows(run)[0]["val/loss"] - rows(run)[-1]["val/loss"]

    (output, gain), (_, on_the_cpu) = train(run, *flags), train(tmp_path / "cpu", "--device", "cpu")
    assert re.search("precision +(bf16|fp16)", output)
    assert gain > 0.3 and gain == pytest.approx(on_the_cpu, rel=0.1)  # fp16 skips a first step


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gpt", ["--parallel", "fsdp", "--checkpoint_format", "sharded", "--ema_decay", 0.9]),
        ("pretrained", ["--parallel", "fsdp", "--precision", "fp16"]),
        ("lora", ["--parallel", "ddp", "--task.lora_rank", 2, "--task.context_length", 128]),
    ],
    ids=["gpt fsdp", "pretrained fsdp fp16", "lora on chats ddp"],
)
def test_a_language_model_resumes_exactly(train_text, chat_model, run, tmp_path, kind, flags):
    model = (
        [*TINY_GPT, "--dropout", 0.1] if kind == "gpt" else [*TINY_HF, "--task.model", chat_model]
    )
    flags = [*model, *ON_GPU, "--steps", 4, "--task.activation_checkpointing", *flags]
    if kind == "lora":
        flags += ["--task.data", write_lines(tmp_path / "chats.jsonl", unequal_chats(60))]
    ranks = min(2, torch.cuda.device_count())
    train_text(tmp_path / "unbroken", *flags, ranks=ranks).expect_clean()
    train_text(run, *flags, "--stop_at", 2, ranks=ranks).expect()
    train_text(run, *flags, ranks=ranks).expect()
    assert_same_run(run, tmp_path / "unbroken")


@pytest.mark.parametrize("flags", [["--parallel", "dp"], FP16], ids=["dp", "ddp fp16"])
def test_a_minimal_project_resumes_exactly(run, tmp_path, flags):
    minimal, gpus = Minimal(tmp_path), min(2, torch.cuda.device_count())
    options = {"ranks": None if "dp" in flags else gpus, "before": [see_gpus(gpus)]}
    minimal.edit(("range(2048, 2304)", "range(2048, 2070)"))
    flags = [*ON_GPU, "--steps", 4, *flags]
    minimal.train(tmp_path / "unbroken", *flags, **options).expect_clean()
    minimal.train(run, *flags, "--stop_at", 2, **options).expect()
    minimal.resume(run, **options).expect()
    torch.testing.assert_close(weights(run), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert rows(run) == rows(tmp_path / "unbroken")


@pytest.mark.parametrize("name", ["retrieval", "segmentation", "momentum_teacher", "tabular"])
def test_an_example_trains(tmp_path, run, name):
    project = generate(tmp_path, task="custom")
    shutil.copytree(TEMPLATE / "examples" / name, project / "tasks" / name)
    flags = ["--task.name", name, "--output_dir", run, *ON_GPU, "--steps", 2, "--batch_size", 8]
    flags += ["--eval_batch_size", 512]
    start_training(project, flags, before=[see_gpus(1)]).wait().expect_clean()
    assert math.isfinite(rows(run)[-1]["train/loss"])


@real_gpu("CUDA graphs")
def test_cuda_graphs_accumulate_the_plain_gradient(train_text, run, tmp_path):
    flags = [*TINY_GPT, "--device", "cuda", "--precision", "fp32", "--tf32", "false"]
    flags += ["--optimizer.name", "sgd", "--steps", 6]
    train_text(tmp_path / "plain", *flags).expect()
    train_text(run, *flags, "--compile", "--compile_mode", "reduce-overhead").expect()
    assert parameter_distance(run, tmp_path / "plain") < 1e-4


@real_gpu("Triton, and no profiler")
def test_a_compiled_run_resumes_exactly_and_can_be_profiled(custom_project, run, tmp_path):
    def train(run, *flags):
        flags = ["--output_dir", run, "--steps", 20, "--compile", "--deterministic", *flags]
        return start_training(custom_project, flags).wait().expect()

    assert "Self CUDA" in train(tmp_path / "unbroken", "--profile").output
    train(run, "--stop_at", 7)
    train(run)
    assert_same_run(run, tmp_path / "unbroken")


def test_a_gpus_run_is_scored_and_used_on_either_device(project, train, images, run, tmp_path):
    train(run, *EVERYTHING, *ON_GPU, "--precision", "fp32", "--best_metric", "loss").expect()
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


@real_gpu("TF32")
def test_tf32_is_a_setting():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    ((coarse, fine),) = on_ranks(None, _rounding_error, device="cuda")
    assert coarse > 20 * fine


def _reduce(world):
    given = torch.tensor([0, 2], device=world.device)
    results = [reduce_tensor(given, mode).tolist() for mode in ("sum", "mean", "cat", "and", "or")]
    return dist.get_backend(), results, reduce_tensor(True, "and")


@real_gpu("NCCL")
def test_every_reduction_works_on_nccl():
    expected = [[0, 2]] * 3 + [[False, True]] * 2
    assert on_ranks(1, _reduce, device="cuda") == [("cpu:gloo,cuda:nccl", expected, True)]


def _output_type_of_data_parallel(world):
    model = _DataParallel(nn.Linear(2, 2).cuda(), device_ids=[0, 0])
    with torch.autocast("cuda", torch.bfloat16):
        return model(torch.ones(4, 2, device="cuda")).dtype


def test_data_parallel_keeps_bf16():
    assert on_ranks(None, _output_type_of_data_parallel, device="cuda") == [torch.bfloat16]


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


def test_a_joint_loss_with_muon_resumes_exactly(own_task, run, tmp_path):
    task, ranks = own_task(JOINT), min(2, torch.cuda.device_count())
    flags = [*ON_GPU, "--precision", "fp16", "--parallel", "fsdp", "--optimizer.name", "muon"]
    task.train(tmp_path / "unbroken", *flags, ranks=ranks).expect_clean()
    task.stop_and_resume(run, *flags, at=(3,), ranks=ranks)
    assert_same_run(run, tmp_path / "unbroken")


STREAM_AND_REFERENCE = """
    def build_dataset(self, split):
        class Streamed(IterableDataset):
            def __iter__(self): return zip(*points(split))
        return Streamed()

    def after_init(self, model):
        self.reference = copy.deepcopy(model).requires_grad_(False)
        self.bias = model[3].bias.detach().clone()

    def loss(self, model, batch, step):
        gap = (model(batch[0]) - self.reference(batch[0])).float().square().mean()
        loss = F.cross_entropy(model(batch[0]) + self.bias, batch[1])
        return Mean(loss + gap), dict(gap=Mean(gap))

    def evaluate(self, model, batch):
        return dict(loss=self.loss(model, batch, 0)[0], rows=Rows([*model(batch[0])]))

    def summarize(self, totals):
        return dict(loss=totals["loss"] / totals["count"], size=torch.cat(totals["rows"]).norm())

    def preview(self, model):
        return dict(bias=self.bias, size=self.bias.norm())
"""


def test_a_stream_and_a_reference_resume_exactly(own_task, run, tmp_path):
    task, ranks = own_task(STREAM_AND_REFERENCE), min(2, torch.cuda.device_count())
    flags = [*ON_GPU, "--precision", "bf16", "--parallel", "fsdp", "--num_workers", 1]
    task.train(tmp_path / "unbroken", *flags, ranks=ranks).expect_clean()
    task.stop_and_resume(run, *flags, at=(3,), ranks=ranks)
    assert_same_run(run, tmp_path / "unbroken")
    assert rows(run)[0]["train/gap"] == 0


@two_gpus
def test_a_loss_for_each_gpu_is_refused(own_task, run):
    inside = """
    def build_model(self):
        class WithLoss(nn.Linear):
            def forward(self, x, y): return F.cross_entropy(super().forward(x), y)[None]
        return WithLoss(8, 3)

    def loss(self, model, batch, step): return Mean(model(*batch).squeeze()), {}
    def evaluate(self, model, batch): return dict(loss=self.loss(model, batch, 0)[0])
    """
    result = own_task(inside).train(run, *ON_GPU, "--parallel", "dp", before=[see_gpus(2)])
    result.expect_mistake("a loss for each GPU", "torchrun.sh")
