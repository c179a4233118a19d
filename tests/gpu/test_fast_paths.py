"""Nothing takes a path that is slow on a GPU. These tests look at choices, and never at a clock."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

from support.faults import in_update
from support.gpus import real_gpu, see_gpus
from support.processes import on_ranks
from support.projects import EVERYTHING, TINY
from support.texts import TINY_GPT, make_text_task, unequal_pairs, write_lines

pytestmark = pytest.mark.gpu
STEADY = [
    "--device",
    "cuda",
    "--steps",
    10,
    "--log_every",
    2,
    "--eval_every",
    10,
    "--save_every",
    10,
]


def _forbid_waiting():
    """From within step 3 to within step 9."""
    in_update(3, partial(torch.cuda.set_sync_debug_mode, "error"))()
    in_update(9, partial(torch.cuda.set_sync_debug_mode, "default"))()


NO_WAITING = [see_gpus(1), _forbid_waiting]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(None, EVERYTHING, id="bf16"),
        pytest.param(None, [*TINY, "--precision", "fp16", "--clip.mode", "agc"], id="fp16"),
        pytest.param(
            1, [*TINY, "--precision", "fp16"], id="ddp", marks=real_gpu("NCCL; gloo waits")
        ),
        pytest.param(
            1, [*TINY, "--parallel", "fsdp"], id="fsdp", marks=real_gpu("NCCL; gloo waits")
        ),
    ],
)
def test_steps_between_evaluations_never_wait_for_the_gpu(train, run, ranks, flags):
    train(run, *flags, *STEADY, ranks=ranks, before=NO_WAITING).expect()


def test_packed_pairs_never_wait_but_an_evaluation_does(train_text, run, tmp_path):
    flags = [
        *TINY_GPT,
        *STEADY,
        "--task.data",
        write_lines(tmp_path / "p.jsonl", unequal_pairs(99)),
    ]
    train_text(run, *flags, before=NO_WAITING).expect()
    evaluates = train_text(tmp_path / "evaluates", *flags, "--eval_every", 5, before=NO_WAITING)
    assert "synchronizing" in evaluates.expect(1).output


def _print_attention_kernels():
    """torch's own choice for this kind of GPU."""
    attend = F.scaled_dot_product_attention

    def print_and_attend(query, *args, **kwargs):
        if query.is_cuda and query.dtype == torch.bfloat16:
            was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, True
            choice = SDPBackend(torch._fused_sdp_choice(query, *args, **kwargs))
            torch.backends.cudnn.enabled = was_enabled
            print(choice.name, "of length", query.shape[2], flush=True)
        return attend(query, *args, **kwargs)

    F.scaled_dot_product_attention = print_and_attend


@pytest.mark.parametrize("has_pairs", [False, True], ids=["running text", "pairs"])
def test_cudnns_attention_gets_no_changing_shapes(train_text, run, tmp_path, has_pairs):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch prefers cuDNN's attention only on Hopper and Blackwell")
    flags = [*TINY_GPT, "--device", "cuda", "--steps", 3, "--task.sample_prompt", "the"]
    flags += ["--task.model_args", "{layers: 1, width: 64, heads: 1}"]
    if has_pairs:
        flags += ["--task.data", write_lines(tmp_path / "pairs.jsonl", unequal_pairs(99))]
    output = train_text(run, *flags, before=[see_gpus(1), _print_attention_kernels]).expect().output
    assert len(set(re.findall(r"ATTENTION of length (\d+)", output))) >= 5
    by_cudnn = set(re.findall(r"CUDNN_ATTENTION of length (\d+)", output))
    assert by_cudnn == (set() if has_pairs else {"16", "7"})  # validation ends on a short window


def _types_of_wide_activations(world):
    from tasks.language_model.network import GPT

    model, saved = GPT(50, layers=1, width=16, heads=2).cuda(), []
    keep = torch.autograd.graph.saved_tensors_hooks(saved.append, saved.append)
    with torch.autocast("cuda", torch.bfloat16), keep:
        model(torch.zeros(3, 5, dtype=torch.long, device="cuda"))
    return {tensor.dtype for tensor in saved if tensor.numel() == 3 * 5 * 4 * 16}


def test_the_gpts_widest_activations_have_16_bits():
    assert on_ranks(None, _types_of_wide_activations, device="cuda") == [{torch.bfloat16}]


class _GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "grouped_mm" in str(operation):
            self.dtypes |= {args[0].dtype, args[1].dtype}
        return operation(*args, **kwargs or {})


def _train_experts(world, folder, width):
    """Without autocast and with it: the types in the experts' products, and their gradient."""
    from transformers import MixtralConfig

    sizes = {"hidden_size": 16, "intermediate_size": width, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    MixtralConfig(num_local_experts=2, **sizes, **heads).save_pretrained(folder)
    task = make_text_task(folder, None, model=str(folder), tokenizer="bytes", pretrained=False)
    model, tokens = task.build_model().cuda(), torch.randint(200, (4, 8), device="cuda")
    results = []
    for enabled in (False, True):
        with _GroupedProducts() as products:
            with torch.autocast("cuda", torch.bfloat16, enabled):
                loss, _ = task.loss(model, (tokens, tokens.roll(1)), 0)
            (gradient,) = torch.autograd.grad(loss, model.model.layers[0].mlp.experts.down_proj)
        results.append((products.dtypes, gradient.cpu()))
    return results


@pytest.mark.parametrize("width", [32, 44])
def test_experts_follow_autocast(tmp_path, width):
    (((wide, exact), (narrow, rounded)),) = on_ranks(
        None, _train_experts, tmp_path, width, device="cuda"
    )
    assert (wide, narrow) == ({torch.float32}, {torch.bfloat16})
    assert rounded.dtype == torch.float32 and (rounded - exact).norm() < 0.05 * exact.norm()
