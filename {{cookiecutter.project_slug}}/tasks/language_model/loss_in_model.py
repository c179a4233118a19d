"""Let a model give its loss in place of its logits, when it is called with `targets`.

That happens inside its `forward`, where DDP and FSDP2 look after the output layer's weight.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.language_model.datasets import IGNORED
from tasks.language_model.experts import balancing_loss
from tasks.language_model.head_loss import head_loss
from tasks.language_model.network import GPT
from utils.modules import eval_mode
from utils.wrappers import unwrap_model

log = logging.getLogger(__name__)

LARGE_LOGITS = 64  # a factor on the weight that makes any cap show


def offer_targets(model: Any, logits_of: Callable[[Tensor], Tensor]) -> None:
    """Only if that gives the loss of `logits_of(tokens)`, whatever else it does to the logits."""
    is_gpt = isinstance(model, GPT)
    head = model.embedding if is_gpt else model.get_output_embeddings()
    if not is_gpt:
        model.register_forward_hook(_loss_in_place_of_output, with_kwargs=True)
    is_plain = type(head) in (nn.Linear, nn.Embedding)  # and so has no adapter
    model.takes_targets = True  # for the trial
    model.takes_targets = is_plain and _gives_the_same_loss(model, head.weight, logits_of)
    if not model.takes_targets:
        cause = "are made in a way of their own" if is_plain else "come from no plain linear layer"
        log.info("The logits %s, so they are computed whole, which takes more memory.", cause)


def takes_targets(model: nn.Module) -> bool:
    return getattr(unwrap_model(model), "takes_targets", False)


def loss_in_model(
    model: nn.Module, inputs: Tensor, targets: Tensor, positions: Tensor | None = None
) -> Tensor:
    """The summed cross-entropy and, for experts that are balanced, their balancing loss."""
    if isinstance(unwrap_model(model), GPT):
        return model(inputs, positions, targets).sum()[None]
    options: dict[str, Any] = {} if positions is None else {"position_ids": positions}
    if takes_targets(model):
        options |= {"output_hidden_states": True, "logits_to_keep": 1}
    losses = model(inputs, targets=targets, use_cache=False, **options)
    return losses.sum(0)  # DataParallel gives a row for each device


def _loss_in_place_of_output(
    model: Any, arguments: Any, options: dict[str, Any], output: Any
) -> Tensor | None:
    """For transformers' models. The names are those of Cohere, Granite and Gemma."""
    if "targets" not in options:
        return None
    head, configuration = model.get_output_embeddings(), model.config.get_text_config()
    targets = options["targets"]
    if model.takes_targets:
        scale = getattr(configuration, "logit_scale", None) or 1.0
        scale /= getattr(configuration, "logits_scaling", None) or 1.0
        cap = getattr(configuration, "final_logit_softcapping", None)
        losses = [head_loss(output.hidden_states[-1], head.weight, targets, head.bias, scale, cap)]
    else:
        logits = output.logits.flatten(0, 1).float()
        losses = [F.cross_entropy(logits, targets.flatten(), reduction="none").sum()]
    if router_logits := getattr(output, "router_logits", None):
        losses.append(balancing_loss(configuration, router_logits, targets != IGNORED))
    return torch.hstack(losses)[None]


@torch.no_grad()
def _gives_the_same_loss(
    model: nn.Module, weight: Tensor, logits_of: Callable[[Tensor], Tensor]
) -> bool:
    inputs, targets = torch.tensor([[[5, 6]], [[7, 6]]]) % len(weight)
    rounding = 2e-2 if weight.element_size() < 4 else 1e-5

    def is_the_same() -> bool:
        expected = F.cross_entropy(logits_of(inputs)[0].float(), targets[0], reduction="sum")
        return bool(loss_in_model(model, inputs, targets)[0].isclose(expected, rounding, rounding))

    own = weight.data
    with eval_mode(model):
        try:
            is_the_same_as_it_is = is_the_same()
            weight.data = LARGE_LOGITS * own
            return is_the_same_as_it_is and is_the_same()
        except Exception:  # such as a model that gives no hidden states
            return False
        finally:
            weight.data = own
