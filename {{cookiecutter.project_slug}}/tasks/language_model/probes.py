"""Try a Hugging Face model once, so that what must learn, learns."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasks.language_model.datasets import IGNORED
from utils.errors import UsageError
from utils.modules import eval_mode

log = logging.getLogger(__name__)

TOKENS_SURVEYED = 1 << 24
LAST = torch.tensor(7)  # of the tokens that are tried
LIKE_ANOTHER_ROW = 0.05  # of a usual row's length

Loss = Callable[[tuple[Tensor, Tensor]], tuple[Tensor, dict[str, Tensor]]]


def find_untrained_tokens(rows: Tensor, special: Sequence[int], corpora: list[Any]) -> list[int]:
    """Those without a row, and those of the data whose row is all but equal to another.

    Tokens that were never a target have all had the same gradients.
    """
    used = np.unique(np.concatenate([each.tokens[:TOKENS_SURVEYED] for each in corpora]))
    known = [token for token in np.intersect1d(special, used).tolist() if token < len(rows)]
    distances = [torch.cdist(rows[known].float(), some.float()) for some in rows.split(8192)]
    nearest = torch.cat(distances, 1).kthvalue(2).values  # the first is the row itself
    is_alike = nearest < LIKE_ANOTHER_ROW * rows.norm(dim=1).median()
    untrained = [token for token, alike in zip(known, is_alike, strict=True) if alike]
    return untrained + sorted(token for token in special if token >= len(rows))


@torch.enable_grad()
def probe_model(model: Any, loss_of: Loss, compares: bool, is_whole: bool) -> None:
    tokens = torch.arange(5, 13)[None] % model.config.get_text_config().vocab_size
    targets = tokens.roll(-1)
    with eval_mode(model):
        total, terms = loss_of((tokens, targets))
        if is_whole:
            _report_no_gradient(model, total)
        if compares:
            # transformers has no target for the last token, but does balance it.
            balancing = terms.get("balancing_loss", 0) / targets.numel()
            total, terms = loss_of((tokens, targets.index_fill(1, LAST, IGNORED)))
            ours = (total - terms.get("balancing_loss", 0)) / (targets.numel() - 1) + balancing
            _compare(ours.item(), model, tokens)


def _compare(ours: float, model: Any, tokens: Tensor) -> None:
    try:  # BART and its kin take labels that are shifted already
        forms = tokens, tokens.roll(-1).index_fill(1, LAST, IGNORED)
        own = [model(tokens, labels=labels, use_cache=False).loss.item() for labels in forms]
    except Exception:  # it has no loss of its own that works
        return
    rounding = 2e-2 if model.dtype == torch.bfloat16 else 1e-4
    if all(abs(ours - each) > rounding * max(1, ours) for each in own):
        raise UsageError(
            f"{type(model).__name__} has a loss of {own[0]:.5g}, and this task of {ours:.5g}. If "
            "it has a term of its own, add that to `loss` in tasks/language_model/task.py.\n"
            "  To train on the task's loss as it is: --task.as_is loss"
        )


def _report_no_gradient(model: Any, loss: Tensor) -> None:
    """By the graph, as a backward pass would take the memory of the model once more."""
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [before for before, _ in node.next_functions]
    reached = {node.variable for node in nodes if hasattr(node, "variable")}
    idle = [name for name, p in model.named_parameters() if p.requires_grad and p not in reached]
    if not reached:
        raise UsageError("nothing that trains gets a gradient. Check --task.lora_targets.")
    if idle:
        log.info("%d tensor(s) get no gradient from a text, such as %s.", len(idle), idle[0])
