"""The output layer and the cross-entropy in one, so that the whole logits never exist.

A chunk of tokens gets its logits, its loss and at once its gradients, which wait for the backward
pass. So nothing is computed twice. torch's own F.linear_cross_entropy cannot cap logits, is not
compiled, and gives the sum in the 16 bits of its inputs.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.language_model.datasets import IGNORED

LOGITS_AT_ONCE = 1 << 27
LOGITS_AT_ONCE_ON_THE_CPU = 1 << 23
FEWEST_TOKENS_AT_ONCE = 256
VOCABULARY_MULTIPLE = 64  # a GPU multiplies other sizes much more slowly


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
    cap: float | None = None,
) -> Tensor:
    """The summed loss of the logits `scale * F.linear(hidden, weight, bias)`, capped by tanh.

    Its shape is (1,), so that DataParallel can gather it.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    wanted = [
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
        for tensor in (hidden, weight, bias)
    ]
    hidden, targets = hidden.flatten(0, -2).to(dtype), targets.flatten()
    is_compiled = torch.compiler.is_compiling()
    return _in_chunks(hidden, weight, bias, wanted, targets, scale, cap, is_compiled)[0]


# As an operator, it is one node to torch.compile, which would otherwise unroll the loop.
@torch.library.custom_op("language_model::head_loss", mutates_args=())
def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: list[bool],
    targets: Tensor,
    scale: float,
    cap: float | None,
    is_compiled: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and its gradients for `hidden`, `weight` and `bias`: empty unless `wanted`."""
    loss, to_hidden, to_weight, to_bias = _zeros(hidden, weight, bias, wanted)
    vocabulary = len(weight)
    weight, bias = _as_factors(weight, bias, hidden.dtype)
    cross_entropy = _compiled_cross_entropy() if is_compiled else _cross_entropy

    chunks = _chunks(targets, vocabulary)
    buffer = hidden.new_empty(len(targets[chunks[0]]), len(weight))  # new memory is slow on a CPU
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in chunks:
            inputs, is_trained = hidden[rows], (targets[rows] != IGNORED).to(hidden.dtype)
            logits = buffer[: len(inputs)]
            if bias is None:
                torch.mm(inputs, weight.T, out=logits)
            else:
                torch.addmm(bias, inputs, weight.T, out=logits)
            losses, to_logits = cross_entropy(
                logits, targets[rows], vocabulary, scale, cap, with_gradient=any(wanted)
            )
            loss += losses.sum()
            if wanted[0]:
                to_hidden[rows] = (to_logits @ weight) * is_trained[:, None]
            if wanted[1]:
                _add_product(to_weight, to_logits.T, inputs * is_trained[:, None])
            if wanted[2]:
                to_bias += (is_trained @ to_logits)[:vocabulary]
            del to_logits  # before the next chunk's is made
    return loss, to_hidden, to_weight, to_bias


@_in_chunks.register_fake
def _zeros(hidden: Tensor, weight: Tensor, bias: Any, wanted: list[bool], *unused: Any) -> Any:
    return (
        hidden.new_zeros(1, dtype=torch.float32),
        hidden.new_zeros(hidden.shape if wanted[0] else 0),
        hidden.new_zeros(weight.shape if wanted[1] else 0, dtype=torch.float32),
        hidden.new_zeros(len(weight) if wanted[2] else 0, dtype=torch.float32),
    )


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, factor: Tensor, *unused: None) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    gradients = [gradient * factor if is_needed else None for gradient, is_needed in pairs]
    return *gradients, None, None, None, None, None


_in_chunks.register_autograd(_scale_gradients, setup_context=_keep_gradients)


def _as_factors(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """In the product's type, and padded. For the CPU's 32 bits, the copy would gain nothing."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    missing = -len(weight) % VOCABULARY_MULTIPLE
    if not missing or (weight.is_cpu and dtype == torch.float32):
        return weight, bias
    return F.pad(weight, (0, 0, 0, missing)), None if bias is None else F.pad(bias, (0, missing))


def _chunks(targets: Tensor, vocabulary: int) -> list[Any]:
    """Only the CPU leaves the ignored tokens out, as a GPU would have to be waited for."""
    logits = LOGITS_AT_ONCE_ON_THE_CPU if targets.is_cpu else LOGITS_AT_ONCE
    size = FEWEST_TOKENS_AT_ONCE * max(1, logits // vocabulary // FEWEST_TOKENS_AT_ONCE)
    if targets.is_cpu and IGNORED in targets:
        return list((targets != IGNORED).nonzero().flatten().split(size))
    return [slice(start, start + size) for start in range(0, len(targets), size)]


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    if first.dtype == total.dtype and len(first) == len(total):
        total.addmm_(first, second)
    else:
        total += (first @ second)[: len(total)]


def _cross_entropy(
    logits: Tensor,
    targets: Tensor,
    vocabulary: int,
    scale: float,
    cap: float | None,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient for the logits, which is not 0 for ignored tokens.

    It overwrites the logits to save memory, unless it is compiled, which fuses the steps anyway.
    """
    is_compiled = torch.compiler.is_compiling()
    scores = logits.to(torch.float32, copy=is_compiled)
    if scale != 1:
        scores *= scale
    if cap:
        squashed = scores.div_(cap).tanh_()
        scores = cap * squashed
    scores[:, vocabulary:] = -torch.inf
    log_probabilities = torch.log_softmax(scores, 1, out=None if is_compiled else scores)
    losses = F.nll_loss(log_probabilities, targets, reduction="none")
    if not with_gradient:
        return losses, losses

    gradient, right = log_probabilities.exp_(), targets.clamp(min=0)[:, None]
    if is_compiled:
        gradient -= (torch.arange(gradient.shape[1], device=right.device) == right).float()
    else:
        gradient.scatter_(1, right, gradient.gather(1, right) - 1)
    if cap:
        gradient *= squashed.square_().neg_().add_(1)
    if scale != 1:
        gradient *= scale
    return losses, gradient.to(logits.dtype)


@functools.cache
def _compiled_cross_entropy() -> Any:
    compiled = torch.compile(_cross_entropy)

    def call(logits: Tensor, targets: Tensor, *arguments: Any, **options: Any) -> Any:
        for tensor in (logits, targets):  # so that a short last chunk is not compiled anew
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(logits, targets, *arguments, **options)

    return call
