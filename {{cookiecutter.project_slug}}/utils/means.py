"""Recognise a loss that is a mean, by the last operations in its graph."""

from typing import Any

from torch import Tensor

MEAN_ADVICE = (
    "Return the sum over the batch, as with reduction='sum' or .sum(): the loop divides by the "
    "whole step's count, and a mean of means would depend on the batch sizes."
)
REDUCTION_MEAN = 1  # how torch's losses record reduction="mean"


def is_a_mean(loss: Tensor, count: float) -> bool:
    """Whether it has a few means among its terms. One for each of `count` samples makes a sum.

    It does not follow a product, as a mean times the batch's size is a sum too.
    """
    means = set()
    seen = set()
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        operation = node.name().partition("Backward")[0]
        operands = [operand for operand, _ in node.next_functions]
        if operation in ("Add", "Sub", "Neg", "ToCopy"):
            nodes += operands
        elif operation == "Div":
            nodes.append(operands[0])
        elif operation == "Mean" or getattr(node, "_saved_reduction", None) == REDUCTION_MEAN:
            means.add(node)
    return 0 < len(means) <= count / 2
