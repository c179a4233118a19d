"""The loss without whole logits is the loss with them, and has the same gradients."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from support.texts import unequal_chats, write_lines
from tasks.language_model import head_loss as module
from tasks.language_model.head_loss import head_loss
from tasks.language_model.loss_in_model import takes_targets
from tasks.language_model.task import LanguageModel

SIZES = {"vocab_size": 292, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 1}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "LOGITS_AT_ONCE_ON_THE_CPU", 0)
    monkeypatch.setattr(module, "FEWEST_TOKENS_AT_ONCE", 5)


def whole_loss(hidden, weight, targets, bias, scale, cap):
    logits = scale * F.linear(hidden, weight, bias).float()
    logits = cap * (logits / cap).tanh() if cap else logits
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")[None]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, None), (2.0, 3.0)])
def test_loss_and_gradients_are_torchs(monkeypatch, dtype, scale, cap, as_on_a_gpu):
    if as_on_a_gpu:  # where ignored tokens stay in
        monkeypatch.setattr(module, "_chunks", lambda *_: [slice(0, 14), slice(14, 24)])
    leaves = [torch.randn(shape).requires_grad_() for shape in [(2, 12, 8), (70, 8), (70,)]]
    targets = torch.randint(70, (2, 12))
    targets[0, :5] = -100
    results = []
    for loss_of in (head_loss, whole_loss):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = loss_of(leaves[0], leaves[1], targets, leaves[2], scale, cap)
        results.append((loss, torch.autograd.grad(loss / 7, leaves)))
    (ours, our_gradients), (theirs, their_gradients) = results
    torch.testing.assert_close(ours, theirs)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(our_gradients, their_gradients, atol=tolerance, rtol=tolerance)


def test_a_batch_with_nothing_to_train_gives_zeros():
    hidden, weight = torch.randn(1, 4, 8).requires_grad_(), torch.randn(9, 8).requires_grad_()
    loss = head_loss(hidden, weight, torch.full((1, 4), -100))
    assert loss == 0 and not any(g.any() for g in torch.autograd.grad(loss, [hidden, weight]))


def test_16_bit_products_have_a_padded_vocabulary_and_a_chunks_rows(monkeypatch):
    shapes, cross_entropy = [], module._cross_entropy

    def watch(logits, *arguments, **options):
        shapes.append(tuple(logits.shape))
        return cross_entropy(logits, *arguments, **options)

    monkeypatch.setattr(module, "_cross_entropy", watch)
    with torch.autocast("cpu", torch.bfloat16):
        head_loss(torch.randn(1, 12, 8), torch.randn(70, 8), torch.randint(70, (1, 12)))
    assert shapes == [(5, 128), (5, 128), (2, 128)]


class LargestLogits(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.shape[-1:] == (SIZES["vocab_size"],):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(
    ("name", "settings", "is_chunked"),
    [
        ("gpt", {"model_args": {"layers": 1, "width": 16}}, True),
        *((name, {}, True) for name in ("llama", "gemma2", "cohere", "granite", "phi")),
        ("llama", {"lora_rank": 2}, True),
        ("llama", {"lora_rank": 2, "lora_targets": ["lm_head"]}, False),
    ],
)
def test_a_models_loss_is_that_of_its_own_logits(
    read_text, chat_model, tmp_path, name, settings, is_chunked
):
    if name != "gpt":
        own = {"granite": {"logits_scaling": 4.0}, "gemma2": {"head_dim": 8}}.get(name, {})
        configuration = transformers.AutoConfig.for_model(name, **SIZES, **own)
        transformers.AutoModelForCausalLM.from_config(configuration).save_pretrained(tmp_path)
        settings = settings | {"model": str(tmp_path)}
    chats = write_lines(tmp_path / "chats.jsonl", unequal_chats(40))
    task = read_text(chats, tokenizer=str(chat_model), context_length=128, **settings)
    samples, model = list(task.splits["val"]), task.build_model().eval()
    trained = [torch.nn.init.normal_(p, std=1) for p in model.parameters() if p.requires_grad]

    batch = task.collate(samples)
    with LargestLogits() as largest:
        ours = task.loss(model, batch, 0)[0]
    assert (largest.size < batch[0].numel() * task.tokenizer.size) == is_chunked
    theirs = sum(
        F.cross_entropy(task.logits(model, inputs[None])[0], targets, reduction="sum")
        for inputs, targets in samples
    )
    torch.testing.assert_close(ours, theirs)
    for mine, expected in zip(
        *(torch.autograd.grad(loss, trained) for loss in (ours, theirs)), strict=True
    ):
        assert (mine - expected).norm() <= 1e-3 * expected.norm() + 1e-4


def test_a_cap_of_the_users_own_is_not_passed_over(read_text, corpus):
    class Capped(LanguageModel):
        def logits(self, model, inputs, positions=None):
            return 500 * (model(inputs) / 500).tanh()

    task = read_text(corpus)
    assert takes_targets(task.build_model())
    assert not takes_targets(Capped(task.settings).build_model())
