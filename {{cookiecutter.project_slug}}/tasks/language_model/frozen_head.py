"""LoRA's loss without whole logits, which would take more memory than all that it trains.

The output layer is frozen, so it can be applied outside the model's `forward`: to the trained
tokens alone, and to a few of them at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.language_model.datasets import IGNORED
from utils.modules import eval_mode
from utils.parallel import unwrap_model

LOGITS_AT_ONCE = 1 << 23
FEWEST_TOKENS_AT_ONCE = 128
HIDDEN_STATES_ONLY = {"output_hidden_states": True, "logits_to_keep": 1, "use_cache": False}


def has_plain_frozen_head(model: Any) -> bool:
    """Not if the model scales or caps its logits, or if its head has an adapter."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None or head.weight.requires_grad:
        return False
    with eval_mode(model), torch.no_grad():
        try:
            output = model(torch.tensor([[5]]), **HIDDEN_STATES_ONLY)
            return torch.equal(output.logits, head(output.hidden_states[-1]))
        except (TypeError, RuntimeError):  # it has no such hidden states
            return False


def loss_through_head(
    model: nn.Module, inputs: Tensor, targets: Tensor, positions: Tensor | None
) -> Tensor:
    """The sum over the trained tokens. F.linear_cross_entropy would round it to 16 bits."""
    trained = targets != IGNORED
    options = {} if positions is None else {"position_ids": positions}
    hidden = model(inputs, **HIDDEN_STATES_ONLY, **options).hidden_states[-1][trained]
    plain: Any = unwrap_model(model)
    weight = plain.get_output_embeddings().weight  # FSDP2 leaves it whole after a forward pass
    if torch.is_autocast_enabled(weight.device.type):  # once, and not for each chunk
        weight = weight.to(torch.get_autocast_dtype(weight.device.type))

    size = max(FEWEST_TOKENS_AT_ONCE, LOGITS_AT_ONCE // len(weight))
    losses, gradients = [], []
    for chunk, wanted in zip(hidden.split(size), targets[trained].split(size), strict=True):
        chunk = chunk.detach().requires_grad_()
        loss = F.cross_entropy(F.linear(chunk, weight).float(), wanted, reduction="sum")
        losses.append(loss.detach())
        if hidden.requires_grad:
            gradients += torch.autograd.grad(loss, chunk)
    total = torch.stack(losses).sum()
    if not hidden.requires_grad:
        return total
    # This adds zero, and hands the chunks' gradients to the backward pass.
    return total + ((hidden - hidden.detach()) * torch.cat(gradients)).sum()
